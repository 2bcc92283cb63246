"""A crew's claim on a worker: a lease on that worker's resource, shared by the crew's ops while any runs.

Sharing it means that a service can never take the room that its own client needs, and that a draining worker
lets a crew that is under way go on.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Final
from weakref import WeakValueDictionary

from slotwise.admission import AsyncScheduler
from slotwise.admission.holding import AsyncHeldLease
from slotwise.auth.grant import ROOT_TENANT
from slotwise.core.caller import Caller
from slotwise.errors import Conflict, InvalidInput, LeaseLost, NotAdmitted, SlotwiseError, Unavailable
from slotwise.jobs.providers.workers import Errand
from slotwise.mesh.claims import Claim
from slotwise.mesh.link.messages import HOST_PROCESSES
from slotwise.mesh.records import Worker, Workload
from slotwise.mesh.registry import Registry
from slotwise.mesh.remote.sessions import Sessions, takes_work
from slotwise.mesh.workloads import op_workload

LEASE_WAIT_MS: Final = 250
"""The registry has found room, so the lease is late only if someone else holds slots of the resource."""


@dataclass(eq=False)
class Berth:
    worker: Worker
    lease: AsyncHeldLease
    claim: Claim = field(init=False)
    fenced: asyncio.Event = field(default_factory=asyncio.Event)
    """Nothing that the worker sends under this claim counts any more."""
    users: int = 0


def resource_of(worker: Worker) -> str:
    return f"worker/{worker.worker_id}"


class Berths:
    def __init__(self, scheduler: AsyncScheduler, registry: Registry, sessions: Sessions) -> None:
        self._scheduler, self._registry, self._sessions = scheduler, registry, sessions
        self._berths: dict[tuple[str, str], Berth] = {}
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._claiming = asyncio.Lock()
        self._capacities: dict[str, int] = {}

    @contextlib.asynccontextmanager
    async def hold(self, errand: Errand) -> AsyncIterator[Berth]:
        if errand.crew.conflict:
            raise InvalidInput(errand.crew.conflict)
        key = errand.job_id, errand.crew.op_ids[0]
        async with self._turns.setdefault(key, asyncio.Lock()):
            berth = self._berths.get(key)
            if berth is None or berth.fenced.is_set() or berth.lease.lost.is_set():
                berth = self._berths[key] = await self._find(errand)
            berth.users += 1
        try:
            yield berth
        finally:
            berth.users -= 1
            if not berth.users:
                if self._berths.get(key) is berth:
                    del self._berths[key]
                with (
                    berth.claim
                ):  # The lease goes first, so that whoever the claim's end wakes finds it free.
                    await _release(berth.lease, LeaseLost if berth.fenced.is_set() else None)

    async def forget(self, worker: Worker) -> None:
        """Removes the resource of a deleted worker, once its fenced ops have let go of it."""
        self._capacities.pop(worker.worker_id, None)
        with contextlib.suppress(SlotwiseError):
            while True:
                with contextlib.suppress(Conflict):
                    return await self._scheduler.delete_resource(resource_of(worker))
                await asyncio.sleep(LEASE_WAIT_MS / 1000)

    async def _find(self, errand: Errand) -> Berth:
        owner = errand.owner
        workload = op_workload(
            errand.op, *((owner.tenant_id, owner.application_id) if owner else (ROOT_TENANT,) * 2)
        )

        def suits(worker: Worker) -> bool:
            return (
                self._sessions.in_service(worker)
                and errand.crew_types.issubset(worker.workload_kinds)
                and ("process/run" not in errand.crew_types or HOST_PROCESSES in worker.granted_capabilities)
                and self._home(errand) in (None, worker)
            )

        if self._registry.choose(workload, suits) is None:
            errand.on_progress(self._why_waiting(errand, workload))
        while True:
            await self._registry.wait_for(workload, suits)
            # One at a time, so that each choice sees the claims before it and ops spread over the workers.
            async with self._claiming:
                if (worker := self._registry.choose(workload, suits)) is not None:
                    with contextlib.suppress(Conflict):
                        return await self._claim(errand, worker, workload)

    def _home(self, errand: Errand) -> Worker | None:
        home = self._registry.get(errand.home) if errand.home else None
        return home if home is not None and (errand.home_has_data or takes_work(home)) else None

    def _why_waiting(self, errand: Errand, workload: Workload) -> str:
        if (home := self._home(errand)) is not None:
            return f"waiting for the worker {home.name!r}, where the ops that it goes with have run"
        workers = self._registry.list(workload.tenant_id, workload.application_id)
        obstacles = [
            (w.name, o.reason) for w in workers[:5] if (o := self._registry.placement.obstacle(workload, w))
        ]
        return "; ".join(["waiting for an eligible worker", *(f"{name}: {why}" for name, why in obstacles)])

    async def _claim(self, errand: Errand, worker: Worker, workload: Workload) -> Berth:
        if errand.home_has_data and worker.worker_id != errand.home:
            raise Unavailable("the worker that held the op's volume has been deleted", code="volume_lost")
        capacity = worker.capacity.concurrency if worker.max_ops is None else worker.max_ops
        if self._capacities.get(worker.worker_id) != capacity:
            await self._scheduler.register_resource(
                resource_of(worker),
                capacity=capacity,
                backend="worker",
                location=worker.name,
                tenant_id=worker.tenant_id,
            )
            self._capacities[worker.worker_id] = capacity
        caller = Caller(tenant_id=worker.tenant_id, subject=f"workload:{errand.job_id}")
        lease = self._scheduler.on_behalf_of(caller).lease(
            resource_of(worker),
            agent=errand.job_id,
            mission_id=errand.job_id,
            execution_id=errand.op.id,
            queue_wait_timeout_ms=LEASE_WAIT_MS,
        )
        berth = Berth(worker, await lease.__aenter__())
        try:
            if self._sessions.get(worker.worker_id) is None:
                raise NotAdmitted("the worker's link has ended")
            berth.claim = self._registry.claim(
                worker.worker_id,
                lease.inference_request_id,
                lease.fencing_token,
                workload,
                lambda _: berth.fenced.set(),
            )
        except SlotwiseError:
            await _release(lease, asyncio.CancelledError)
            raise
        return berth


async def _release(lease: AsyncHeldLease, outcome: type[BaseException] | None) -> None:
    with contextlib.suppress(LeaseLost):
        await lease.__aexit__(outcome, None, None)
