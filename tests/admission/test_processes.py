"""Real processes on one ledger: wake-ups, deaths, pauses and `fork`."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from slotwise import AsyncScheduler
from tests.support.scheduling import (
    PATIENCE_S,
    child,
    ending,
    finish,
    heard,
    prompt,
    put,
    queued,
    running,
    until,
)

# Its clock is read once in every round: under the write lock, and before the commit.
STALLING_WRITER = """
    import signal, time
    stall = False
    def now():
        if stall:
            say("writing")
            signal.raise_signal(signal.SIGSTOP)
        return time.time_ns() // 1_000_000
    scheduler = Scheduler(store, now=now)
    stall = True
    scheduler.enqueue("gpu", agent="a", inference_request_id="unfinished")
"""


@pytest.fixture
def scheduler(open_scheduler):
    scheduler = open_scheduler(now=None)
    scheduler.register_resource("gpu", capacity=1)
    return scheduler


def test_a_waiter_in_another_process_sleeps_until_it_is_woken(scheduler, tmp_path):
    put(scheduler, "holder")
    code = """
        say(Scheduler(store).acquire("gpu", agent="a", inference_request_id="waiter").status)
    """
    with child(tmp_path, code) as waiter:
        until(lambda: queued(scheduler))

        def context_switches():
            statuses = [path.read_text() for path in Path(f"/proc/{waiter.pid}/task").glob("*/status")]
            return [line for status in statuses for line in status.splitlines() if "ctxt_switches" in line]

        def sleeps_through_other_commits():
            before = context_switches()
            for _ in range(2_000):
                scheduler.cancel(scheduler.enqueue("gpu", agent="a").inference_request_id)
            return context_switches() == before

        until(sleeps_through_other_commits)
        finish(scheduler, "holder")
        assert heard(waiter) == "admitted"


def test_a_killed_waiter_leaves_and_what_it_enqueued_stays(scheduler, tmp_path):
    put(scheduler, "holder")
    code = """
        scheduler = Scheduler(store)
        scheduler.enqueue("gpu", agent="a", inference_request_id="enqueued")
        scheduler.acquire("gpu", agent="a", inference_request_id="waiter", base=1_000)
    """
    with child(tmp_path, code):
        until(lambda: len(queued(scheduler)) == 2)
    finish(scheduler, "holder")
    assert (ending(scheduler, "waiter"), running(scheduler)) == (("CANCELLED", "waiter_gone"), ["enqueued"])


async def test_a_killed_holders_slot_goes_on_without_anyone_calling(scheduler, tmp_path):
    code = """
        scheduler = Scheduler(store)
        with scheduler.lease("gpu", agent="a", inference_request_id="holder", lease_duration_ms=3_600_000):
            say("holding")
            input()
    """
    async with AsyncScheduler(tmp_path) as aio:
        with child(tmp_path, code) as holder:
            assert heard(holder) == "holding"
            waiter = asyncio.create_task(aio.acquire("gpu", agent="a"))
            await asyncio.to_thread(until, lambda: queued(scheduler))
        assert (await asyncio.wait_for(waiter, PATIENCE_S)).status == "admitted"
    assert ending(scheduler, "holder") == ("INTERRUPTED", "holder_gone")


@pytest.mark.parametrize("durability", ["disk", "process"])
def test_everything_acknowledged_survives_a_kill(open_scheduler, tmp_path, durability):
    code = f"""
        scheduler = Scheduler(store, durability={durability!r}, owner_id="me")
        scheduler.register_resource("gpu", capacity=1)
        while True:
            say(scheduler.enqueue("gpu", agent="a").inference_request_id)
    """
    with child(tmp_path, code) as writer:
        acknowledged = [heard(writer) for _ in range(50)]
        writer.kill()
        acknowledged += [line.strip() for line in writer.stdout if line.endswith("\n")]
    scheduler = open_scheduler(now=None, durability=None)
    replies = scheduler.batch([{"op": "get", "inference_request_id": id} for id in acknowledged[:1_000]])
    assert [reply.get("position", 0) for reply in replies] == list(range(len(replies)))
    assert replies[0]["admitted"]["lease"]["lease_id"]
    assert scheduler.admission_status(acknowledged[-1]).status == "queued"


async def test_a_paused_writer_never_blocks_the_event_loop(scheduler, tmp_path):
    async with AsyncScheduler(tmp_path) as aio:
        with child(tmp_path, STALLING_WRITER) as writer:
            assert heard(writer) == "writing"
            os.waitpid(writer.pid, os.WUNTRACED)
            late = AsyncScheduler(tmp_path)
            calls = [asyncio.create_task(put(each, id)) for each, id in ((aio, "r1"), (late, "r2"))]
            abandoned = asyncio.create_task(aio.acquire("gpu", agent="a"))
            done, _ = await asyncio.wait([*calls, abandoned], timeout=0.05)
            assert not done
            abandoned.cancel()
            await asyncio.wait([abandoned])
            writer.send_signal(signal.SIGKILL)
        await asyncio.gather(*calls)
        await late.close()
        assert {each.inference_request_id for each in (await aio.status()).queue} == {"r1", "r2"}


def test_a_forked_child_goes_on_using_the_scheduler(scheduler, tmp_path):
    code = """
        import os
        scheduler = Scheduler(store)
        held = scheduler.acquire("gpu", agent="parent", inference_request_id="parent").admitted
        if (pid := os.fork()) == 0:
            admitted = scheduler.acquire("gpu", agent="child", inference_request_id="child").admitted
            say(admitted.lease.lease_id != held.lease.lease_id, scheduler.release(admitted).status)
            scheduler.close()
            os._exit(0)
        input()
        scheduler.release(held)
        say(os.waitpid(pid, 0)[1], scheduler.acquire("gpu", agent="parent").status)
    """
    with child(tmp_path, code) as parent:
        until(lambda: queued(scheduler) == ["child"])
        prompt(parent)
        assert (heard(parent), heard(parent)) == ("True released", "0 admitted")


def test_forking_beside_a_busy_thread_harms_neither_side(scheduler, tmp_path):
    code = """
        import os, threading
        scheduler, stop, cycles = Scheduler(store), threading.Event(), 0
        def cycle():
            assert scheduler.release(scheduler.acquire("gpu", agent="a").admitted).status == "released"
        def churn():
            global cycles
            while not stop.is_set():
                cycle()
                cycles += 1
        thread = threading.Thread(target=churn)
        thread.start()
        for _ in range(15):
            if (pid := os.fork()) == 0:
                cycle()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        stop.set()
        thread.join()
        say(cycles + 15)
    """
    with child(tmp_path, code) as parent:
        assert int(heard(parent)) == scheduler.status().aggregate.completed_count


def test_a_forked_child_goes_on_using_an_async_scheduler(scheduler, tmp_path):
    code = """
        import asyncio, os
        from slotwise import AsyncScheduler
        aio = AsyncScheduler(store)
        async def cycle():
            return (await aio.release((await aio.acquire("gpu", agent="a")).admitted)).status
        asyncio.run(cycle())
        if (pid := os.fork()) == 0:
            say(asyncio.run(cycle()))
            os._exit(0)
        say(os.waitpid(pid, 0)[1], asyncio.run(cycle()))
    """
    with child(tmp_path, code) as parent:
        assert (heard(parent), heard(parent)) == ("released", "0 released")


def test_an_interrupted_wait_leaves_the_queue_while_its_process_lives(scheduler, tmp_path):
    put(scheduler, "holder")
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        scheduler = Scheduler(store)
        try:
            scheduler.acquire("gpu", agent="a", inference_request_id="waiter")
        except KeyboardInterrupt:
            say("interrupted")
            input()
    """
    with child(tmp_path, code) as waiter:
        until(lambda: queued(scheduler))
        waiter.send_signal(signal.SIGINT)
        assert heard(waiter) == "interrupted"
        until(lambda: not queued(scheduler))
        assert waiter.poll() is None
