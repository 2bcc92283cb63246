"""What the driver asks of the mesh, for the ops that have a placement."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from slotwise.auth.grant import Grant
from slotwise.errors import Unavailable
from slotwise.jobs.format.crews import Crew
from slotwise.jobs.format.definition import Op, OpType
from slotwise.jobs.providers.base import Execution, Launch, Provider


class WorkerLost(Unavailable):
    """The attempt went with its worker. That is not the op's fault, and does not use up its retries."""

    code = "worker_lost"


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerRequest:
    """An op in want of a worker."""

    job_id: str
    op: Op
    attempt: int
    owner: Grant | None
    crew: Crew
    crew_types: frozenset[OpType]
    home: str | None
    """The worker on which others of its crew have run."""
    home_has_data: bool
    """They left something in a volume there, so no other worker will do."""
    on_progress: Callable[[str], None]


class ClaimedWorker(Provider):
    """One worker, claimed for an op. It does the op's health checks, GPU reservation and base URL itself."""

    worker_id: str
    host: str | None
    """The worker's address as the op sees it, or None for its loopback."""


class Workers(Provider):
    @abstractmethod
    def assign(self, request: WorkerRequest) -> AbstractAsyncContextManager[ClaimedWorker]:
        """Waits for an eligible worker, and holds the claim on it until the block ends."""

    async def start(self, launch: Launch) -> Execution:
        raise NotImplementedError("an op is started on the worker that `assign` gives")


class NoWorkers(Workers):
    def assign(self, request: WorkerRequest) -> AbstractAsyncContextManager[ClaimedWorker]:
        raise Unavailable(
            "no worker satisfies the op's `execution.placement`: only a server has workers",
            code="no_eligible_worker",
        )
