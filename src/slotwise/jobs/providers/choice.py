"""The one place that decides which provider runs an op."""

from functools import cached_property

from slotwise.errors import Unavailable
from slotwise.jobs.definition import Op
from slotwise.jobs.providers.base import Execution, Launch, Provider
from slotwise.jobs.providers.chat import ChatProvider
from slotwise.jobs.providers.process import ProcessProvider
from slotwise.jobs.settings import JobSettings


class NoWorkers(Provider):
    async def start(self, launch: Launch) -> Execution:
        raise Unavailable("no worker satisfies the op's `execution.placement`", code="no_eligible_worker")


class Providers:
    def __init__(self, settings: JobSettings, base_url: str | None) -> None:
        self._settings = settings
        self.process: Provider = ProcessProvider(settings)
        self.chat: Provider = ChatProvider(base_url)
        self.remote: Provider = NoWorkers()

    @cached_property
    def container(self) -> Provider:
        from slotwise.jobs.providers.container import ContainerProvider  # It loads aiohttp.

        return ContainerProvider(self._settings)

    def of(self, op: Op) -> Provider:
        if op.execution.placement is not None:
            return self.remote
        if op.type == "process/run":
            return self.process
        return self.chat if op.type == "inference/chat" else self.container

    async def close(self) -> None:
        for provider in vars(self).values():
            if isinstance(provider, Provider):
                await provider.close()
