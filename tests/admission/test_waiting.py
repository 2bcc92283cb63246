"""Calls that wait, and their races with timeouts, signals and cancellation."""

import asyncio
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import lmdb
import pytest

from slotwise import AsyncScheduler, Conflict, InvalidInput, Unavailable
from slotwise.admission import committer
from slotwise.ledger.entries import Entries
from tests.support.scheduling import PATIENCE_S, ending, finish, put, running, until, until_depth


@pytest.fixture
def pool(open_scheduler):
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)  # Any thread that still waits ends when its scheduler closes.


def waiting(pool, scheduler, request_id, **options):
    future = pool.submit(scheduler.acquire, "gpu", agent="a", inference_request_id=request_id, **options)
    until(lambda: scheduler.admission_status(request_id).status != "unknown")
    return future


async def in_use(scheduler):
    totals = (await scheduler.status()).aggregate
    return totals.busy_slots, totals.queue_depth


async def spin(passes):
    for _ in range(passes):
        await asyncio.sleep(0)


def test_a_waiter_is_woken_by_another_scheduler_with_the_full_lease(scheduler, open_scheduler, pool, clock):
    put(scheduler, "holder")
    waiter = waiting(pool, open_scheduler(), "waiter")
    finish(scheduler, "holder")
    assert waiter.result(PATIENCE_S).admitted.lease.expires_at_ms == clock() + 600_000


def test_a_waiter_hears_that_it_was_cancelled(scheduler, open_scheduler, pool):
    scheduler.set_policy({"history": 0})
    put(scheduler, "holder")
    waiter = waiting(pool, open_scheduler(), "waiter")
    scheduler.cancel("waiter")
    outcome = waiter.result(PATIENCE_S)
    assert (outcome.status, outcome.reason, outcome.inference_request_id) == (
        "cancelled",
        "cancelled",
        "waiter",
    )


def test_a_wait_times_out_by_the_ledgers_clock(scheduler, pool, clock):
    put(scheduler, "holder")
    waiter = waiting(pool, scheduler, "waiter", queue_wait_timeout_ms=60_000)
    clock.advance(60_000)
    finish(scheduler, "holder")
    outcome = waiter.result(PATIENCE_S)
    assert (outcome.status, outcome.waited_ms, running(scheduler)) == ("queue_timeout", 60_000, [])


def test_a_waiter_notices_an_expiry_although_nobody_calls(open_scheduler):
    holder, waiter = open_scheduler(now=None), open_scheduler(now=None)
    holder.register_resource("gpu", capacity=1)
    first = put(holder, "holder", lease_duration_ms=80).admitted
    holder.close()
    assert waiter.acquire("gpu", agent="a").admitted.lease.acquired_at_ms >= first.lease.expires_at_ms
    assert ending(waiter, "holder") == ("INTERRUPTED", "expired")


def test_acquire_joins_a_request_that_its_owner_enqueued(scheduler, open_scheduler, pool):
    put(scheduler, "holder")
    put(scheduler, "mine")
    with pytest.raises(Conflict, match="pass that owner_id"):
        open_scheduler(owner_id="other").acquire("gpu", agent="a", inference_request_id="mine")
    waiter = waiting(pool, scheduler, "mine")
    finish(scheduler, "holder")
    assert waiter.result(PATIENCE_S).status == "admitted"
    assert scheduler.status().aggregate.admitted_count == 2


def test_a_status_call_waits_only_as_long_as_it_is_told(scheduler, pool):
    put(scheduler, "holder")
    put(scheduler, "mine")
    assert scheduler.admission_status("mine", wait_ms=10).position == 1
    waiter = pool.submit(scheduler.admission_status, "mine", wait_ms=600_000)
    finish(scheduler, "holder")
    assert waiter.result(PATIENCE_S).admitted.lease.lease_id


async def test_a_bad_waiting_call_fails_alone(aio):
    holder = (await put(aio, "holder")).admitted
    await put(aio, "next")
    bad = asyncio.create_task(aio.admission_status("next", owner_id="a\n", wait_ms=600_000))
    await aio.status()
    await aio.status()
    assert (await aio.release(holder)).status == "released"
    with pytest.raises(InvalidInput, match="owner_id"):
        await bad


def test_closing_ends_the_waits_and_keeps_what_was_enqueued(scheduler, open_scheduler, pool):
    leaving = open_scheduler()
    put(leaving, "holder")
    put(leaving, "enqueued")
    waiter = waiting(pool, leaving, "waiter")
    leaving.close()
    with pytest.raises(Unavailable, match="closed"):
        waiter.result(PATIENCE_S)
    with pytest.raises(Unavailable, match="closed"):
        leaving.status()
    assert ending(scheduler, "waiter") == ("CANCELLED", "waiter_gone")
    assert [each.inference_request_id for each in scheduler.status().queue] == ["holder", "enqueued"]


def test_a_signal_ends_a_wait(scheduler, pool):
    put(scheduler, "holder")
    signal = threading.Event()
    waiter = waiting(pool, scheduler, "waiter", signal=signal)
    signal.set()
    for outcome in (waiter.result(PATIENCE_S), scheduler.acquire("gpu", agent="a", signal=signal)):
        assert (outcome.status, outcome.reason) == ("cancelled", "aborted")
    assert scheduler.status().aggregate.queue_depth == 0


