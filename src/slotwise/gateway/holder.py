"""Holds a slot for its work from start to end: waits for the runner, yields when asked, tries again."""

import asyncio
import contextlib
import functools
import weakref
from typing import Final

from slotwise.admission.async_api import AsyncAdmission
from slotwise.admission.holding import AsyncHeldLease
from slotwise.admission.types import Admitted
from slotwise.errors import Conflict, LeaseLost, RunnerError, SlotwiseError, StorageError
from slotwise.gateway.work import REFUSED, Work
from slotwise.runners.client import RunnerClient
from slotwise.runners.supply import WORKER_LOST, AnyDemand

BORROWED_CHECK_S: Final = 0.5
WORKERS_LOST: Final = 3
"""That a call outlives. Beyond that, it may be what brings them down."""

# The gateway renews its own leases, so only a failing ledger lets one lapse. The reply then goes on.
_LAPSES: Final = ("unconfirmed", "expired")


class SlotHolder:
    """Interruption is cancellation of the running task, which hangs up on the runner as it unwinds."""

    def __init__(self, work: Work, demand: AnyDemand) -> None:
        self._work = work
        self._demand = demand
        self._attempting: asyncio.Task[object] | None = None
        self._interrupted = False
        self._retried = False
        self._workers_lost = 0

    def protect(self) -> None:
        pass

    def set_cost(self, tokens: int) -> None:
        pass

    async def _attempt(self, admitted: Admitted) -> bool:
        """True if the work is done; False if it was interrupted, or is worth another try."""
        task = self._attempting = asyncio.current_task()
        assert task is not None
        self._interrupted, cancellations = False, task.cancelling()
        try:
            async with self._demand.runner(admitted) as client:
                return await self._use(client)
        except asyncio.CancelledError:
            if not self._interrupted or task.uncancel() > cancellations:
                raise
            return False
        finally:
            self._attempting = None

    async def _use(self, client: RunnerClient) -> bool:
        try:
            await self._work.attempt(client, self)
        except RunnerError as error:
            if error.code == WORKER_LOST and not self._work.sent and self._workers_lost < WORKERS_LOST:
                self._workers_lost += 1
                return False
            if self._retried or self._work.sent or error.code == REFUSED:
                raise
            self._retried = True
            return False
        return True

    def _interrupt(self) -> None:
        if self._attempting is not None and not self._interrupted:
            self._interrupted = True
            self._attempting.cancel()


class OwnLeaseHolder(SlotHolder):
    """On a lease that the gateway took for this call."""

    def __init__(self, work: Work, demand: AnyDemand, lease: AsyncHeldLease, preemptible: bool) -> None:
        super().__init__(work, demand)
        self._lease = lease
        self._preemptible = preemptible
        self._protecting: asyncio.Task[None] | None = None

    async def run(self) -> None:
        lease = self._lease
        # Weakly, or every request would leave a cycle behind, with its whole prompt, for the collector.
        lease.on_interrupt(functools.partial(_notify, weakref.ref(self)))
        try:
            while True:
                if self._is_revoked():
                    raise LeaseLost(
                        f"request {lease.inference_request_id} lost its slot: {lease.lost_reason}"
                    )
                if self._should_yield():
                    with contextlib.suppress(StorageError):
                        await lease.requeue()
                elif await self._attempt(lease.admitted):
                    return
        finally:
            lease.usage = self._work.usage()
            if self._protecting is not None:
                self._protecting.cancel()

    def protect(self) -> None:
        # On a task of its own, so that the stream never waits for the ledger.
        if self._preemptible and (self._protecting is None or self._protecting.done()):
            self._protecting = asyncio.create_task(self._decline())

    def set_cost(self, tokens: int) -> None:
        self._lease.preempt_cost = tokens

    async def _decline(self) -> None:
        with contextlib.suppress(SlotwiseError):
            await self._lease.set_preemptible(False)

    def _is_revoked(self) -> bool:
        return self._lease.lost.is_set() and self._lease.lost_reason not in _LAPSES

    def _should_yield(self) -> bool:
        asked = self._lease.yield_requested.is_set() and not self._lease.lost.is_set()
        return asked and self._work.interruptible and not self._work.ending

    def on_interrupt(self) -> None:
        if self._is_revoked() or self._should_yield():
            self._interrupt()
        elif not (self._work.interruptible or self._lease.lost.is_set()):
            self.protect()


def _notify(reference: weakref.ref[OwnLeaseHolder]) -> None:
    if (holder := reference()) is not None:
        holder.on_interrupt()


class BorrowedLeaseHolder(SlotHolder):
    """On a lease that the caller holds, renews and releases. The work ends if the lease does."""

    def __init__(
        self, work: Work, demand: AnyDemand, view: AsyncAdmission, admitted: Admitted, lease_id: str
    ) -> None:
        super().__init__(work, demand)
        self._view, self._admitted, self._lease_id = view, admitted, lease_id
        self._resource_id = admitted.resource_id

    async def run(self) -> None:
        watching = asyncio.create_task(self._watch())
        try:
            while not await self._attempt(self._admitted):
                if watching.done():
                    raise stale_lease(self._resource_id)
        finally:
            watching.cancel()

    async def _use(self, client: RunnerClient) -> bool:
        if not await self._is_held():  # It may have ended while the model was loading.
            raise stale_lease(self._resource_id)
        return await super()._use(client)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(BORROWED_CHECK_S)
            with contextlib.suppress(SlotwiseError):
                if not await self._is_held():
                    return self._interrupt()

    async def _is_held(self) -> bool:
        return await self._view.verify_lease(self._resource_id, self._lease_id) is not None


def stale_lease(resource_id: str) -> Conflict:
    return Conflict(
        f"X-Slotwise-Lease names no active lease of yours on {resource_id!r}: "
        "acquire one, and send its lease_id",
        code="stale_lease",
    )
