import contextlib

import pytest

from slotwise import AsyncScheduler, Scheduler
from tests.support.scheduling import Clock


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_scheduler(tmp_path, clock):
    """Opens a scheduler on this test's ledger. `now=None` gives it the real clock."""
    with contextlib.ExitStack() as opened:
        defaults = {"durability": "process", "now": clock, "owner_id": "me"}
        yield lambda **options: opened.enter_context(Scheduler(tmp_path, **defaults | options))


@pytest.fixture
def scheduler(open_scheduler):
    scheduler = open_scheduler()
    scheduler.register_resource("gpu", capacity=1)
    return scheduler


@pytest.fixture
async def aio(tmp_path, clock):
    async with AsyncScheduler(tmp_path, durability="process", now=clock, owner_id="me") as scheduler:
        await scheduler.register_resource("gpu", capacity=1)
        yield scheduler
