"""One timer for a timeout that each worker has."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable


class Timeouts:
    """Everyone has the same timeout, so the order in which they last started is the order of expiry."""

    def __init__(
        self, timeout_s: float, on_expired: Callable[[str], None], clock: Callable[[], float]
    ) -> None:
        self._timeout_s, self._on_expired, self._clock = timeout_s, on_expired, clock
        self._started_at: OrderedDict[str, float] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def restart(self, worker_id: str) -> None:
        self._started_at[worker_id] = self._clock()
        self._started_at.move_to_end(worker_id)
        if self._timer is None:
            self._arm()

    def cancel(self, worker_id: str) -> None:
        self._started_at.pop(worker_id, None)

    def set_timeout(self, timeout_s: float) -> None:
        """A new timeout starts now for everyone."""
        if timeout_s != self._timeout_s:
            self._timeout_s, worker_ids = timeout_s, list(self._started_at)
            self.close()
            for worker_id in worker_ids:
                self.restart(worker_id)

    def close(self) -> None:
        self._started_at.clear()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _arm(self) -> None:
        self._timer = None
        if self._started_at:
            delay_s = next(iter(self._started_at.values())) + self._timeout_s - self._clock()
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._expire)

    def _expire(self) -> None:
        cutoff = self._clock() - self._timeout_s
        try:
            while self._started_at and next(iter(self._started_at.values())) <= cutoff:
                self._on_expired(self._started_at.popitem(last=False)[0])
        finally:
            self._arm()
