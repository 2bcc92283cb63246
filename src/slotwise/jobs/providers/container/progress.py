"""How far a download has come, as an occasional line for an op's log."""

import time
from collections.abc import Callable, Hashable
from typing import Final

from slotwise.units import format_size

REPORT_INTERVAL_S: Final = 1.0


class Progress:
    """Adds up the parts of one download: the layers of an image, or the files of a resource."""

    def __init__(self, label: str, report: Callable[[str], None]) -> None:
        self._label, self._report = label, report
        self._parts: dict[Hashable, tuple[int, int]] = {}
        self._next_report_s = 0.0

    def expect(self, part: Hashable, total_bytes: int) -> None:
        self._parts[part] = 0, total_bytes

    def update(self, part: Hashable, done_bytes: int, total_bytes: int) -> None:
        self._parts[part] = done_bytes, max(done_bytes, total_bytes)
        if (now_s := time.monotonic()) >= self._next_report_s:
            self._next_report_s = now_s + REPORT_INTERVAL_S
            done, total = map(sum, zip(*self._parts.values(), strict=True))
            self._report(f"{self._label}: {format_size(done)} of {format_size(total)}")

    def complete(self, part: Hashable) -> None:
        _, total_bytes = self._parts.get(part, (0, 0))
        self._parts[part] = total_bytes, total_bytes
