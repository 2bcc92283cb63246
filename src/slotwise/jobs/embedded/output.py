"""The logs and stats of a `Job`."""

import asyncio
import inspect
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from slotwise.errors import InvalidInput
from slotwise.jobs.running import following
from slotwise.jobs.running.driver import Driver
from slotwise.telemetry.service import Telemetry
from slotwise.telemetry.types import LogEntry, LogType, Sample, Stat
from slotwise.telemetry.writer import Writer

if TYPE_CHECKING:
    from slotwise.telemetry.series import Series

T = TypeVar("T")

logger = logging.getLogger(__name__)


class JobOutput(ABC):
    def __init__(self) -> None:
        self._subscriptions: dict[tuple[str, object], asyncio.Task[None]] = {}
        self._writers: dict[str, Writer] = {}

    @property
    @abstractmethod
    def _driver(self) -> Driver: ...

    @abstractmethod
    def _check_open(self) -> None: ...

    @property
    def _telemetry(self) -> Telemetry:
        self._check_open()
        return self._driver.runtime.telemetry

    def add_log(self, op_id: str, message: object, type: LogType = "info") -> None:
        """A list or a dict is logged as JSON."""
        if type not in get_args(LogType):
            raise InvalidInput(f"{type!r} is not a type of log: use one of {', '.join(get_args(LogType))}")
        writer = self._writer(op_id)
        is_data = isinstance(message, dict | list)
        text = json.dumps(message, ensure_ascii=False, default=str) if is_data else str(message)
        if type == "container":
            writer.feed("stdout", text.encode(errors="replace") + b"\n")
        else:
            (writer.error if type == "error" else writer.info)(text)

    async def get_logs_by_op(self, op_id: str) -> list[LogEntry]:
        return await self._logs(op_id=self._driver.op(op_id).id)

    async def get_logs_by_group(self, group: str) -> list[LogEntry]:
        self._driver.ops_of(group)
        return await self._logs(group=group)

    async def get_all_logs(self) -> list[LogEntry]:
        return await self._logs()

    async def follow_logs(self) -> AsyncIterator[LogEntry]:
        """History and then live entries, up to the job's end."""
        async with aclosing(following.follow_logs(self._driver)) as pages:
            async for page in pages:
                for entry in page.logs:
                    yield entry

    def subscribe(
        self, receiver: Callable[[LogEntry], object], matcher: Callable[[LogEntry], bool] | None = None
    ) -> None:
        """Passes what `follow_logs` gives to `receiver`, which may be async. A slow one never slows an op."""
        self._subscribe("logs", self.follow_logs(), receiver, matcher)

    def unsubscribe(self, receiver: Callable[[LogEntry], object]) -> None:
        self._unsubscribe("logs", receiver)

    def add_stat(self, op_id: str, sample: Sample, timestamp_ms: int | None = None) -> None:
        self._writer(op_id).sample(sample, timestamp_ms=timestamp_ms)

    async def get_stats_by_op(self, op_id: str) -> list[Stat]:
        return await self._telemetry.read_stats(self._driver.job_id, op_id=self._driver.op(op_id).id)

    async def get_all_stats(self) -> list[Stat]:
        return await self.query_stats()

    async def query_stats(
        self, start: int | None = None, end: int | None = None, interval_ms: int | None = None
    ) -> list[Stat]:
        """The bounds are Unix milliseconds, and inclusive."""
        job_id = self._driver.job_id
        return await self._telemetry.read_stats(job_id, start_ms=start, end_ms=end, interval_ms=interval_ms)

    async def query_series(
        self, start: int | None = None, end: int | None = None, interval_ms: int | None = None
    ) -> "dict[str, Series]":
        """The same samples as one structured numpy array for each op, with NaN for what was not measured."""
        job_id = self._driver.job_id
        return await self._telemetry.read_series(job_id, start_ms=start, end_ms=end, interval_ms=interval_ms)

    async def get_latest_stat_per_op(self, since: int = 0) -> list[Stat]:
        return await self._telemetry.latest_stats(self._driver.job_id, since_ms=since)

    async def follow_stats(self) -> AsyncIterator[Stat]:
        async with aclosing(following.follow_stats(self._driver)) as batches:
            async for batch in batches:
                for stat in batch:
                    yield stat

    def subscribe_stats(
        self, receiver: Callable[[Stat], object], matcher: Callable[[Stat], bool] | None = None
    ) -> None:
        self._subscribe("stats", self.follow_stats(), receiver, matcher)

    def unsubscribe_stats(self, receiver: Callable[[Stat], object]) -> None:
        self._unsubscribe("stats", receiver)

    def _subscribe(
        self,
        kind: str,
        source: AsyncIterator[T],
        receiver: Callable[[T], object],
        matcher: Callable[[T], bool] | None,
    ) -> None:
        self._check_open()
        self._unsubscribe(kind, receiver)
        self._subscriptions[kind, receiver] = asyncio.create_task(_relay(source, receiver, matcher))

    def _unsubscribe(self, kind: str, receiver: object) -> None:
        if task := self._subscriptions.pop((kind, receiver), None):
            task.cancel()

    def _writer(self, op_id: str) -> Writer:
        """Samples keep their order only within one writer."""
        self._check_open()
        if op_id not in self._writers:
            self._writers[op_id] = self._driver.writer(self._driver.op(op_id).id)
        return self._writers[op_id]

    async def _end_subscriptions(self, patience_s: float) -> None:
        """Receivers get this long to take what they have not yet seen."""
        tasks, self._subscriptions = list(self._subscriptions.values()), {}
        if tasks:
            await asyncio.wait(tasks, timeout=patience_s)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _logs(self, **filters: Any) -> list[LogEntry]:
        page = await self._telemetry.read_logs(self._driver.job_id, **filters)
        logs = page.logs
        while page.has_more:
            page = await self._telemetry.read_logs(self._driver.job_id, after=page.next_after, **filters)
            logs += page.logs
        return logs


async def _relay(
    source: AsyncIterator[T], receiver: Callable[[T], object], matcher: Callable[[T], bool] | None
) -> None:
    async for item in source:
        try:
            if (matcher is None or matcher(item)) and inspect.isawaitable(sent := receiver(item)):
                await sent
        except Exception:
            logger.exception("Unsubscribing %r, which failed", receiver)
            return
