"""The wall clock, and ledger time, which never runs backwards and keeps its rate after a step back."""

import time
from collections.abc import Callable

from slotwise.errors import InvalidInput

_NS_PER_MS = 1_000_000
# A fencing token is the time in microseconds, and has to fit a double.
_LATEST_MS = 2**53 // 1000


def now_ms() -> int:
    """The wall clock, in Unix milliseconds."""
    return time.time_ns() // _NS_PER_MS


class SystemClock:
    """The wall clock, or as far ahead of it as a step back has left the ledger.

    It is the time since boot plus an offset that only rises. A step back therefore changes nothing, and a
    step forward that only undoes one expires no lease.
    """

    def __init__(self) -> None:
        self.skew_ms = 0
        self._offset_ns = 0

    def adopt(self, skew_ms: int) -> None:
        """Takes over the lead that the ledger had when it was last written."""
        self._offset_ns = time.time_ns() + skew_ms * _NS_PER_MS - time.clock_gettime_ns(time.CLOCK_BOOTTIME)

    def read(self, not_before_ms: int) -> int:
        wall_ns = time.time_ns()
        uptime_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        now_ns = max(wall_ns, uptime_ns + self._offset_ns, not_before_ms * _NS_PER_MS)
        self._offset_ns = now_ns - uptime_ns
        self.skew_ms = (now_ns - wall_ns) // _NS_PER_MS
        return now_ns // _NS_PER_MS


class GivenClock:
    """A caller's `now`. Its lead is never stored, as it means nothing to a scheduler with another clock."""

    skew_ms = 0

    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._lead_ms = 0

    def adopt(self, skew_ms: int) -> None:
        pass

    def read(self, not_before_ms: int) -> int:
        reading = self._now()
        if not isinstance(reading, int | float) or not 0 <= reading < _LATEST_MS:
            raise InvalidInput(f"now() must return Unix milliseconds, not {reading!r}")
        self._lead_ms = max(self._lead_ms, not_before_ms - int(reading))
        return int(reading) + self._lead_ms
