"""Ledger time when the machine's clock is stepped."""

import time
from types import SimpleNamespace

import pytest

from slotwise import Scheduler
from slotwise.ledger import clock
from tests.support.scheduling import START_MS, put, running

HOUR_MS = 3_600_000


@pytest.fixture
def machine(monkeypatch):
    """Time passes with `uptime_ms`, and `step_ms` moves the wall clock alone."""
    machine = SimpleNamespace(uptime_ms=0, step_ms=0)
    clocks = SimpleNamespace(
        CLOCK_BOOTTIME=time.CLOCK_BOOTTIME,
        time_ns=lambda: (START_MS + machine.uptime_ms + machine.step_ms) * 1_000_000,
        clock_gettime_ns=lambda _: machine.uptime_ms * 1_000_000,
    )
    monkeypatch.setattr(clock, "time", clocks)
    return machine


def elapsed_ms(scheduler):
    return scheduler.status().observed_at_ms - START_MS


def test_time_goes_on_at_the_normal_rate_after_a_step_back_even_across_a_restart(tmp_path, machine):
    with Scheduler(tmp_path, durability="process") as scheduler:
        scheduler.register_resource("gpu", capacity=1)
        machine.step_ms = -HOUR_MS
        machine.uptime_ms = 1_000
        assert elapsed_ms(scheduler) == 1_000
        put(scheduler, "held", lease_duration_ms=60_000)
    machine.uptime_ms = 60_999
    with Scheduler(tmp_path) as scheduler:
        assert (elapsed_ms(scheduler), running(scheduler)) == (60_999, ["held"])
        machine.uptime_ms += 1
        assert running(scheduler) == []


def test_a_step_forward_counts_only_beyond_undoing_a_step_back(tmp_path, machine):
    with Scheduler(tmp_path, durability="process") as scheduler:
        readings = []
        for machine.step_ms in (-HOUR_MS, 0, HOUR_MS, 0):
            readings.append(elapsed_ms(scheduler))
    assert readings == [0, 0, HOUR_MS, HOUR_MS]


def test_a_step_back_while_the_ledger_is_closed_does_not_turn_it_back(tmp_path, machine):
    with Scheduler(tmp_path, durability="process") as scheduler:
        scheduler.register_resource("gpu", capacity=2)
        first = put(scheduler, "first").admitted.lease
    machine.step_ms = -HOUR_MS
    with Scheduler(tmp_path) as scheduler:
        machine.uptime_ms = 5
        second = put(scheduler, "second").admitted.lease
    assert second.acquired_at_ms == first.acquired_at_ms + 5
    assert second.fencing_token > first.fencing_token
