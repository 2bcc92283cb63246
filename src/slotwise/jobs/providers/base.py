"""What the driver asks of whatever runs an op.

For one job the calls come in this order: `check`; `recover`, if the server stopped while the job ran;
`set_up`; `start` for each attempt of each op; and `clean_up`. A failure that the user can act on is a
`SlotwiseError`, whose message becomes the op's error.

Restart policies, retries, timeouts and health checks are the engine's business. A provider runs an op once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from slotwise.jobs.format.arguments import Args
from slotwise.telemetry.types import Sample as Sample
from slotwise.telemetry.types import Stream as Stream

Handle = dict[str, Any]
"""JSON by which a later server finds what this one started."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """One attempt at one op."""

    job_id: str
    """Lower-case letters, digits and hyphens, so it is safe in the name of a container or a network."""
    op_id: str
    """The user's text, and so not safe there."""
    attempt: int
    args: Args
    env: Mapping[str, str]
    """What the op gets beyond the provider's own base: `args.env`, its key and the configured variables."""
    gpus: Sequence[str] = ()
    """The devices reserved for the op, by UUID or index. It must see no others."""
    on_output: Callable[[Stream, bytes], None]
    """Takes what the op prints, in chunks that may split lines."""
    on_progress: Callable[[str], None]
    """Takes a line for the op's `info` log, such as how far a pull has come."""


class Address(msgspec.Struct, frozen=True, kw_only=True):
    """Where a running op can be reached."""

    host: str = "127.0.0.1"
    """Its name among the other ops of the job."""
    ip: str = "127.0.0.1"
    ports: dict[int, tuple[str, int]] = {}
    """For each exposed port, the host and port on which this machine reaches it."""
    proxied: bool = False
    """Whether those lead to a forwarder, which accepts connections even while the op does not."""


def host_port(host: str, port: int | str) -> str:
    """As a URL has them, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Execution(ABC):
    """An attempt that has started."""

    handle: Handle | None = None
    address: Address | None = None
    results: Mapping[str, list[str]] = {}
    """Results that no pattern has to find, read once `wait` has returned."""

    @abstractmethod
    async def wait(self) -> int:
        """The exit code (128 + N after signal N), once all output has been passed on.

        It is called once, and goes on through `stop`.
        """

    @abstractmethod
    async def stop(self, grace_s: float) -> None:
        """Sends SIGTERM, then SIGKILL after the grace period. Returns when nothing of the attempt is left.

        It is called exactly once for every execution, also for one that has exited by itself.
        """

    async def stats(self) -> Sample | None:
        """Asked about once a second. None means that there is nothing to measure."""
        return None

    def report_health(self, report: Callable[[str | None, int | None], None]) -> bool:
        """False leaves the health checks to the driver. An execution that is out of its reach does them.

        `report` then takes what is wrong (None once they pass), and how many restarts that allows.
        """
        return False


class Provider(ABC):
    """Serves all jobs. Only `start` has no default."""

    async def check(self) -> None:  # noqa: B027
        """Raises `Unavailable`, saying what to install, if no op could start."""

    async def set_up(self, job_id: str) -> str | None:
        """Makes what the job's ops share, or finds it again after a crash.

        Returns the address of this machine as those ops see it, for the server to listen on, or None if they
        reach its loopback.
        """
        return None

    @abstractmethod
    async def start(self, launch: Launch) -> Execution:
        """Fetches what the op needs and starts it. If it fails or is cancelled, it leaves nothing running."""

    async def recover(self, job_id: str, handles: Sequence[Handle]) -> None:  # noqa: B027
        """Ends whatever a dead server left running for the job, and keeps its volumes.

        The server may have died before it stored a handle, so `handles` can be incomplete.
        """

    async def clean_up(self, job_id: str) -> None:  # noqa: B027
        """Removes all that is left of the job. It may be repeated, and may come without a `set_up`."""

    async def close(self) -> None:  # noqa: B027
        """Lets go of connections, once no job is running."""
