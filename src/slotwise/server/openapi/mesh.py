"""Workers and pools."""

from typing import Annotated, Final

from slotwise import limits
from slotwise.mesh.messages import (
    CheckIn,
    Eligibility,
    HeartbeatBody,
    JoinBody,
    LifecycleBody,
    MeshStatus,
    PoolPage,
    ReconcileBody,
    Reconciled,
    WorkerGrant,
    WorkerPage,
)
from slotwise.mesh.records import PoolDefinition, Registration, Worker, WorkerPool
from slotwise.server.openapi.operation import Operation, between

_WORKER: Final = "/v1/workers/{worker_id}"
_POOL: Final = "/v1/worker-pools/{pool_id}"
_TENANT: Final = {"tenant_id": str}
_SCOPE: Final = {**_TENANT, "application_id": str}
_PAGE: Final = {**_SCOPE, "after": str, "limit": Annotated[int, between(1, limits.MESH_PAGE)]}


def _move(verb: str, summary: str) -> Operation:
    return Operation(
        f"POST {_WORKER}/{verb}",
        f"{verb}_worker",
        summary,
        takes=LifecycleBody,
        body_is_optional=True,
        gives=Worker,
    )


OPERATIONS: Final = [
    Operation(
        "POST /v1/workers/join",
        "join",
        "Trade the join secret for a grant",
        takes=JoinBody,
        gives=WorkerGrant,
        status=201,
    ),
    Operation(
        "POST /v1/workers/register",
        "register_worker",
        "Register a worker, or update the one of this name",
        takes=Registration,
        gives=CheckIn,
        status=201,
    ),
    Operation("GET /v1/workers", "list_workers", "List the workers", gives=WorkerPage, query=_PAGE),
    Operation(f"GET {_WORKER}", "get_worker", "Get a worker", gives=Worker),
    Operation(f"DELETE {_WORKER}", "delete_worker", "Forget a worker", gives=Worker),
    Operation(
        f"POST {_WORKER}/heartbeat",
        "heartbeat",
        "Report a worker's health",
        takes=HeartbeatBody,
        gives=CheckIn,
    ),
    _move("drain", "Give a worker no new work"),
    _move("recover", "Begin to bring a worker back"),
    Operation(
        f"POST {_WORKER}/reconcile",
        "reconcile_worker",
        "Learn which of a worker's claims still stand",
        takes=ReconcileBody,
        gives=Reconciled,
    ),
    Operation(
        f"GET {_WORKER}/link",
        "link_worker",
        "Carry a worker's model calls and ops",
        websocket="Its frames are for `slotwise worker join` alone.",
    ),
    Operation("GET /v1/worker-pools", "list_pools", "List the pools", gives=PoolPage, query=_PAGE),
    Operation(
        "POST /v1/worker-pools",
        "create_pool",
        "Create a pool",
        takes=PoolDefinition,
        gives=WorkerPool,
        status=201,
    ),
    Operation(f"GET {_POOL}", "get_pool", "Get a pool", gives=WorkerPool, query=_TENANT),
    Operation(
        f"PUT {_POOL}",
        "replace_pool",
        "Replace a pool",
        takes=PoolDefinition,
        gives=WorkerPool,
        query=_TENANT,
    ),
    Operation(f"DELETE {_POOL}", "delete_pool", "Delete a pool", gives=WorkerPool, query=_TENANT),
    Operation(
        "GET /v1/mesh/status",
        "get_mesh_status",
        "Get the workers and the pools",
        gives=MeshStatus,
        query=_PAGE,
    ),
    Operation(
        "GET /v1/workloads/{model_or_op}/eligible-workers",
        "list_eligible_workers",
        "Say which workers could run a model or a `JOB:OP`, and why the others could not",
        gives=Eligibility,
        query=_SCOPE,
    ),
]
