"""Carries out the plan: makes it again whenever something that it depends on has changed."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable

from slotwise.errors import Unavailable
from slotwise.runners.plan import (
    PLAIN,
    RAM,
    RUNNERS,
    Need,
    Placement,
    Resident,
    Want,
    gpus_of,
    make_plan,
    place,
)
from slotwise.runners.reservation import Reservation, ReservationRequest, reservation_need
from slotwise.runners.residency import Phase, Residency
from slotwise.units import format_size

LONGEST_SLEEP_S = 3600

logger = logging.getLogger(__name__)


class Planner:
    """`preempt` is told of a model whose batch work must yield, `vacated` of one that is gone for good."""

    def __init__(self, preempt: Callable[[str], None], vacated: Callable[[str], None]) -> None:
        self.machine: Placement = {RAM: 0}
        self.residencies: dict[str, Residency] = {}
        self.reservations: dict[str, ReservationRequest] = {}
        self._preempt = preempt
        self._vacated = vacated
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count(1)
        self._contended = False
        self._urgent: set[str] = set()
        self._timer: asyncio.Handle | None = None
        self._review_at_s = math.inf
        self._closed = False

    def changed(self, residency: Residency) -> None:
        """Every request passes here four times, so an undisputed model that is serving costs no plan."""
        if residency.gate.client is not None and not self._contended:
            self._review_by(residency.expires_at_s)
        else:
            self.review()

    def review(self) -> None:
        self._review_by(-math.inf)

    def used(self) -> Counter[str]:
        return sum((Counter(resident.placement) for resident in self._residents()), Counter())

    def check_room(self, what: str, need: Need) -> None:
        """Refuses what no eviction could make room for."""
        pinned = {
            name: residency.placement
            for name, residency in self.residencies.items()
            if residency.placement and residency.model.settings.pinned and name != what
        }
        if place(need, self.machine, sum(map(Counter, pinned.values()), Counter[str]())) is not None:
            return
        if need.whole_gpu or (need.ram_bytes <= self.machine[RAM] and need.gpu_bytes):
            sizes = [self.machine[gpu] for gpu in gpus_of(self.machine)] or [0]
            budget_bytes = sum(sizes) if need.splittable else max(sizes)
            size_bytes, kind = need.gpu_bytes + need.per_gpu_bytes or budget_bytes, "GPU memory"
        else:
            size_bytes, budget_bytes, kind = need.ram_bytes, self.machine[RAM], "memory"
        message = (
            f"{what} needs {format_size(size_bytes)} of {kind}, and the budget is {format_size(budget_bytes)}"
        )
        if place(need, self.machine, {}) is not None:
            limit = f" (max_loaded = {self.machine[RUNNERS]})" if RUNNERS in self.machine else ""
            message += f"; it cannot fit beside the pinned {', '.join(pinned)}{limit}"
        elif need.runners:
            message += ": lower num_ctx or parallel, use a smaller quantisation, or raise memory_budget"
        raise Unavailable(message, code="insufficient_memory")

    @contextlib.asynccontextmanager
    async def reserve(self, size_bytes: int | None) -> AsyncIterator[Reservation]:
        need = reservation_need(size_bytes, self.machine)
        self.check_room("the reservation", need)
        name = f"\0reservation {next(self._serials)}"  # No model's name can hold a NUL.
        request = self.reservations[name] = ReservationRequest(Want(name, need, PLAIN, time.monotonic()))
        try:
            self.review()
            await request.granted.wait()
            yield request.reservation()
        finally:
            del self.reservations[name]
            self.review()

    def close(self) -> None:
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()

    def _review_by(self, at_s: float) -> None:
        if at_s < self._review_at_s and not self._closed:
            self._review_at_s = at_s
            if self._timer is not None:
                self._timer.cancel()
            delay_s = min(at_s - time.monotonic(), LONGEST_SLEEP_S)
            if delay_s <= 0:
                self._timer = self._loop.call_soon(self._carry_out)
            else:  # uvloop rounds to milliseconds, and an early review would only ask for another.
                self._timer = self._loop.call_later(delay_s + 0.001, self._carry_out)

    def _residents(self) -> list[Resident]:
        models = [
            resident for residency in self.residencies.values() if (resident := residency.as_resident())
        ]
        return models + [
            Resident(n, r.placement, fixed=True) for n, r in self.reservations.items() if r.placement
        ]

    def _wants(self, now_s: float) -> list[Want]:
        wants = [request.want for request in self.reservations.values() if request.placement is None]
        for residency in self.residencies.values():
            if want := residency.as_want(now_s):
                try:
                    self.check_room(want.name, want.need)
                    wants.append(want)
                except Unavailable as error:
                    logger.warning("%s", error.message)
                    residency.wanted_unasked = False
                    residency.gate.fail(error)
        return wants

    def _carry_out(self) -> None:
        self._timer, self._review_at_s = None, math.inf
        now_s = time.monotonic()
        wants = self._wants(now_s)
        plan = make_plan(self.machine, self._residents(), wants, now_s)
        self._contended = len(wants) > len(plan.start)
        for name, placement in plan.start.items():
            if request := self.reservations.get(name):
                request.placement = placement
                request.granted.set()
            else:
                self.residencies[name].start(placement, machine_has_gpus=bool(gpus_of(self.machine)))
        urgent = {name for name, is_urgent in plan.evict.items() if is_urgent}
        for name, residency in list(self.residencies.items()):
            residency.settle(now_s, evicting=name in plan.evict, urgent=name in urgent)
            if name in urgent - self._urgent and residency.gate.users:
                self._preempt(name)
            if residency.retired and residency.phase is Phase.UNLOADED and not residency.gate.demands:
                del self.residencies[name]
                self._vacated(name)
            self._review_by(residency.review_at_s(now_s))
        self._urgent = urgent
        self._review_by(plan.review_at_s)
