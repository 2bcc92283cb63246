"""A worker's standing with its server: it joins, stays in touch, comes back, and leaves.

Three loops, one inside the other. A tenure lasts until the worker's time runs out or it learns that it was
fenced, and all work ends with it. A visit lasts as long as one link, and ops outlive it. Within a visit the
worker sends heartbeats, so it is never taken for alive while it cannot be reached.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any, Final, TypeVar

import msgspec

from slotwise.agent.credentials import Credentials
from slotwise.agent.models import offered_models
from slotwise.agent.tenure import Tenure, now_s
from slotwise.agent.workshop import Workshop
from slotwise.client.transport import AsyncTransport, segment
from slotwise.errors import Forbidden, InvalidInput, SlotwiseError, TooLarge, Unauthenticated, Unavailable
from slotwise.mesh.link import frames, messages
from slotwise.mesh.link.connection import Link
from slotwise.mesh.link.stream import LinkLost, Stream
from slotwise.mesh.messages import Contact, HeartbeatBody, Move, ReconcileBody, Reconciled
from slotwise.mesh.records import Heartbeat, Reconciliation, Registration, Worker

FIRST_PAUSE_S: Final = 0.1
LONGEST_PAUSE_S: Final = 10.0
CALL_TIMEOUT_S: Final = 10.0
CLOSE_TIMEOUT_S: Final = 0.5

T = TypeVar("T")

logger = logging.getLogger("slotwise.mesh")


class _Fenced(Exception):
    pass


class Membership:
    def __init__(
        self,
        transport: AsyncTransport,
        credentials: Credentials,
        workshop: Workshop,
        registration: Registration,
        on_standing: Callable[[float], None],
    ) -> None:
        """`on_standing` hears for how many more seconds the worker counts as joined."""
        self._transport, self._credentials, self._workshop = transport, credentials, workshop
        self._registration, self._on_standing = registration, on_standing
        self._leaving, self._nudged = asyncio.Event(), asyncio.Event()
        self._dropped_claims: list[str] = []
        self._pause_s, self._longest_pause_s = FIRST_PAUSE_S, LONGEST_PAUSE_S
        self._last_trouble: str | None = None
        self._linked = False
        for event in ("loaded", "exit"):
            workshop.pool.manager.on(event, lambda *_: self._nudged.set())

    def leave(self) -> None:
        """Has `run` return once the work that is here has ended."""
        self._leaving.set()
        self._nudged.set()
        self._on_standing(0)

    async def run(self) -> None:
        """Raises what no further attempt could mend, such as a grant that is refused."""
        while not self._leaving.is_set():
            tenure = Tenure()
            with contextlib.suppress(_Fenced):
                await _first_of(self._serve(tenure), self._await_lapse(tenure), self._await_idle_leaving())
            self._dropped_claims = self._workshop.claims() or self._dropped_claims
            await self._workshop.ops.drop(list(self._workshop.ops.running))

    async def _await_lapse(self, tenure: Tenure) -> None:
        await tenure.lapse()
        if self._workshop.claims():
            logger.warning("The server has not answered in time. Stopping all work, which it will run again.")
        for op in self._workshop.ops.running.values():
            op.stop(0)

    async def _await_idle_leaving(self) -> None:
        await self._leaving.wait()
        if self._linked or self._workshop.ops.running:
            await asyncio.Event().wait()

    async def _serve(self, tenure: Tenure) -> None:
        while True:
            try:
                await self._visit(tenure)
            except Unauthenticated:
                if not self._credentials.refused():
                    raise
            except (InvalidInput, Forbidden, TooLarge):
                raise
            except SlotwiseError as error:
                if error.message != self._last_trouble and not self._leaving.is_set():
                    logger.warning("Not joined, and trying again: %s", error.message)
                self._last_trouble = error.message
            finally:
                self._linked = False
                self._on_standing(0)
            if self._leaving.is_set() and not self._workshop.ops.running:
                return
            # The jitter keeps workers that lost the server together from coming back together.
            await asyncio.sleep(self._pause_s * random.uniform(0.5, 1))
            self._pause_s = min(2 * self._pause_s, self._longest_pause_s)

    async def _visit(self, tenure: Tenure) -> None:
        await self._credentials.present()
        models, sent_at_s = offered_models(self._workshop.pool), now_s()
        contact = await self._contact("register", msgspec.structs.replace(self._registration, models=models))
        interval_s, timeout_s = contact.heartbeat_interval_ms / 1000, contact.heartbeat_timeout_ms / 1000
        self._longest_pause_s = min(LONGEST_PAUSE_S, interval_s)
        await self._regain_standing(contact)
        if not tenure.has_begun:
            tenure.extend(sent_at_s, interval_s, timeout_s)
        refused = () if messages.HOST_PROCESSES in contact.granted_capabilities else ("process/run",)
        self._workshop.ops.kinds = set(self._registration.workload_kinds).difference(refused)
        async with self._link(contact.worker_id, tenure, timeout_s) as link:
            await _first_of(link.run(), self._keep_in_touch(link, contact, tenure))
            raise LinkLost(f"the link to the server ended: {link.reason}")

    async def _regain_standing(self, worker: Worker) -> None:
        if worker.lifecycle == "OFFLINE" and (self._workshop.ops.running or self._leaving.is_set()):
            raise _Fenced
        left_last_time = worker.drained_by == "worker" and not self._leaving.is_set()
        if worker.lifecycle == "OFFLINE" or left_last_time:
            worker = await self._call(f"{segment(worker.worker_id)}/recover", Move("worker"), Worker)
        if worker.lifecycle == "RECOVERING":
            known = Reconciliation(known_claims=[*self._workshop.claims(), *self._dropped_claims])
            reply = await self._call(
                f"{segment(worker.worker_id)}/reconcile", ReconcileBody(known), Reconciled
            )
            await self._workshop.drop_claims(reply.fenced_claims)
            self._dropped_claims = []
            logger.info("Reconciled with the server, which fenced %d claims.", len(reply.fenced_claims))

    @contextlib.asynccontextmanager
    async def _link(self, worker_id: str, tenure: Tenure, silence_s: float) -> AsyncIterator[Link]:
        path = f"/v1/workers/{segment(worker_id)}/link"
        async with self._in_time():
            socket = await self._transport.websocket(path, {"protocol": frames.PROTOCOL})
        try:
            yield Link(socket, partial(self._answer, tenure), is_server=False, silence_s=silence_s)
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT_S):
                    await socket.close()

    async def _answer(self, tenure: Tenure, stream: Stream) -> None:
        request = await stream.hear(messages.TO_WORKER, messages.LARGE_BYTES)
        if tenure.has_lapsed:  # It may have lain in a buffer while this process was paused.
            raise LinkLost("the worker's time has run out")
        await self._workshop.serve(request, stream)

    async def _keep_in_touch(self, link: Link, contact: Contact, tenure: Tenure) -> None:
        path, reported = segment(contact.worker_id), None
        await self._workshop.greet(link, tenure.id)
        self._linked = True
        while True:
            self._nudged.clear()
            if self._leaving.is_set() and contact.lifecycle != "DRAINING":
                await self._call(f"{path}/drain", Move("worker"), Worker)
            models, sent_at_s = offered_models(self._workshop.pool), now_s()
            beat = Heartbeat(
                running_claims=self._workshop.claims(), models=None if models == reported else models
            )
            contact = await self._contact(f"{path}/heartbeat", HeartbeatBody(beat))
            interval_s, timeout_s = contact.heartbeat_interval_ms / 1000, contact.heartbeat_timeout_ms / 1000
            tenure.extend(sent_at_s, interval_s, timeout_s)
            await self._regain_standing(contact)
            if reported is None:
                self._joined(contact)
            reported = models
            self._on_standing(0 if self._leaving.is_set() or contact.lifecycle == "DRAINING" else timeout_s)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(sent_at_s + interval_s - now_s()):
                    await self._nudged.wait()

    def _joined(self, worker: Worker) -> None:
        self._pause_s, self._last_trouble = FIRST_PAUSE_S, None
        logger.info("Joined %s as %s (%s).", self._transport.url, worker.name, worker.worker_id)
        for name in sorted({*worker.declared_capabilities} - {*worker.granted_capabilities}):
            logger.warning(
                "The capability %r has no effect: the grant lacks worker:capability:%s.", name, name
            )

    async def _contact(self, path: str, body: object) -> Contact:
        contact = await self._call(path, body, Contact)
        if contact.grant is not None:
            await self._credentials.keep(contact.grant.token)
        return contact

    async def _call(self, path: str, body: object, reply_type: type[T]) -> T:
        async with self._in_time():
            reply = await self._transport.request("POST", f"/v1/workers/{path}", msgspec.json.encode(body))
        try:
            return msgspec.convert(reply, reply_type)
        except msgspec.ValidationError as error:
            raise Unavailable(f"{self._transport.url} does not answer as Slotwise does: {error}") from None

    @contextlib.asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                yield
        except TimeoutError:
            raise Unavailable(f"{self._transport.url} did not answer within {CALL_TIMEOUT_S:g} s") from None


async def _first_of(*steps: Coroutine[Any, Any, None]) -> None:
    """Ends the others when one has ended, and raises what that one raised."""
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
