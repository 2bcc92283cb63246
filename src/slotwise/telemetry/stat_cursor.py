"""A reader's place in the stats of a scope."""

from typing import TYPE_CHECKING, Final

from slotwise.errors import InvalidInput
from slotwise.telemetry.stat_store import StatStore
from slotwise.telemetry.types import Stat

if TYPE_CHECKING:
    from slotwise.telemetry.series import Series

_MAX_MS: Final = 2**53


class StatCursor:
    """`interval_ms` keeps, per op, the first sample and then each at least that long after the last kept."""

    def __init__(
        self,
        store: StatStore,
        scope: str,
        *,
        op_id: str | None = None,
        start_ms: int | None = None,
        end_ms: int | None = None,
        interval_ms: int | None = None,
    ) -> None:
        for name, value in (("start", start_ms), ("end", end_ms), ("interval_ms", interval_ms)):
            if value is not None and not 0 <= value <= _MAX_MS:
                raise InvalidInput(f"{name} is {value}; it must be from 0 to {_MAX_MS} milliseconds")
        self._store, self._scope, self._op_id = store, scope, op_id
        self._start_ms, self._end_ms, self._interval_ms = start_ms, end_ms, interval_ms or 0
        self._seen: dict[str, int] = {}
        self._resume_ms: dict[str, int] = {}

    def read_series(self) -> "dict[str, Series]":
        """What is new since the last read, by op."""
        from slotwise.telemetry.series import select

        found = {}
        for op_id, samples in self._store.read(self._scope, self._op_id, self._seen).items():
            start_ms = self._resume_ms.get(op_id, self._start_ms)
            series = select(samples, start_ms, self._end_ms, self._interval_ms)
            if len(series):
                found[op_id] = series
                self._resume_ms[op_id] = int(series["timestamp"][-1]) + self._interval_ms
        return found

    def read(self) -> list[Stat]:
        """What is new since the last read, merged in time order."""
        by_op = self.read_series()
        return in_time_order([Stat.from_row(op_id, row) for op_id in by_op for row in by_op[op_id].tolist()])


def in_time_order(stats: list[Stat]) -> list[Stat]:
    return sorted(stats, key=lambda stat: (stat.timestamp, stat.op_id))
