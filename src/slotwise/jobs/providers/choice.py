"""The one place that decides which provider runs an op."""

from functools import cached_property

from slotwise.jobs.format.definition import Op, OpType
from slotwise.jobs.providers.base import Provider
from slotwise.jobs.providers.chat import ChatProvider
from slotwise.jobs.providers.process import ProcessProvider
from slotwise.jobs.providers.workers import NoWorkers, Workers
from slotwise.jobs.settings import JobSettings


class Providers:
    def __init__(self, settings: JobSettings, base_url: str | None, remote: Workers | None = None) -> None:
        self._settings = settings
        self.process: Provider = ProcessProvider(settings)
        self.chat: Provider = ChatProvider(base_url)
        self.remote = remote or NoWorkers()

    @cached_property
    def container(self) -> Provider:
        from slotwise.jobs.providers.container.provider import ContainerProvider  # It loads aiohttp.

        return ContainerProvider(self._settings)

    def of(self, op: Op) -> Provider:
        return self.local(op.type) if op.execution.placement is None else self.remote

    def local(self, op_type: OpType) -> Provider:
        if op_type == "process/run":
            return self.process
        return self.chat if op_type == "inference/chat" else self.container

    async def close(self) -> None:
        for provider in vars(self).values():
            if isinstance(provider, Provider):
                await provider.close()
