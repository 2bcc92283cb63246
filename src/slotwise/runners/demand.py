"""The requests that want one model, and the gate at which they wait for its runner."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from slotwise.errors import SlotwiseError
from slotwise.runners.client import RunnerClient
from slotwise.runners.plan import INTERACTIVE, PLAIN


class ModelGate:
    """Lets requests through to a client while it is open, and counts them. `changed` hears of every move."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.changed = changed
        self.client: RunnerClient | None = None
        self.users = 0
        self.demands = 0
        self.idle_since_s = time.monotonic()
        self.last_rank = PLAIN
        self.keep_alive_s: float | None = None
        """What a request last asked for. As in Ollama, it holds until the model is unloaded."""
        self._by_rank: list[dict[Demand, None]] = [{} for _ in range(INTERACTIVE + 1)]
        self._waiters: dict[asyncio.Future[RunnerClient], None] = {}

    def first(self) -> "Demand | None":
        """The oldest demand of the highest rank."""
        return next((next(iter(demands)) for demands in reversed(self._by_rank) if demands), None)

    def open(self, client: RunnerClient) -> None:
        """Waiters become users here and now, so a runner cannot be evicted before it has served them."""
        self.client = client
        waiters, self._waiters = self._waiters, {}
        for waiter in waiters:
            if not waiter.done():
                self.users += 1
                waiter.set_result(client)

    def close(self) -> None:
        self.client = None

    def fail(self, error: SlotwiseError) -> None:
        """Fails every present demand, also those still in the scheduler's queue. Later ones start afresh."""
        for demands in self._by_rank:
            for demand in demands:
                demand.failure = error
            demands.clear()
        self.demands = 0
        waiters, self._waiters = self._waiters, {}
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(error.copy())

    def add(self, demand: "Demand") -> None:
        self._by_rank[demand.rank][demand] = None
        self.demands += 1
        if demand.keep_alive_s is not None:
            self.keep_alive_s = demand.keep_alive_s
        self.changed()

    def remove(self, demand: "Demand") -> None:
        if demand.failure is None:
            del self._by_rank[demand.rank][demand]
            self.demands -= 1
            self.last_rank = demand.rank
            self.idle_since_s = time.monotonic()
            self.changed()

    async def enter(self) -> RunnerClient:
        if self.client is not None:
            self.users += 1
            self.changed()
            return self.client
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        try:
            client: RunnerClient = await waiter
        except asyncio.CancelledError:
            self._waiters.pop(waiter, None)
            if waiter.done() and not waiter.cancelled() and waiter.exception() is None:
                self.leave()
            raise
        return client

    def leave(self) -> None:
        self.users -= 1
        self.changed()


class Demand:
    """One request's interest in a model, from before it queues until its reply has ended."""

    __slots__ = ("_gate", "failure", "keep_alive_s", "rank", "since_s")

    def __init__(self, gate: ModelGate, rank: int, keep_alive_s: float | None) -> None:
        self._gate = gate
        self.rank = rank
        self.keep_alive_s = keep_alive_s
        self.since_s = time.monotonic()
        self.failure: SlotwiseError | None = None

    def __enter__(self) -> Self:
        self._gate.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._gate.remove(self)

    def runner(self, admitted: object = None, /) -> "_Use":
        """`async with demand.runner() as client` waits for the model, and keeps it until the block ends."""
        return _Use(self, self._gate)


class _Use:
    __slots__ = ("_demand", "_gate")

    def __init__(self, demand: Demand, gate: ModelGate) -> None:
        self._demand = demand
        self._gate = gate

    async def __aenter__(self) -> RunnerClient:
        if self._demand.failure is not None:
            raise self._demand.failure.copy()
        return await self._gate.enter()

    async def __aexit__(self, *_: object) -> None:
        self._gate.leave()
