"""Doorbells, and telling a live process from a dead one."""

import contextlib
import select
from types import SimpleNamespace

import pytest

from slotwise import Scheduler
from slotwise.ledger.identity import this_process
from slotwise.ledger.peers import Doorbell, Lookout
from tests.support.scheduling import child, heard


@pytest.fixture
def doorbell(tmp_path):
    with contextlib.ExitStack() as stack:

        def hang(key):
            doorbell = Doorbell(tmp_path, key)
            stack.callback(doorbell.close, inherited=False)
            return doorbell

        yield hang


def has_rung(doorbell):
    poll = select.poll()
    poll.register(doorbell, select.POLLIN)
    return bool(poll.poll(0))


def test_peers_that_do_not_answer_keep_nobody_else_from_being_woken(doorbell):
    ringer, awake = doorbell(1), doorbell(2)
    for paused in range(100, 160):
        doorbell(paused)
        assert all(ringer.ring(paused) for _ in range(20))
    assert not has_rung(awake)
    assert ringer.ring(2)
    assert has_rung(awake)
    awake.drain()
    assert not has_rung(awake)


def test_a_reused_pid_is_not_taken_for_the_peer(doorbell):
    me = this_process()._asdict() | {"listens": False}
    peers = [
        SimpleNamespace(key=1, **me),
        SimpleNamespace(key=2, **me | {"start_ticks": me["start_ticks"] - 1}),
    ]
    with contextlib.closing(Lookout(doorbell(9))) as lookout:
        lookout.follow(peers)
        assert (lookout.take_dead(), lookout.take_dead()) == ([2], [])


def test_the_socket_of_a_killed_scheduler_is_swept_away(store):
    doorbells = store / "ledger" / "doorbells"
    with child(store, "scheduler = Scheduler(store); say('open'); input()") as process:
        assert heard(process) == "open"
        Scheduler(store).close()
        assert len(list(doorbells.iterdir())) == 1
    Scheduler(store).close()
    assert not any(doorbells.iterdir())
