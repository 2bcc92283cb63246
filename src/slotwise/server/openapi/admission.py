"""Slots, resources and their status."""

from typing import Annotated, Final, Literal

from msgspec import UNSET, Struct, UnsetType

from slotwise import limits
from slotwise.admission.types import (
    Explanation,
    Millis,
    Outcome,
    Policy,
    RecoveryReport,
    Resource,
    ResourceSettings,
    Status,
    Timeline,
)
from slotwise.server.admission_calls import LOOKUP_PREFIX, PREFIX
from slotwise.server.openapi.commands import BODIES, Id, TenantId
from slotwise.server.openapi.errors import Error
from slotwise.server.openapi.operation import Operation, about, between


class BatchResult(Outcome, frozen=True, kw_only=True):
    """An outcome, or the status `error` with its `error`."""

    status: str  # type: ignore[assignment]
    error: Error | UnsetType = UNSET


class BatchResults(Struct):
    results: list[BatchResult]


class Resources(Struct):
    resources: list[Resource]
    next: Annotated[str, about("The `after` of the next page, if there is one.")] | UnsetType = UNSET


class DeletedResource(Struct):
    status: Literal["deleted"]
    resource_id: str


class Preemption(Struct):
    resource_id: str
    asked: int


class DefaultPolicy(Struct):
    policy: Policy


def _command(op: str, summary: str, gives: type[Struct] = Outcome) -> Operation:
    return Operation(
        f"POST {PREFIX}{op}", op, summary, takes=BODIES[op], body_is_optional=op == "recover", gives=gives
    )


_REQUEST: Final = LOOKUP_PREFIX + "{inference_request_id}"
_RESOURCE: Final = "/v1/resources/{resource_id}"

OPERATIONS: Final = [
    _command("enqueue", "Join the queue, and answer at once"),
    _command("acquire", "Join the queue, and answer when a slot is given or the wait ends"),
    _command("watch", "Wait for up to `wait_ms` until a lease is lost or asked to yield"),
    _command("renew", "Extend a lease"),
    _command("release", "Give a slot back"),
    _command("requeue", "Give a slot back and wait again, with the same id and age"),
    _command("cancel", "Withdraw a request"),
    _command("reprioritize", "Change the standing of a waiting request"),
    _command("check", "Ask whether a fencing token is still good"),
    _command("verify", "Find a lease by its id"),
    _command("batch", "Run many commands in one commit", BatchResults),
    _command("recover", "End the leases that have run out", RecoveryReport),
    Operation(
        f"GET {_REQUEST}",
        "get_request",
        "Get a request's state, and claim its lease if it has one",
        gives=Outcome,
        query={"owner_id": Id, "wait_ms": Annotated[Millis, about("How long to wait while it is queued.")]},
    ),
    Operation(
        f"GET {_REQUEST}/explain",
        "explain_request",
        "Say why a request waits",
        gives=Explanation,
        query={"tenant_id": TenantId},
    ),
    Operation(
        "GET /v1/status",
        "get_status",
        "Get each resource's totals, holders and first waiters",
        gives=Status,
        query={"limit": Annotated[int, between(0, limits.STATUS_QUEUE, "Waiters listed for each resource.")]},
    ),
    Operation(
        "GET /v1/timeline",
        "get_timeline",
        "List who held the slots lately",
        gives=Timeline,
        query={"since_ms": Annotated[int, between(0, 2**63 - 1)], "resource_id": Id},
    ),
    Operation(
        "GET /v1/resources",
        "list_resources",
        "List the resources",
        gives=Resources,
        query={"after": str, "limit": Annotated[int, between(1, limits.RESOURCES)]},
    ),
    Operation(f"GET {_RESOURCE}", "get_resource", "Get a resource", gives=Resource),
    Operation(
        f"PUT {_RESOURCE}",
        "put_resource",
        "Register or change a resource",
        takes=ResourceSettings,
        gives=Resource,
    ),
    Operation(f"DELETE {_RESOURCE}", "delete_resource", "Delete an idle resource", gives=DeletedResource),
    Operation(
        f"POST {_RESOURCE}/preempt", "preempt", "Ask every preemptible holder to yield", gives=Preemption
    ),
    Operation(
        "PUT /v1/policy",
        "set_policy",
        "Set the policy that resources start from",
        takes=Policy,
        body_is_optional=True,
        gives=DefaultPolicy,
        query={"merge": Annotated[bool, about("Keep the values that the body leaves out.")]},
    ),
]
