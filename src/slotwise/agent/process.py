"""`slotwise worker join` as a process: its folder, its signals and its probes."""

import asyncio
import contextlib
import fcntl
import logging
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from slotwise.agent.credentials import Credentials
from slotwise.agent.membership import Membership
from slotwise.agent.models import offered_models
from slotwise.agent.registration import describe
from slotwise.agent.standing import Standing
from slotwise.agent.workshop import Workshop
from slotwise.client.transport import AsyncTransport
from slotwise.config import Config
from slotwise.errors import Conflict, InvalidInput, StorageError, Unavailable
from slotwise.runners.system import read_system

logger = logging.getLogger("slotwise.mesh")


@dataclass(frozen=True, kw_only=True)
class Joining:
    url: str
    ca_file: Path | None
    config: Config
    folder: Path
    token: str | None
    join_secret: str | None
    health_port: int | None


async def work(joining: Joining) -> None:
    """Returns after SIGTERM or SIGINT, once the work here has ended. A second signal ends that work."""
    config, standing = joining.config, Standing(joining.folder)
    name = config.worker.name or socket.gethostname()
    signals = _Signals(config.worker.drain_timeout)
    async with contextlib.AsyncExitStack() as stack:
        transport = await stack.enter_async_context(
            AsyncTransport(joining.url, token="", ca_file=joining.ca_file)
        )
        credentials = Credentials(
            transport, joining.folder / "grant.json", name, joining.token, joining.join_secret
        )
        if not credentials.has_any:
            raise InvalidInput(
                "a worker needs --token (see `slotwise grant issue`) or the server's join secret"
            )
        stack.enter_context(_claimed(joining.folder))
        standing.hold_for(0)
        stack.callback(standing.hold_for, 0)
        if joining.health_port is not None:
            await stack.enter_async_context(_probes(joining.health_port, standing))
        workshop = Workshop(config, joining.folder)
        stack.push_async_callback(workshop.close)
        with signals.ending_quietly():
            await workshop.open()
            containers = config.worker.max_ops != 0 and await workshop.has_container_engine()
            system = await asyncio.to_thread(read_system)
            said = describe(name, config.worker, system, offered_models(workshop.pool), containers=containers)
            logger.info(
                "Offering the models [%s] and the ops [%s].",
                ", ".join(model.name for model in workshop.pool.list()),
                ", ".join(said.workload_kinds[1:]),
            )
            signals.membership = Membership(transport, credentials, workshop, said, standing.hold_for)
            await signals.membership.run()
    logger.info("Stopped.")


class _Signals:
    def __init__(self, drain_timeout_s: float) -> None:
        self.membership: Membership | None = None
        self._drain_timeout_s = drain_timeout_s
        self._deadline: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[object] | None = None

    @contextlib.contextmanager
    def ending_quietly(self) -> Iterator[None]:
        self._task = task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        try:
            yield
        except asyncio.CancelledError:
            task.uncancel()
        finally:
            self._task = None

    def _on_signal(self) -> None:
        if self.membership is None or self._deadline is not None:
            return self._end()
        logger.info("Draining, for at most %g s. Another signal stops at once.", self._drain_timeout_s)
        self._deadline = asyncio.get_running_loop().call_later(self._drain_timeout_s, self._end)
        return self.membership.leave()

    def _end(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        lock = (folder / "worker.lock").open("ab")
    except OSError as error:
        raise StorageError(f"cannot use {folder}: {error.strerror}; choose another --data-dir") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Conflict(
                f"another worker is already using {folder}; stop it, or choose another --data-dir and --name",
                code="data_dir_in_use",
            ) from None
        yield


@contextlib.asynccontextmanager
async def _probes(port: int, standing: Standing) -> AsyncIterator[None]:
    async def answer(request: web.BaseRequest) -> web.Response:
        if (good := {"/health": True, "/ready": standing.is_joined}.get(request.path)) is None:
            return web.Response(status=404)
        return web.json_response({"status": "ok" if good else "not_joined"}, status=200 if good else 503)

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, port=port).start()
        except OSError as error:
            raise Unavailable(
                f"cannot listen on port {port}: {error.strerror}", code="cannot_listen"
            ) from None
        yield
    finally:
        await runner.cleanup()
