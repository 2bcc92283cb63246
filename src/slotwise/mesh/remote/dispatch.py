"""One call's way to a runner, wherever that turns out to be."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Final, Self

from slotwise.admission.types import Admitted
from slotwise.errors import RunnerError
from slotwise.mesh.link.messages import Use
from slotwise.mesh.remote.client import LinkClient
from slotwise.mesh.remote.places import HERE, Places, Seat
from slotwise.runners.client import RunnerClient
from slotwise.runners.demand import Demand
from slotwise.runners.pool import ModelPool

PLACES_TRIED: Final = 3
"""Before a call is told that its model cannot be loaded."""


class Dispatch:
    """The server's memory plan sees the call while it queues and while it runs here, and not on a worker."""

    __slots__ = ("_keep_alive_s", "_local", "_places", "_pool", "_rank", "_slots", "_use")

    def __init__(self, pool: ModelPool, places: Places, rank: int, keep_alive_s: float | None) -> None:
        self._pool, self._places, self._rank, self._keep_alive_s = pool, places, rank, keep_alive_s
        self._local: Demand | None = None

    def __enter__(self) -> Self:
        if self._places.local_slots:
            self._want_here()
        return self

    def __exit__(self, *_: object) -> None:
        if self._local is not None:
            self._local.__exit__()
            self._local = None

    def runner(self, admitted: Admitted | None = None, /) -> AbstractAsyncContextManager[RunnerClient]:
        self._slots = 0 if admitted is None else len(admitted.lease.slots) or 1
        if self._local is None or self._places.has_workers:
            return self._anywhere(admitted)
        self._use = self._local.runner()
        return self

    # These two are all that a model without workers passes through.
    async def __aenter__(self) -> RunnerClient:
        self._places.take_here(self._slots)
        try:
            return await self._use.__aenter__()
        except BaseException:
            self._places.give_here(self._slots)
            raise

    async def __aexit__(self, *_: object) -> None:
        await self._use.__aexit__()
        self._places.give_here(self._slots)

    @asynccontextmanager
    async def _anywhere(self, admitted: Admitted | None) -> AsyncIterator[RunnerClient]:
        for tries_left in reversed(range(PLACES_TRIED)):
            async with AsyncExitStack() as held:
                await self._places.take(seat := Seat(admitted, self._slots, self._rank))
                held.callback(self._places.give, seat)
                try:
                    client = await (self._on_worker(seat) if seat.session else self._here(held))
                except RunnerError:
                    if not tries_left:
                        raise
                else:
                    yield client
                    return

    async def _here(self, held: AsyncExitStack) -> RunnerClient:
        try:
            return await held.enter_async_context((self._local or self._want_here()).runner())
        except RunnerError:
            self._places.shun(HERE)
            self.__exit__()
            raise

    async def _on_worker(self, seat: Seat) -> RunnerClient:
        assert seat.session is not None
        self.__exit__()
        claim_id = seat.claim.claim_id if seat.claim else None
        use = Use(self._places.name, self._rank, self._keep_alive_s, claim_id)
        worker_id = seat.session.worker.worker_id
        client = LinkClient(seat.session, use, lambda: self._places.shun(worker_id))
        seat.on_fenced = client.fence
        if seat.claim is not None and seat.claim.fenced:
            client.fence(seat.claim.fenced)
        await client.learn_features()
        return client

    def _want_here(self) -> Demand:
        model, _ = self._pool.resolve(self._places.name)
        self._local = self._pool.demand(model, self._rank, self._keep_alive_s).__enter__()
        return self._local
