"""The bodies and replies of the mesh's routes, around the records."""

import msgspec

from slotwise.mesh.records import Actor, Heartbeat, Name, Reconciliation, Worker, WorkerPool


class JoinBody(msgspec.Struct, frozen=True):
    name: Name
    join_secret: str


class WorkerGrant(msgspec.Struct, frozen=True):
    grant_id: str
    token: str
    tenant_id: str
    application_id: str
    expires_at_ms: int


class HeartbeatBody(msgspec.Struct, frozen=True):
    heartbeat: Heartbeat


class ReconcileBody(msgspec.Struct, frozen=True):
    reconciliation: Reconciliation


class LifecycleBody(msgspec.Struct, frozen=True):
    """The body of a drain or a recover."""

    by: Actor | None = None
    """By default `manager`, if the grant can manage workers."""


class CheckIn(Worker, kw_only=True):
    """The reply to a registration or a heartbeat: the worker, and how to stay in touch."""

    heartbeat_interval_ms: int
    heartbeat_timeout_ms: int
    grant: WorkerGrant | None = None
    """Set when the grant was refreshed. Use its token from now on."""


class Reconciled(msgspec.Struct, frozen=True):
    authoritative_claims: list[str]
    fenced_claims: list[str]
    worker: Worker


class WorkerPage(msgspec.Struct, frozen=True):
    workers: list[Worker]
    next: str | None


class PoolPage(msgspec.Struct, frozen=True):
    pools: list[WorkerPool]
    next: str | None


class MeshStatus(msgspec.Struct, frozen=True):
    """The counts cover all workers. `next` pages through `workers`."""

    workers: list[Worker]
    pools: list[WorkerPool]
    ready: int
    busy: int
    next: str | None


class IneligibleWorker(msgspec.Struct, frozen=True):
    worker_id: str
    name: str
    code: str
    reason: str


class Eligibility(msgspec.Struct, frozen=True):
    eligible_workers: list[str]
    """The best first."""
    ineligible_workers: list[IneligibleWorker]
