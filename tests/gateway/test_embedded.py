"""The gateway without a server, as job ops use it."""

import asyncio
import time

import pytest

from slotwise.admission.scheduler import AsyncScheduler
from slotwise.core.caller import EMBEDDED
from slotwise.errors import LeaseLost, Unavailable
from slotwise.gateway import Gateway
from slotwise.gateway.dialects.openai import Chat
from slotwise.gateway.settings import GatewaySettings
from slotwise.gateway.ticket import write_ticket
from slotwise.runners.pool import ModelPool
from slotwise.runners.settings import ModelSettings, RunnerSettings
from tests.gateway.rig import WITH_USAGE, Stream, asking, content
from tests.support.fake_runner import FakeRunner, text
from tests.support.models import real_model, real_ollama

HELD = asking("m", fake={"hold_after": 2})


class Embedded:
    skew_ms = 0

    async def hold(self, **options):
        call = asyncio.create_task(self.gateway.chat(HELD, **options))
        await asyncio.to_thread(self.fake.wait_for, "request")
        return call, (await self.scheduler.status()).queue[0]


@pytest.fixture
async def embedded(tmp_path):
    parts = Embedded()
    parts.fake = FakeRunner(tmp_path)

    def now():
        return int(time.time() * 1000) + parts.skew_ms

    with parts.fake.serve() as base_url:
        async with AsyncScheduler(tmp_path / "data", durability="process", now=now) as parts.scheduler:
            pool = ModelPool(parts.scheduler, tmp_path / "data")
            await pool.configure(
                RunnerSettings(), {"m": ModelSettings(backend="openai", base_url=base_url, parallel=1)}
            )
            parts.gateway = Gateway(parts.scheduler, pool, GatewaySettings(queue_timeout=0.05))
            yield parts
            await pool.close()


async def test_chat_carries_its_job_to_the_scheduler(embedded):
    call, request = await embedded.hold(
        priority="verification", agent="op", unblocks=2, mission_id="j", execution_id="o"
    )
    assert (request.logical_agent_id, request.mission_id, request.execution_id) == ("op", "j", "o")
    assert request.effective_priority - request.priority_parts.aging == 300
    with pytest.raises(Unavailable) as refusal:
        await embedded.gateway.chat(asking("m"))
    assert refusal.value.code == "queue_timeout"
    embedded.fake.release()
    assert content(await call) == text(8)
    assert "stream" not in HELD


@pytest.mark.parametrize(("priority", "rank"), [("batch", 0), ("interactive", 3)])
async def test_the_first_token_is_reported_once(embedded, priority, rank):
    heard = []
    embedded.gateway.on_first_token = lambda *report: heard.append(report)
    await embedded.gateway.chat(asking("m", fake={"prefill_ms": 20, "token_ms": 1}), priority=priority)
    assert [(model, heard_rank, seconds >= 0.02) for model, heard_rank, seconds in heard] == [
        ("m", rank, True)
    ]


async def test_a_lease_that_lapses_does_not_end_the_reply(embedded):
    call, _ = await embedded.hold(priority="batch")
    embedded.skew_ms = 60_000
    await embedded.scheduler.recover()
    assert (await embedded.scheduler.status()).aggregate.busy_slots == 0
    embedded.fake.release()
    assert content(await call) == text(8)
    assert len(embedded.fake.requests()) == 1


async def test_cancelling_the_request_in_the_scheduler_stops_the_runner(embedded):
    call, request = await embedded.hold()
    await embedded.scheduler.cancel(request.inference_request_id)
    with pytest.raises(LeaseLost):
        await call
    await asyncio.to_thread(embedded.fake.wait_for, "end", outcome="left")


async def test_a_reply_continues_on_ollamas_runner_too(tmp_path):
    model = ModelSettings(
        source=str(real_model()),
        backend="ollama",
        executable=str(real_ollama()),
        parallel=1,
        num_ctx=256,
        num_threads=1,
    )
    counting = asking("m", "Count.", temperature=0, max_tokens=24)
    counting["messages"].append({"role": "assistant", "content": "1, 2, 3, 4, 5, 6,"})
    async with AsyncScheduler(tmp_path, durability="process") as scheduler:
        pool = ModelPool(scheduler, tmp_path)
        try:
            await pool.configure(RunnerSettings(), {"m": model})
            gateway = Gateway(scheduler, pool)
            undisturbed = await gateway.chat(counting)

            exchange, outlet = Chat(counting | WITH_USAGE), Collected()
            ticket = write_ticket(pool.catalogue, exchange.body, EMBEDDED, priority="batch")
            streaming = asyncio.create_task(gateway.stream(ticket, exchange, outlet))
            await outlet.speaking.wait()
            await gateway.chat(asking("m", max_tokens=1), priority="interactive")
            await streaming
            assert (await scheduler.status()).aggregate.preempted_count == 1
        finally:
            await pool.close()
    assert "1, 2, 3, 4, 5, 6," + outlet.text == content(undisturbed)
    assert outlet.usage == (undisturbed["usage"]["prompt_tokens"], 24)


class Collected(Stream):
    def __init__(self):
        super().__init__(None)
        self.speaking = asyncio.Event()

    async def write(self, run):
        self.raw += run
        if len(self.pieces) >= 3:
            self.speaking.set()

    end = write
