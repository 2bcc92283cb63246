"""What the ops of one job share: each provider's set-up, and a way to the gateway from it."""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from slotwise.errors import SlotwiseError, StorageError
from slotwise.jobs.engine.states import OpState
from slotwise.jobs.format.plan import Plan
from slotwise.jobs.providers.base import Provider, host_port
from slotwise.jobs.running.runtime import Runtime
from slotwise.jobs.store import JobRecord

logger = logging.getLogger(__name__)


class HostRoute(NamedTuple):
    """How the ops of one provider reach this machine."""

    host: str | None
    """None if they are on its loopback."""
    base_url: str | None


class Workspace:
    def __init__(self, runtime: Runtime, record: JobRecord, plan: Plan) -> None:
        self._runtime, self._record, self._plan = runtime, record, plan
        self._routes: dict[Provider, HostRoute] = {}
        self._listeners = AsyncExitStack()
        self._setting_up: dict[Provider, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._base_dir = record.base_dir

    async def inspect(self, ops: Mapping[str, OpState], *, resuming: bool) -> dict[str, str]:
        """Ends what a crash left running. Returns the ops whose provider cannot work, with the reason."""
        refused: dict[str, str] = {}
        for provider, op_ids in self._ops_by_provider().items():
            try:
                await provider.check()
                if resuming:
                    handles = [handle for op_id in op_ids if (handle := ops[op_id].handle)]
                    await provider.recover(self._record.job_id, handles)
            except SlotwiseError as error:
                refused |= dict.fromkeys(op_ids, error.message)
            except Exception:  # The job must end all the same.
                logger.exception("Cannot prepare %s", self._record.job_id)
                refused |= dict.fromkeys(op_ids, "Slotwise failed unexpectedly; its log has the details")
        return refused

    async def route(self, provider: Provider) -> HostRoute:
        """Sets the provider up for the job, the first time."""
        if provider not in self._routes:
            async with self._setting_up[provider]:
                if provider not in self._routes:
                    self._routes[provider] = await self._set_up(provider)
        return self._routes[provider]

    def work_dir(self, written: str | None) -> str:
        if self._base_dir is None:
            scratch = self._runtime.scratch_dir(self._record.job_id)
            try:
                scratch.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise StorageError(f"cannot make {scratch}: {error.strerror}") from None
            self._base_dir = str(scratch)
        # `Path.expanduser` raises for a folder such as `~old`, which names no user.
        return str(Path(self._base_dir) / os.path.expanduser(written or ""))  # noqa: PTH111

    async def leave(self) -> None:
        """Closes the listeners, and leaves the rest for when the job goes on."""
        self._routes.clear()
        await self._listeners.aclose()

    async def clean_up(self) -> None:
        await self.leave()
        for provider in self._ops_by_provider():
            try:
                await provider.clean_up(self._record.job_id)
            except Exception as error:  # The job must end all the same.
                if not self._record.state.error:
                    logger.warning("Cannot clean up after %s: %s", self._record.job_id, error)

    async def _set_up(self, provider: Provider) -> HostRoute:
        runtime = self._runtime
        host = await provider.set_up(self._record.job_id)
        if host is None or runtime.listen is None:
            return HostRoute(host, runtime.base_url)
        try:
            port = await self._listeners.enter_async_context(runtime.listen(host))
        except SlotwiseError as error:
            # A rootless engine keeps its networks out of our reach. Most containers never call a model.
            logger.warning("The containers of %s cannot call models: %s", self._record.job_id, error)
            return HostRoute(host, None)
        return HostRoute(host, f"http://{host_port(host, port)}/v1")

    def _ops_by_provider(self) -> dict[Provider, list[str]]:
        ops = defaultdict(list)
        for op in self._plan.ops.values():
            ops[self._runtime.providers.of(op)].append(op.id)
        return ops
