"""One attempt at an op, on a worker. It runs whether or not a link is there to hear of it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from slotwise import limits
from slotwise.agent.outbox import Outbox
from slotwise.errors import SlotwiseError
from slotwise.jobs.engine.messages import Report, Unhealthy
from slotwise.jobs.format.arguments import RunArgs
from slotwise.jobs.providers.base import Address, Execution, Launch, Provider, Sample
from slotwise.jobs.running.health import HealthWatch
from slotwise.jobs.settings import JobSettings
from slotwise.mesh.link.messages import ORDER, Began, Ended, OpHealth, OpNote, Run, Stop, Updates
from slotwise.mesh.link.stream import Stream

Prepare = Callable[[Run, Outbox, AsyncExitStack], Awaitable[tuple[Provider, Launch]]]

logger = logging.getLogger(__name__)


class RunningOp:
    def __init__(self, run: Run, prepare: Prepare, settings: JobSettings) -> None:
        self.run, self._settings = run, settings
        self.outbox = Outbox()
        self._execution: Execution | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._grace_s: float | None = None
        self._launching = True
        self._end, self._has_ended = Ended(None), False
        self._stream: Stream | None = None
        self.task = asyncio.create_task(self._live(prepare))
        # A task that is cancelled before its first step never runs its own `finally`.
        self.task.add_done_callback(self._ended)

    def stop(self, grace_s: float) -> None:
        """A later call with less grace hurries a stop that is under way."""
        if self._grace_s is not None and grace_s >= self._grace_s:
            return
        if self._launching and self._grace_s is None:
            self.task.cancel()
        self._grace_s = grace_s
        if self._execution is not None:
            if self._stopping is not None:
                self._stopping.cancel()
            self._stopping = asyncio.create_task(self._execution.stop(grace_s))

    async def stats(self) -> Sample | None:
        return await self._execution.stats() if self._execution and self._stopping is None else None

    async def attend(self, stream: Stream, received: int) -> None:
        """Returns when the server has every update. A stream on a newer link takes the place of the last."""
        if self._stream is not None:
            self._stream.close()
        self._stream = stream
        self.outbox.acknowledge(received)
        sending = asyncio.create_task(self._send(stream, received))
        try:
            while self.outbox or not self._has_ended:
                order = await stream.hear(ORDER)
                if isinstance(order, Stop):
                    self.stop(order.grace_s)
                elif self._stream is stream:
                    self.outbox.acknowledge(order.received)
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    def _ended(self, _: object) -> None:
        self._has_ended = True
        self.outbox.add(self._end)

    async def _send(self, stream: Stream, number: int) -> None:
        while True:
            batch = await self.outbox.batch_from(number)
            await stream.say(Updates(self.run.fencing_token, number, batch))
            number += len(batch)

    async def _live(self, prepare: Prepare) -> None:
        try:
            async with AsyncExitStack() as held:
                try:
                    provider, launch = await prepare(self.run, self.outbox, held)
                    execution = self._execution = await provider.start(launch)
                finally:
                    self._launching = False
                if self._grace_s is not None:
                    # The provider finished starting it in spite of the cancellation.
                    self._stopping = asyncio.create_task(execution.stop(self._grace_s))
                self._end = Ended(await self._follow(launch, execution), results=dict(execution.results))
        except SlotwiseError as error:
            self._end = Ended(None, error.message[: limits.ERROR_MESSAGE_CHARS])
        except Exception as error:
            logger.exception("An op of %s failed unexpectedly", self.run.job_id)
            self._end = Ended(None, f"the worker failed unexpectedly ({type(error).__name__}); see its log")

    async def _follow(self, launch: Launch, execution: Execution) -> int:
        self.outbox.add(Began(execution.address))
        watching = None
        if isinstance(launch.args, RunArgs) and launch.args.expose:
            address = execution.address or Address()
            health = HealthWatch(launch.op_id, launch.args, address, self._report, self._note)
            watching = asyncio.create_task(health.run(self._settings.health_interval))
        try:
            return await execution.wait()
        finally:
            if watching is not None:
                watching.cancel()
            self._execution = None
            await (self._stopping or execution.stop(self._settings.stop_grace))

    def _report(self, report: Report) -> None:
        self.outbox.add(
            OpHealth(report.error, report.max_restarts) if isinstance(report, Unhealthy) else OpHealth()
        )

    def _note(self, text: str) -> None:
        self.outbox.add(OpNote(text))
