"""The file follows the live state, and a scheduler that fell behind the log loads it again."""

import asyncio

import psutil
import pytest

from slotwise import AsyncScheduler, Scheduler
from slotwise.ledger import entries, ledger
from tests.support.scheduling import PATIENCE_S, finish, queued, until_depth


@pytest.fixture(autouse=True)
def small_margins(monkeypatch):
    monkeypatch.setattr(ledger, "SLACK_BYTES", 32 << 10)
    monkeypatch.setattr(entries, "KEPT_BYTES", 32 << 10)
    monkeypatch.setattr(entries, "TRIM_EVERY_BYTES", 8 << 10)


def churn(scheduler, batches):
    scheduler.register_resource("busy", capacity=1, policy={"history": 10})
    for _ in range(batches):
        request = {"op": "enqueue", "resource_id": "busy", "logical_agent_id": "a"}
        ids = [each["inference_request_id"] for each in scheduler.batch([request] * 20)]
        scheduler.batch([{"op": "cancel", "inference_request_id": id} for id in ids])


def logged_bytes(scheduler):
    with scheduler.store.directory.environment.read() as txn:
        return sum(len(value) for _, value in txn.raw.cursor())


def test_the_file_stops_growing_and_old_waiters_are_kept(store):
    data = store / "ledger" / "data.mdb"
    with Scheduler(store) as scheduler:
        waiters = queued(scheduler)
        churn(scheduler, 300)
        settled_bytes = data.stat().st_size
        churn(scheduler, 2_000)
        assert data.stat().st_size < 1.5 * settled_bytes < scheduler.store.machine.position / 5
    with Scheduler(store) as scheduler:
        assert queued(scheduler) == waiters


def test_the_log_shrinks_after_a_long_queue_has_gone(store):
    with Scheduler(store) as scheduler:
        results = scheduler.batch([{"op": "enqueue", "resource_id": "gpu", "logical_agent_id": "a"}] * 10_000)
        at_peak_bytes = logged_bytes(scheduler)
        scheduler.set_policy({"history": 10})
        scheduler.batch(
            [{"op": "cancel", "inference_request_id": each["inference_request_id"]} for each in results]
        )
        churn(scheduler, 50)
        assert logged_bytes(scheduler) < at_peak_bytes / 5


async def test_a_waiter_that_fell_behind_the_oldest_entry_is_still_admitted(store):
    with Scheduler(store, owner_id="me") as scheduler:
        async with AsyncScheduler(store) as laggard:
            waiter = asyncio.create_task(laggard.acquire("gpu", agent="a", base=1_000))
            await until_depth(laggard, 200)
            churn(scheduler, 100)
            assert laggard.store.machine.position < scheduler.store.machine.needed_from - entries.KEPT_BYTES
            finish(scheduler, "r0")
            admitted = (await asyncio.wait_for(waiter, PATIENCE_S)).admitted
            assert scheduler.release(admitted).status == "released"


def test_closing_leaves_no_open_file_or_socket_behind(store):
    def use():
        with Scheduler(store) as scheduler:
            assert scheduler.admission_status("r1", wait_ms=1).status == "queued"

    def held():
        return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(store))]

    for _ in range(3):
        use()
    assert held() == list((store / "ledger" / "doorbells").iterdir()) == []
