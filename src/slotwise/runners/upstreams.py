"""The models of the `openai` backend. They take no memory here, so their gates are always open."""

import asyncio
import functools

from slotwise.runners.backends.openai import OpenAIClient
from slotwise.runners.catalogue import Model
from slotwise.runners.demand import ModelGate


class Upstreams:
    def __init__(self) -> None:
        self.gates: dict[str, ModelGate] = {}
        self._keys: dict[str, object] = {}
        self._outdated: list[ModelGate] = []
        self._closing: set[asyncio.Task[None]] = set()

    def switch_to(self, models: dict[str, Model]) -> None:
        """A request that has begun keeps the client that it began with."""
        for name in list(self.gates):
            if name not in models or models[name].launch_key != self._keys[name]:
                del self._keys[name]
                self._outdated.append(gate := self.gates.pop(name))
                gate.changed = functools.partial(self._close_if_unused, gate)
                gate.changed()
        for name in models.keys() - self.gates.keys():
            self.gates[name], self._keys[name] = ModelGate(lambda: None), models[name].launch_key
            self.gates[name].open(OpenAIClient(name, models[name].settings))

    async def close(self) -> None:
        clients = [gate.client for gate in (*self.gates.values(), *self._outdated) if gate.client]
        await asyncio.gather(*(client.close() for client in clients), *self._closing)

    def _close_if_unused(self, gate: ModelGate) -> None:
        if not gate.demands and gate.client is not None and gate in self._outdated:
            self._outdated.remove(gate)
            task = asyncio.create_task(gate.client.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
