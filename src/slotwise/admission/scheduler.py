"""The schedulers that open a data directory themselves, and need no server."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Self, Unpack

from slotwise.admission.api import Admission
from slotwise.admission.async_api import AsyncAdmission
from slotwise.admission.bodies import Bodies, Body, SchedulerOptions, policy_body
from slotwise.admission.desks import AsyncDesk, Desk
from slotwise.core.call import Call
from slotwise.core.caller import EMBEDDED, Caller
from slotwise.ledger.directory import Durability
from slotwise.ledger.ledger import Ledger
from slotwise.paths import default_data_dir

Store = str | os.PathLike[str]


def _opener(
    store: Store | None, durability: Durability | None, options: SchedulerOptions
) -> Callable[[], Ledger]:
    data_dir = (default_data_dir() if store is None else Path(store)).expanduser().absolute()
    return lambda: Ledger(data_dir, durability, options.get("now"), options.get("lease_id_factory"))


def _first_call(bodies: Bodies) -> Call:
    return Call.of("set_policy", EMBEDDED, policy_body(bodies.policy, replace=False))


class Scheduler(Admission):
    """Admission over the ledger in the data directory `store`, shared with every process that opens it.

    A durability or policy option that is named is stored for everyone, and one that is not is adopted.
    Threads may share a scheduler, and a forked child may go on using it.
    """

    def __init__(
        self,
        store: Store | None = None,
        *,
        durability: Durability | None = None,
        **options: Unpack[SchedulerOptions],
    ) -> None:
        self._bodies = Bodies(remote=False, **options)
        self._desk = Desk(_opener(store, durability, options))
        try:
            self._desk.call(_first_call(self._bodies))
        except BaseException:
            self.close()
            raise

    @property
    def store(self) -> Ledger:
        """The ledger, with its `data_dir`, `path` and `durability`. It can be another scheduler's `store`."""
        return self._desk.committer.ledger

    def _call(self, op: str, body: Body, timeout_s: float | None = None) -> Body:
        return self._desk.call(Call.of(op, EMBEDDED, body), timeout_s)

    def close(self) -> None:
        """Ends this scheduler's waits. What was enqueued or acquired stays in the ledger."""
        self._desk.close()


class _OnBehalf(AsyncAdmission):
    def __init__(self, bodies: Bodies, desk: AsyncDesk, caller: Caller) -> None:
        self._bodies, self.desk, self._caller = bodies, desk, caller

    async def _call(self, op: str, body: Body) -> Body:
        return await self.desk.call(Call.of(op, self._caller, body))

    async def close(self) -> None:
        """The scheduler is not this view's to close."""


class AsyncScheduler(_OnBehalf):
    """`Scheduler` for one event loop at a time, which it never blocks on a lock or on the disk.

    The ledger opens in the background: a failure to open is raised by `async with`, and by every call.
    """

    def __init__(
        self,
        store: Store | None = None,
        *,
        durability: Durability | None = None,
        **options: Unpack[SchedulerOptions],
    ) -> None:
        bodies = Bodies(remote=False, **options)
        super().__init__(bodies, AsyncDesk(_opener(store, durability, options)), EMBEDDED)
        self.desk.committer.pending.append(_first_call(bodies))
        self.desk.committer.nudge()

    async def __aenter__(self) -> Self:
        try:
            await self._call("status", {"limit": 0})
        except BaseException:
            await self.close()
            raise
        return self

    @property
    def store(self) -> Ledger:
        return self.desk.committer.ledger

    def on_behalf_of(self, caller: Caller) -> AsyncAdmission:
        """The same calls with a grant's identity and bounds, for a server."""
        return _OnBehalf(self._bodies, self.desk, caller)

    async def close(self) -> None:
        await asyncio.to_thread(self.desk.close)
