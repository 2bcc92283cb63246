"""The writing end: rings in memory, where output and samples wait for the next commit."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from slotwise.core.log_ring import LogRing
from slotwise.core.stat_ring import StatRing
from slotwise.ledger.clock import now_ms
from slotwise.telemetry.types import SOURCES, Sample, Stream

_STREAMS = {stream: source for source, (_, stream) in enumerate(SOURCES) if stream}
_INFO, _ERROR = SOURCES.index(("info", None)), SOURCES.index(("error", None))


class Written(NamedTuple):
    """What one writer took in since the last commit."""

    op_id: str
    group: str | None
    dropped: int
    records: list[tuple[int, int, int, int, bytes]]
    samples: bytes


@dataclass
class Batch:
    """One commit. Its deletions, of (scope, op or None for all), come before its writes."""

    deletions: list[tuple[str, str | None]]
    scopes: dict[str, list[Written]] = field(default_factory=dict)


class Backlog:
    """Whatever is not yet committed. Its lock is never held across I/O."""

    def __init__(self, on_work: Callable[[], None]) -> None:
        self.lock = threading.Lock()
        self.order = itertools.count()
        self._on_work = on_work
        self._writers: set[Writer] = set()
        self._deletions: list[tuple[str, str | None]] = []

    def note(self, writer: "Writer") -> None:
        """The caller holds the lock."""
        if not self._writers:
            self._on_work()
        self._writers.add(writer)

    def delete(self, scope: str, op_id: str | None) -> None:
        with self.lock:
            for writer in self._writers:
                if writer.scope == scope and op_id in (None, writer.op_id):
                    writer._take()
            self._deletions.append((scope, op_id))
            self._on_work()

    def take(self) -> Batch:
        """Empties all rings at one instant, so that no entry is committed ahead of an older one."""
        with self.lock:
            batch = Batch(self._deletions)
            for writer in self._writers:
                written = writer._take()
                if written.records or written.samples:
                    batch.scopes.setdefault(writer.scope, []).append(written)
            self._writers, self._deletions = set(), []
        return batch


class Writer:
    """Takes in one op's output, messages and samples, from any thread. No call waits for the disk."""

    __slots__ = ("_backlog", "_logs", "_stats", "group", "op_id", "scope")

    def __init__(
        self, backlog: Backlog, scope: str, op_id: str, group: str | None, log_bytes: int, stat_bytes: int
    ) -> None:
        self.scope, self.op_id, self.group = scope, op_id, group
        self._backlog = backlog
        self._logs = LogRing(log_bytes)
        self._stats = StatRing(stat_bytes)

    def feed(self, stream: Stream, chunk: bytes | bytearray | memoryview) -> None:
        """Takes output as it was read: any number of lines, or part of one."""
        backlog = self._backlog
        with backlog.lock:
            self._logs.feed(_STREAMS[stream], chunk, now_ms(), next(backlog.order))
            backlog.note(self)

    def info(self, message: str) -> None:
        self._add(_INFO, message)

    def error(self, message: str) -> None:
        self._add(_ERROR, message)

    def sample(self, sample: Sample, *, timestamp_ms: int | None = None) -> None:
        with self._backlog.lock:
            self._stats.add(now_ms() if timestamp_ms is None else timestamp_ms, sample.measures())
            self._backlog.note(self)

    def finish(self) -> None:
        """Call when the output ends: keeps a last line that has no newline. The writer stays usable."""
        with self._backlog.lock:
            self._logs.finish(now_ms(), next(self._backlog.order))
            self._backlog.note(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    def _add(self, source: int, message: str) -> None:
        with self._backlog.lock:
            self._logs.add(source, message.encode(errors="replace"), now_ms(), next(self._backlog.order))
            self._backlog.note(self)

    def _take(self) -> Written:
        return Written(self.op_id, self.group, *self._logs.take(), self._stats.take())
