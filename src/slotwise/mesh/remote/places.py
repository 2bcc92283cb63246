"""Where the slots of one model are, here and on workers, and which of them an admitted call gets.

The scheduler admits against the sum, and knows nothing of places. The sum lags behind a worker's going, and a
call that needs several slots needs them in one place, so an admitted call may still have to wait here.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from slotwise.admission.types import Admitted
from slotwise.errors import Unavailable
from slotwise.mesh.claims import Claim
from slotwise.mesh.records import Worker, Workload
from slotwise.mesh.registry import Registry
from slotwise.mesh.remote.sessions import Session, Sessions

HERE: Final = ""
"""The server's own runner, among the ids of workers."""
SHUN_S: Final = 10.0
"""For so long a place whose runner failed is used only when no other has room."""


@dataclass(eq=False, slots=True)
class Seat:
    """What a call asks for, and then what it got."""

    admitted: Admitted | None
    slots: int
    rank: int
    place: str | None = None
    session: Session | None = None
    claim: Claim | None = None
    on_fenced: Callable[[str], None] = lambda _: None


@dataclass(eq=False)
class Places:
    name: str
    registry: Registry
    sessions: Sessions
    local_slots: int = 0
    _slots: dict[str, int] = field(default_factory=dict)
    """By worker: all that offer the model, in service or not."""
    _workloads: list[Workload] = field(default_factory=list)
    _in_use: Counter[str] = field(default_factory=Counter)
    _shunned_until_s: dict[str, float] = field(default_factory=dict)
    _waiting: dict[Seat, asyncio.Future[None]] = field(default_factory=dict)

    @property
    def has_workers(self) -> bool:
        return bool(self._slots)

    def linked(self) -> list[Session]:
        return [session for worker_id in self._slots if (session := self.sessions.get(worker_id))]

    def set_workers(self, slots: list[tuple[Worker, int]]) -> None:
        self._slots = {worker.worker_id: count for worker, count in slots}
        homes = dict.fromkeys((worker.tenant_id, worker.application_id) for worker, _ in slots)
        self._workloads = [Workload(tenant_id=t, application_id=a, model=self.name) for t, a in homes]
        self.serve()

    def take_here(self, slots: int) -> None:
        """For a model that no worker has. It is counted, since one may join while the call runs."""
        self._in_use[HERE] += slots

    def give_here(self, slots: int) -> None:
        self._in_use[HERE] -= slots
        if self._waiting:
            self.serve()

    async def take(self, seat: Seat) -> None:
        self._waiting[seat] = seated = asyncio.get_running_loop().create_future()
        self.serve()
        try:
            await seated
        except asyncio.CancelledError:
            self._waiting.pop(seat, None)
            self.give(seat)
            raise

    def give(self, seat: Seat) -> None:
        if seat.place is not None:
            self._in_use[seat.place] -= seat.slots
            seat.place = None
        if seat.claim is not None:
            seat.claim.release()
        self.serve()

    def shun(self, place: str) -> None:
        self._shunned_until_s[place] = time.monotonic() + SHUN_S

    def serve(self) -> None:
        """By rank and then in turn. None is passed over, or narrow calls could starve a wide one."""
        for seat in sorted(self._waiting, key=lambda seat: -seat.rank):
            if self._waiting[seat].cancelled():
                continue
            if self._seat(seat):
                self._waiting.pop(seat).set_result(None)
            elif 0 < (widest := self._widest()) < seat.slots:
                message = f"the call needs {seat.slots} slots on one machine, and none has over {widest}"
                self._waiting.pop(seat).set_exception(Unavailable(message, code="too_few_slots"))
            else:
                return

    def _widest(self) -> int:
        serving = (each.worker for each in self.linked() if self.sessions.in_service(each.worker))
        return max([self.local_slots, *(self._slots[worker.worker_id] for worker in serving)])

    def _seat(self, seat: Seat) -> bool:
        if self._shunned_until_s:
            now_s = time.monotonic()
            self._shunned_until_s = {place: at for place, at in self._shunned_until_s.items() if at > now_s}
            if self._seat_among(seat, lambda place: place not in self._shunned_until_s):
                return True
        return self._seat_among(seat, lambda _: True)

    def _seat_among(self, seat: Seat, allowed: Callable[[str], bool]) -> bool:
        def has_room(place: str, slots: int) -> bool:
            return (
                slots > 0 and allowed(place) and (not seat.slots or self._in_use[place] + seat.slots <= slots)
            )

        def suits(worker: Worker) -> bool:
            return self.sessions.in_service(worker) and has_room(
                worker.worker_id, self._slots.get(worker.worker_id, 0)
            )

        if has_room(HERE, self.local_slots):
            seat.place = HERE
        elif (worker := self._claim(seat, suits)) is not None:
            seat.place, seat.session = worker.worker_id, self.sessions.get(worker.worker_id)
        else:
            return False
        self._in_use[seat.place] += seat.slots
        return True

    def _claim(self, seat: Seat, suits: Callable[[Worker], bool]) -> Worker | None:
        if (admitted := seat.admitted) is None:
            return next((each.worker for each in self.linked() if suits(each.worker)), None)
        for workload in self._workloads:
            if (worker := self.registry.choose(workload, suits)) is not None:
                request_id, token = admitted.inference_request_id, admitted.lease.fencing_token
                seat.claim = self.registry.claim(
                    worker.worker_id, request_id, token, workload, lambda reason: seat.on_fenced(reason)
                )
                return worker
        return None
