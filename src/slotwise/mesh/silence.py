"""One timer for the timeouts of all workers."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable


class Silence:
    """Everyone has the same timeout, so the order in which they were last heard is the order of expiry."""

    def __init__(
        self, timeout_s: float, on_silent: Callable[[str], None], clock: Callable[[], float]
    ) -> None:
        self._timeout_s, self._on_silent, self._clock = timeout_s, on_silent, clock
        self._heard_at: OrderedDict[str, float] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def heard(self, worker_id: str) -> None:
        self._heard_at[worker_id] = self._clock()
        self._heard_at.move_to_end(worker_id)
        if self._timer is None:
            self._arm()

    def forget(self, worker_id: str) -> None:
        self._heard_at.pop(worker_id, None)

    def set_timeout(self, timeout_s: float) -> None:
        """A new timeout starts now for everyone."""
        if timeout_s != self._timeout_s:
            self._timeout_s, worker_ids = timeout_s, list(self._heard_at)
            self.close()
            for worker_id in worker_ids:
                self.heard(worker_id)

    def close(self) -> None:
        self._heard_at.clear()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _arm(self) -> None:
        self._timer = None
        if self._heard_at:
            delay_s = next(iter(self._heard_at.values())) + self._timeout_s - self._clock()
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._expire)

    def _expire(self) -> None:
        cutoff = self._clock() - self._timeout_s
        try:
            while self._heard_at and next(iter(self._heard_at.values())) <= cutoff:
                self._on_silent(self._heard_at.popitem(last=False)[0])
        finally:
            self._arm()
