"""What a job has on this worker: a folder, its providers' set-up, and a way to the server's gateway.

The folder is also the record, by which a worker that was killed finds what it left behind.
"""

import asyncio
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Final

from slotwise.errors import SlotwiseError, StorageError
from slotwise.jobs.format.definition import OpType
from slotwise.jobs.providers.base import host_port
from slotwise.jobs.providers.choice import Providers
from slotwise.jobs.providers.process import LOOPBACK
from slotwise.jobs.running.workspace import HostRoute
from slotwise.server.sockets import bind_ahead

_HAS_CONTAINERS: Final = "has-containers"

Tunnel = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

logger = logging.getLogger(__name__)


class Workspaces:
    def __init__(self, folder: Path, providers: Providers, tunnel: Tunnel) -> None:
        self._folder, self._providers, self._tunnel = folder, providers, tunnel
        self._routes: dict[str, dict[bool, HostRoute]] = defaultdict(dict)
        self._listeners: dict[str, list[asyncio.Server]] = defaultdict(list)
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def job_ids(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("job-*"))

    def work_dir(self, job_id: str, written: str | None) -> str:
        return str(self._folder / job_id / "work" / os.path.expanduser(written or ""))  # noqa: PTH111

    async def end_survivors(self) -> None:
        """Processes die with the worker that started them. Containers do not."""
        for job_id in self.job_ids():
            if (self._folder / job_id / _HAS_CONTAINERS).exists():
                try:
                    await self._providers.container.recover(job_id, ())
                except SlotwiseError as error:
                    logger.warning("Cannot look for containers of %s: %s", job_id, error)

    async def route(self, job_id: str, op_type: OpType) -> HostRoute:
        """Sets the job up for that type of op, the first time."""
        contained = op_type.startswith("container/")
        async with self._locks[job_id]:
            if contained not in self._routes[job_id]:
                try:
                    (self._folder / job_id / "work").mkdir(parents=True, exist_ok=True)
                    if contained:
                        (self._folder / job_id / _HAS_CONTAINERS).touch()
                except OSError as error:
                    raise StorageError(f"cannot make {self._folder / job_id}: {error.strerror}") from None
                host = await self._providers.container.set_up(job_id) if contained else None
                self._routes[job_id][contained] = HostRoute(
                    host, await self._listen(job_id, host or LOOPBACK)
                )
            return self._routes[job_id][contained]

    async def clean_up(self, job_id: str) -> None:
        async with self._locks[job_id]:
            self._routes.pop(job_id, None)
            for listener in self._listeners.pop(job_id, ()):
                listener.close()
            if (self._folder / job_id / _HAS_CONTAINERS).exists():
                await self._providers.container.clean_up(job_id)
            await asyncio.to_thread(shutil.rmtree, self._folder / job_id, ignore_errors=True)
        self._locks.pop(job_id, None)

    def close(self) -> None:
        for listeners in self._listeners.values():
            for listener in listeners:
                listener.close()

    async def _listen(self, job_id: str, host: str) -> str | None:
        try:
            sock = bind_ahead(host)
        except SlotwiseError as error:
            # A rootless engine keeps its networks out of our reach. Most containers never call a model.
            logger.warning("The containers of %s cannot call models: %s", job_id, error)
            return None
        self._listeners[job_id].append(await asyncio.start_server(self._tunnel, sock=sock))
        return f"http://{host_port(host, sock.getsockname()[1])}/v1"