@pytest.mark.parametrize("rival", ["signal", "timeout"])
def test_a_threads_race_with_admission_leaks_nothing(open_scheduler, pool, rival):
    one, other = open_scheduler(now=None), open_scheduler(now=None)
    one.register_resource("gpu", capacity=1)
    for attempt in range(60):
        holder, signal = one.acquire("gpu", agent="a").admitted, threading.Event()
        options = {"signal": signal} if rival == "signal" else {"queue_wait_timeout_ms": 1 + attempt % 4}
        waiter = waiting(pool, other, f"r{attempt}", **options)
        released = pool.submit(one.release, holder)
        signal.set()
        released.result(PATIENCE_S)
        if admitted := waiter.result(PATIENCE_S).admitted:
            assert other.release(admitted).status == "released"
        assert one.status().queue == []


@pytest.mark.parametrize("durability", ["process", "disk"])
@pytest.mark.parametrize("abort", ["cancel", "signal", "cancel with a signal", "signal and cancel"])
async def test_an_abort_at_any_pass_of_the_loop_leaks_nothing(tmp_path, durability, abort):
    async with AsyncScheduler(tmp_path, durability=durability) as aio:
        await aio.register_resource("gpu", capacity=1)
        for passes in range(20):
            holder = (await aio.acquire("gpu", agent="a")).admitted
            signal = None if abort == "cancel" else asyncio.Event()
            waiter = asyncio.create_task(aio.acquire("gpu", agent="a", signal=signal))
            if passes % 2:
                await until_depth(aio, 1)
            released = asyncio.create_task(aio.release(holder))
            await spin(passes // 2)
            if abort.startswith("signal"):
                signal.set()
                await spin(passes % 5)
            if "cancel" in abort:
                waiter.cancel()
            await asyncio.wait([waiter, released])
            if not waiter.cancelled() and (admitted := waiter.result().admitted):
                assert (await aio.release(admitted)).status == "released"
            assert await in_use(aio) == (0, 0)


@pytest.mark.parametrize("passes", range(6))
async def test_an_abandoned_status_call_does_not_claim_the_lease(aio, clock, passes):
    holder = (await put(aio, "holder")).admitted
    await put(aio, "mine")
    waiter = asyncio.create_task(aio.admission_status("mine", wait_ms=600_000))
    await aio.status()
    released = asyncio.create_task(aio.release(holder))
    await spin(passes)
    waiter.cancel()
    await asyncio.wait([waiter, released])
    lasts_ms = (await aio.explain("mine")).request.expires_at_ms - clock()
    assert lasts_ms == (10_000 if waiter.cancelled() else 600_000)


async def test_an_abort_whose_commit_fails_is_tried_again(aio, monkeypatch):
    loop, append, commits = asyncio.get_running_loop(), Entries.append, []

    def cancel_then_fail(*arguments):
        commits.append(append(*arguments))
        if len(commits) == 1:
            loop.call_soon_threadsafe(waiter.cancel)
        elif len(commits) == 2:
            raise lmdb.DiskError("injected")

    monkeypatch.setattr(Entries, "append", cancel_then_fail)
    monkeypatch.setattr(committer, "RETRY_S", 0.005)
    waiter = asyncio.create_task(aio.acquire("gpu", agent="a"))
    await asyncio.wait([waiter])
    assert waiter.cancelled()
    await aio.status()
    assert await in_use(aio) == (0, 0)


async def test_a_crowd_of_impatient_tasks_never_overfills_or_leaks(tmp_path):
    rng, slots = random.Random(0), set()

    async def visit(scheduler):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(rng.choice([0, 0.001, 0.01, 0.03, PATIENCE_S])):
                admitted = (await scheduler.acquire("gpu", agent="a")).admitted
            assert admitted.slot not in slots
            slots.add(admitted.slot)
            await spin(2)
            slots.remove(admitted.slot)
            assert (await scheduler.release(admitted)).status == "released"

    async with AsyncScheduler(tmp_path, durability="process") as one, AsyncScheduler(tmp_path) as other:
        await one.register_resource("gpu", capacity=3)
        await asyncio.gather(*[visit(each) for each in (one, other) * 300])
        await other.status()
        assert await in_use(one) == (0, 0)


def test_threads_share_schedulers(open_scheduler, pool):
    schedulers, holding, tokens = [open_scheduler(now=None) for _ in range(2)], {}, []
    schedulers[0].register_resource("gpu", capacity=3)

    def work(scheduler):
        for _ in range(100):
            admitted = scheduler.acquire("gpu", agent="a").admitted
            assert holding.setdefault(admitted.slot, admitted) is admitted
            assert scheduler.check("gpu", admitted.lease.fencing_token).status == "active"
            tokens.append(holding.pop(admitted.slot).lease.fencing_token)
            assert admitted.slot < 3
            assert scheduler.release(admitted).status == "released"

    list(pool.map(work, schedulers * 4, timeout=60))
    assert len(set(tokens)) == schedulers[0].status().aggregate.completed_count == 800


def test_an_async_scheduler_moves_from_one_loop_to_the_next(tmp_path):
    aio = AsyncScheduler(tmp_path, durability="process")
    asyncio.run(aio.register_resource("gpu", capacity=1))
    assert asyncio.run(aio.acquire("gpu", agent="a")).status == "admitted"
    asyncio.run(aio.close())


async def test_an_event_of_the_wrong_kind_is_refused_before_a_slot_is_taken(scheduler, aio):
    with pytest.raises(TypeError, match="asyncio"):
        await aio.acquire("gpu", agent="a", signal=threading.Event())
    with pytest.raises(TypeError, match="threading"):
        scheduler.acquire("gpu", agent="a", signal=asyncio.Event())
    assert scheduler.status().queue == []
