"""Frames, flow control and the outbox, with no server."""

import asyncio
import contextlib

import aiohttp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.agent import epoch
from slotwise.agent.outbox import Outbox
from slotwise.errors import NotFound
from slotwise.mesh.link import frames
from slotwise.mesh.link.connection import Link
from slotwise.mesh.link.frames import PAYLOAD_BYTES, WINDOW_BYTES, Frame, Kind, ProtocolError
from slotwise.mesh.link.messages import Ended, Gap, Output
from slotwise.mesh.link.stream import LinkLost

QUICK = settings(derandomize=True, max_examples=60, deadline=None, database=None)
FRAMES = st.builds(Frame, st.sampled_from(Kind), st.integers(0, frames.LAST_STREAM), st.binary(max_size=40))


class End:
    def __init__(self):
        self.inbox, self.peer = asyncio.Queue(), None

    async def receive(self):
        return aiohttp.WSMessage(aiohttp.WSMsgType.BINARY, await self.inbox.get(), None)

    async def send_bytes(self, data):
        self.peer.inbox.put_nowait(data)


@contextlib.asynccontextmanager
async def linked(handler, silence_s=60, run_peer=True):
    near, far = End(), End()
    near.peer, far.peer = far, near
    link = Link(near, handler, is_server=True, silence_s=silence_s)
    peer = Link(far, handler, is_server=False, silence_s=silence_s)
    tasks = [asyncio.create_task(each.run()) for each in (link, peer)[: 1 + run_peer]]
    yield link, near
    link.close("done")
    peer.close("done")
    await asyncio.gather(*tasks)


async def echo(stream):
    while (message := await stream.receive()) is not None:
        await stream.send(message)


@QUICK
@given(st.lists(FRAMES, max_size=8))
def test_frames_come_back_as_they_were(sent):
    assert list(frames.decode(b"".join(frames.encode(*frame) for frame in sent))) == sent


@QUICK
@given(st.binary(max_size=30))
def test_any_bytes_are_frames_or_a_protocol_error(data):
    with contextlib.suppress(ProtocolError):
        assert b"".join(frames.encode(*frame) for frame in frames.decode(data)) == data


@pytest.mark.parametrize("size", [0, 1, PAYLOAD_BYTES, PAYLOAD_BYTES + 1, 5 * WINDOW_BYTES])
async def test_a_message_of_any_size_arrives_whole(size):
    message = (bytes(range(251)) * (size // 251 + 1))[:size]
    async with linked(echo) as (link, _):
        with link.open() as stream:
            await stream.send(message)
            assert await stream.receive() == message


async def test_a_stalled_stream_holds_one_window_while_another_flows():
    sent_bytes = 0

    async def handler(stream):
        nonlocal sent_bytes
        if await stream.receive() == b"echo":
            return await echo(stream)
        while True:
            await stream.send(b"x" * 1000)
            sent_bytes += 1000

    async with linked(handler) as (link, _):
        stalled, flowing = link.open(), link.open()
        await stalled.send(b"flood")
        await flowing.send(b"echo")
        for _ in range(100):
            await flowing.send(b"y" * 50_000)
            assert await flowing.receive() == b"y" * 50_000
        assert WINDOW_BYTES * 0.9 < sent_bytes <= WINDOW_BYTES
        for _ in range(2000):
            assert await stalled.receive() == b"x" * 1000


async def test_closing_cancels_the_handler_and_its_error_follows_its_data():
    began, cancelled = asyncio.Event(), asyncio.Event()

    async def handler(stream):
        if await stream.receive() == b"fail":
            await stream.send(b"first")
            raise NotFound("no such thing", code="gone")
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with linked(handler) as (link, _):
        with link.open() as stream:
            await stream.send(b"wait")
            await began.wait()
        await cancelled.wait()
        with link.open() as stream:
            await stream.send(b"fail")
            assert await stream.receive() == b"first"
            with pytest.raises(NotFound, match="no such thing") as caught:
                await stream.receive()
        assert caught.value.code == "gone"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (frames.encode(Kind.PART, 1, b"x" * PAYLOAD_BYTES) * 17, "more than its credit"),
        (frames.encode(Kind.CREDIT, 1, (1).to_bytes(4)), "more than it sent"),
        (frames.encode(Kind.OPEN, 3), "out of turn"),
        (b"\x63" + bytes(6), "unknown kind"),
        (b"", "nothing got through"),
    ],
    ids=["overrun", "credit", "number", "kind", "silence"],
)
async def test_a_peer_that_breaks_the_rules_or_falls_silent_ends_the_link(data, reason):
    async with linked(echo, silence_s=60 if data else 0.02, run_peer=False) as (link, near):
        link.open()
        bystander = link.open()
        near.inbox.put_nowait(data)
        with pytest.raises(LinkLost, match=reason):
            await bystander.receive()


async def test_the_outbox_resends_what_is_unacknowledged_and_marks_what_it_drops():
    outbox, line = Outbox(limit_bytes=3000), Output("stdout", b"x" * 1000)
    for _ in range(10):
        outbox.add(line)
    outbox.add(Ended(0))
    assert await outbox.batch_from(0) == [line, line, line, Gap(), Ended(0)]
    outbox.acknowledge(2)
    assert await outbox.batch_from(2) == [line, Gap(), Ended(0)]
    with pytest.raises(LinkLost):
        outbox.acknowledge(6)


def test_an_epoch_counts_from_the_sending_ends_before_the_timeout_and_is_never_revived(monkeypatch):
    held = epoch.Epoch()
    held.extend(sent_at_s=100, interval_s=10, timeout_s=30)
    monkeypatch.setattr(epoch, "now_s", lambda: 124.9)
    assert not held.has_lapsed
    monkeypatch.setattr(epoch, "now_s", lambda: 125)
    held.extend(sent_at_s=124, interval_s=10, timeout_s=30)
    assert held.has_lapsed
