"""One attempt at one op: takes what it needs, starts it, watches it, and gives everything back."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Final

import msgspec

from slotwise.admission.priorities import priority_of
from slotwise.core.caller import EMBEDDED
from slotwise.errors import InvalidInput, SlotwiseError
from slotwise.jobs.engine.messages import Exited, Faulted, Ready, Started, Unhealthy
from slotwise.jobs.format.arguments import Args, ChatCalls, ProcessArgs, RunArgs
from slotwise.jobs.format.crews import volumes_of
from slotwise.jobs.format.definition import Op
from slotwise.jobs.format.expansion import launch_args
from slotwise.jobs.format.results import Matcher
from slotwise.jobs.providers.base import Address, Execution, Launch, Provider, Stream
from slotwise.jobs.providers.gpus import with_gpu
from slotwise.jobs.providers.workers import WorkerLost, WorkerRequest
from slotwise.jobs.running.health import HealthWatch
from slotwise.jobs.running.workspace import HostRoute
from slotwise.limits import ERROR_MESSAGE_CHARS

if TYPE_CHECKING:
    from slotwise.jobs.running.driver import Driver

FIRST_SAMPLE_S: Final = 0.25
SAMPLE_INTERVAL_S: Final = 1.0

logger = logging.getLogger(__name__)


class Attempt:
    def __init__(self, driver: Driver, op: Op, number: int, after_version: int) -> None:
        """Nothing is launched until the store has `after_version`, so a crash cannot undo its conditions."""
        self._driver, self._runtime, self._op, self._number = driver, driver.runtime, op, number
        self._results = driver.engine.ops[op.id].results
        self._log = driver.writer(op.id)
        self._matcher = Matcher(op.result_rules, self._results) if op.results else None
        self._execution: Execution | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._watchers: list[asyncio.Task[None]] = []
        self._launching = True
        self.halted = False
        self._exit_code: int | None = None
        self._error: str | None = None
        self._worker_id: str | None = None
        self._lost = False
        self.task = asyncio.create_task(self._run(after_version))
        # A task that is cancelled before its first step never runs its own `finally`.
        self.task.add_done_callback(
            lambda _: driver.hear(Exited(op.id, self._exit_code, self._error, self._lost))
        )

    def halt(self) -> None:
        if self._launching and not self.halted:
            self.task.cancel()
        self.halted = True
        if self._execution is not None:
            self._stopping = asyncio.create_task(self._execution.stop(self._runtime.settings.stop_grace))
            self._execution = None

    async def _run(self, after_version: int) -> None:
        try:
            async with AsyncExitStack() as held:
                try:
                    await self._runtime.store.flush_patiently(after_version)
                    args, execution = await self._launch(held)
                finally:
                    self._launching = False
                self._execution = execution
                if self.halted:  # The provider finished starting it in spite of the cancellation.
                    self.halt()
                await self._follow(args, execution)
        except SlotwiseError as error:
            self._lost = isinstance(error, WorkerLost) and self._error is None
            self._error = self._error or error.message[:ERROR_MESSAGE_CHARS]
        except Exception as error:
            logger.exception("An op of %s failed unexpectedly", self._driver.job_id)
            self._error = f"Slotwise failed unexpectedly ({type(error).__name__}); its log has the details"

    async def _launch(self, held: AsyncExitStack) -> tuple[Args, Execution]:
        driver, runtime, op = self._driver, self._runtime, self._op
        provider, route = await self._find_provider(held)
        if op.execution.lease is not None:
            await self._take_lease(held, op.execution.lease)
        expand = partial(launch_args, driver.plan, op, partial(driver.values.lookup, this_machine=route.host))
        # A request for each of many thousand items would hold up the event loop for seconds.
        args = await asyncio.to_thread(expand) if "for_each" in op.args else expand()
        priority = args.priority if isinstance(args, ChatCalls) else driver.plan.definition.priority
        key = held.enter_context(runtime.op_key(driver.record, op.id, driver.plan.unblocks[op.id], priority))
        given = {"OPENAI_BASE_URL": route.base_url, "OPENAI_API_KEY": key}
        env = runtime.settings.env | {name: value for name, value in given.items() if value}
        env |= {
            "SLOTWISE_JOB_ID": driver.job_id,
            "SLOTWISE_OP_ID": op.id,
            "SLOTWISE_ATTEMPT": str(self._number),
        }
        if isinstance(args, RunArgs):
            env |= args.env
        if isinstance(args, ProcessArgs) and op.execution.placement is None:
            args = msgspec.structs.replace(args, work_dir=driver.workspace.work_dir(args.work_dir))
        launch = Launch(
            job_id=driver.job_id,
            op_id=op.id,
            attempt=self._number,
            args=args,
            env=env,
            on_output=self._match_output if self._matcher else self._log.feed,
            on_progress=self._log.info,
        )
        if op.execution.placement is None:
            launch = await with_gpu(launch, runtime.models, held)
        return args, await provider.start(launch)

    async def _find_provider(self, held: AsyncExitStack) -> tuple[Provider, HostRoute]:
        providers = self._runtime.providers
        if self._op.execution.placement is None:
            provider = providers.of(self._op)
            return provider, await self._driver.workspace.route(provider)
        claimed = await held.enter_async_context(providers.remote.assign(self._worker_request()))
        self._worker_id = claimed.worker_id
        return claimed, HostRoute(claimed.host, base_url=None)

    def _worker_request(self) -> WorkerRequest:
        driver, plan = self._driver, self._driver.plan
        crew = plan.crews[self._op.id]
        ran = [
            state for op_id in crew.op_ids if op_id != self._op.id and (state := driver.op(op_id)).worker_id
        ]
        wrote = [
            state
            for state in ran
            if not state.live
            and plan.ops[state.id].type == "container/run"
            and volumes_of(plan.ops[state.id])
        ]
        return WorkerRequest(
            job_id=driver.job_id,
            op=self._op,
            attempt=self._number,
            owner=driver.record.owner,
            crew=crew,
            crew_types=frozenset(plan.ops[op_id].type for op_id in crew.op_ids),
            home=next((state.worker_id for state in wrote + ran), None),
            home_has_data=bool(wrote),
            on_progress=self._log.info,
        )

    async def _take_lease(self, held: AsyncExitStack, resource_id: str) -> None:
        driver, scheduler = self._driver, self._runtime.scheduler
        assert scheduler is not None
        owner, priority = driver.record.owner, driver.plan.definition.priority
        lease = await held.enter_async_context(
            scheduler.on_behalf_of(owner.caller if owner else EMBEDDED).lease(
                resource_id,
                agent=driver.job_id,
                mission_id=driver.job_id,
                execution_id=self._op.id,
                unblocks_count=driver.plan.unblocks[self._op.id],
                **priority_of(priority),
            )
        )
        lease.on_interrupt(lambda: self._fail(f"lost its lease on {resource_id!r}"))

    async def _follow(self, args: Args, execution: Execution) -> None:
        driver, op_id = self._driver, self._op.id
        runs = args if isinstance(args, RunArgs) else None
        sampling = asyncio.get_running_loop().call_later(
            FIRST_SAMPLE_S, lambda: self._watch(self._sample(execution))
        )
        try:
            serves = runs is not None and bool(runs.expose)
            policy = runs.restart if runs else None
            driver.hear(
                Started(op_id, not serves, policy, execution.address, execution.handle, self._worker_id)
            )
            if runs and serves and not execution.report_health(self._hear_health):
                health = HealthWatch(op_id, runs, execution.address or Address(), driver.hear, self._log.info)
                self._watch(health.run(self._runtime.settings.health_interval))
            self._exit_code = await execution.wait()
        finally:
            sampling.cancel()
            for watcher in self._watchers:
                watcher.cancel()
            self._execution = None
            self._log.finish()
            await (self._stopping or execution.stop(self._runtime.settings.stop_grace))
        if self._matcher:
            self._matcher.finish()
        self._results.update(execution.results)

    def _hear_health(self, error: str | None, max_restarts: int | None) -> None:
        op_id = self._op.id
        self._driver.hear(Ready(op_id) if error is None else Unhealthy(op_id, error, max_restarts))

    def _watch(self, watcher: Coroutine[Any, Any, None]) -> None:
        self._watchers.append(asyncio.create_task(watcher))

    async def _sample(self, execution: Execution) -> None:
        loop = asyncio.get_running_loop()
        while True:
            next_at = loop.time() + SAMPLE_INTERVAL_S
            try:
                if sample := await execution.stats():
                    self._log.sample(sample)
            except (SlotwiseError, OSError) as error:
                logger.debug("No stats for an op of %s: %s", self._driver.job_id, error)
            await asyncio.sleep(max(0, next_at - loop.time()))

    def _match_output(self, stream: Stream, chunk: bytes) -> None:
        assert self._matcher is not None
        self._log.feed(stream, chunk)
        try:
            self._matcher.feed(stream, chunk)
        except InvalidInput as error:
            self._fail(error.message)

    def _fail(self, error: str) -> None:
        self._error = self._error or error
        self._driver.hear(Faulted(self._op.id, error))
