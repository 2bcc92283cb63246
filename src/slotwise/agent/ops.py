"""The ops on a worker: which of them it agrees to run, and what each is given."""

import asyncio
from collections.abc import Collection
from contextlib import AsyncExitStack

import msgspec

from slotwise.agent.outbox import Outbox
from slotwise.agent.running_op import RunningOp
from slotwise.agent.workspaces import Workspaces
from slotwise.errors import Forbidden, InvalidInput
from slotwise.jobs.format.arguments import Args, ChatCalls, ProcessArgs
from slotwise.jobs.format.definition import ARGS_OF
from slotwise.jobs.providers.base import Launch, Provider, Sample
from slotwise.jobs.providers.chat import ChatProvider
from slotwise.jobs.providers.choice import Providers
from slotwise.jobs.providers.gpus import with_gpu
from slotwise.jobs.providers.workers import WorkerLost
from slotwise.jobs.settings import JobSettings
from slotwise.mesh.link.messages import OpNote, Output, Run
from slotwise.mesh.link.stream import Stream
from slotwise.runners.pool import ModelPool


class Ops:
    def __init__(
        self, settings: JobSettings, providers: Providers, workspaces: Workspaces, pool: ModelPool
    ) -> None:
        self.running: dict[str, RunningOp] = {}
        """Until the server has heard the end of each."""
        self.kinds: Collection[str] = ()
        """The types of op that the worker's owner allows, whatever the server asks."""
        self.settings, self._providers, self._workspaces, self._pool = settings, providers, workspaces, pool

    async def attend(self, run: Run, stream: Stream) -> None:
        if (op := self.running.get(run.attempt_id)) is None:
            if run.received:
                raise WorkerLost("the worker no longer has the op")
            op = self.running[run.attempt_id] = RunningOp(run, self._prepare, self.settings)
        await op.attend(stream, run.received)
        self.running.pop(run.attempt_id, None)

    async def measure(self, attempt_id: str) -> Sample | None:
        return await op.stats() if (op := self.running.get(attempt_id)) else None

    async def drop(self, attempt_ids: Collection[str]) -> None:
        """Kills those attempts, and forgets what they had still to say."""
        ops = [self.running[attempt_id] for attempt_id in attempt_ids if attempt_id in self.running]
        for op in ops:
            op.stop(0)
        if ops:
            await asyncio.wait([op.task for op in ops])
        for op in ops:
            self.running.pop(op.run.attempt_id, None)

    def check_kind(self, op_type: str) -> None:
        if op_type not in self.kinds:
            raise Forbidden(f"this worker does not run {op_type} ops")

    async def _prepare(self, run: Run, outbox: Outbox, held: AsyncExitStack) -> tuple[Provider, Launch]:
        self.check_kind(run.op_type)
        args, route = _read_args(run), await self._workspaces.route(run.job_id, run.op_type)
        env = self.settings.env | ({"OPENAI_BASE_URL": route.base_url} if route.base_url else {}) | run.env
        if isinstance(args, ProcessArgs):
            args = msgspec.structs.replace(
                args, work_dir=self._workspaces.work_dir(run.job_id, args.work_dir)
            )
        launch = Launch(
            job_id=run.job_id,
            op_id=run.op_id,
            attempt=run.number,
            args=args,
            env=env,
            on_output=lambda stream, data: outbox.add(Output(stream, data)),
            on_progress=lambda text: outbox.add(OpNote(text)),
        )
        if isinstance(args, ChatCalls):
            return ChatProvider(route.base_url), launch
        return self._providers.local(run.op_type), await with_gpu(launch, self._pool, held)


def _read_args(run: Run) -> Args:
    kind = ChatCalls if run.op_type == "inference/chat" else ARGS_OF[run.op_type]
    try:
        args: Args = msgspec.convert(run.args, kind)  # type: ignore[assignment]
    except msgspec.ValidationError as error:
        raise InvalidInput(
            f"the worker cannot read the op's args, and may need an upgrade: {error}"
        ) from None
    return args
