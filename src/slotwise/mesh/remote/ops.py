"""The provider for ops that have a placement."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

import msgspec

from slotwise.errors import SlotwiseError
from slotwise.jobs.providers.base import Execution, Handle, Launch
from slotwise.jobs.providers.workers import Errand, Posting, Workers
from slotwise.mesh.link import messages
from slotwise.mesh.link.messages import CleanUp, Prepare, Run
from slotwise.mesh.link.stream import Stream
from slotwise.mesh.registry import Registry
from slotwise.mesh.remote.berths import Berths
from slotwise.mesh.remote.execution import RemoteExecution
from slotwise.mesh.remote.passage import Passage
from slotwise.mesh.remote.sessions import Sessions


class RemoteOps(Workers):
    def __init__(
        self, berths: Berths, registry: Registry, sessions: Sessions, stopping: asyncio.Event
    ) -> None:
        self._berths, self._registry, self._sessions, self._stopping = berths, registry, sessions, stopping
        self._postings: dict[str, _Posting] = {}
        self._started_at_s = time.monotonic()

    @contextlib.asynccontextmanager
    async def assign(self, errand: Errand) -> AsyncIterator[Posting]:
        async with self._berths.hold(errand) as berth:
            posting = _Posting(Passage(berth, self._sessions, self._stopping), errand)
            self._postings[posting.attempt_id] = posting
            try:
                await posting.prepare()
                yield posting
            finally:
                del self._postings[posting.attempt_id]

    def is_current(self, worker_id: str, attempt_id: str) -> bool:
        posting = self._postings.get(attempt_id)
        return posting is not None and self._registry.holds(worker_id, posting.claim_id)

    async def recover(self, job_id: str, handles: Sequence[Handle]) -> None:
        """A worker ends the last server's ops before it links to this one, or else when its time runs out."""
        left_s = self._started_at_s + self._registry.settings.heartbeat_timeout - time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(left_s):
                while not all(self._sessions.get(handle["worker_id"]) for handle in handles):
                    await self._sessions.changed()

    async def clean_up(self, job_id: str) -> None:
        """A worker that is away is told when it links again."""
        sessions = [session for session in self._sessions.all() if job_id in session.job_ids]
        for session in sessions:
            session.job_ids.remove(job_id)
        asked = (session.link.ask(CleanUp(job_id), messages.DONE) for session in sessions)
        for outcome in await asyncio.gather(*asked, return_exceptions=True):
            if isinstance(outcome, SlotwiseError) and outcome.code != "link_lost":
                raise outcome


class _Posting(Posting):
    def __init__(self, passage: Passage, errand: Errand) -> None:
        self._passage, self._errand = passage, errand
        self.worker_id, self.claim_id = passage.berth.worker.worker_id, passage.berth.claim.claim_id
        self.attempt_id = f"{self.claim_id}/{errand.op.id}/{errand.attempt}"

    async def prepare(self) -> None:
        async def ask(stream: Stream) -> str | None:
            assert self._passage.session is not None
            self._passage.session.job_ids.add(self._errand.job_id)
            await stream.say(Prepare(self._errand.job_id, self._errand.op.type))
            return (await stream.hear(messages.PREPARED)).host

        self.host = await self._passage.across_links(ask)

    async def start(self, launch: Launch) -> Execution:
        op, berth = self._errand.op, self._passage.berth
        run = Run(
            attempt_id=self.attempt_id,
            claim_id=self.claim_id,
            fencing_token=berth.lease.fencing_token,
            received=0,
            job_id=launch.job_id,
            op_id=launch.op_id,
            number=launch.attempt,
            op_type=op.type,
            args=msgspec.to_builtins(launch.args),
            env=dict(launch.env),
        )
        launch.on_progress(f"running on the worker {berth.worker.name!r}")
        execution = RemoteExecution(self._passage, run, launch, reads_results=bool(op.results))
        try:
            await execution.begun()
        except BaseException:
            await execution.stop(0)
            raise
        return execution
