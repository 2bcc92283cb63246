import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.core.stat_ring import SAMPLE_BYTES, StatRing
from slotwise.errors import InvalidInput
from slotwise.telemetry.series import DTYPE, select
from slotwise.telemetry.types import Sample


def record(telemetry, op_id, *timestamps_ms, scope="job"):
    writer = telemetry.writer(scope, op_id)
    for timestamp_ms in timestamps_ms:
        writer.sample(Sample(cpu_percent=timestamp_ms / 10), timestamp_ms=timestamp_ms)


def times(stats):
    return [(stat.op_id, stat.timestamp) for stat in stats]


async def test_a_stat_has_the_documented_shape_with_null_for_the_unmeasured(telemetry):
    writer = telemetry.writer("job", "op")
    writer.sample(Sample(150.5, 2**40, 2**42, 0, 2**53), timestamp_ms=1)
    writer.sample(Sample(memory_usage=5, memory_limit=0), timestamp_ms=2)
    first, second = (stat.to_wire() for stat in await telemetry.read_stats("job"))
    assert first == {
        "op_id": "op",
        "timestamp": 1,
        "cpu": {"cpu_percent": 150.5},
        "memory": {"memory_usage": 2**40, "memory_limit": 2**42, "memory_percent": 25.0},
        "disk": {"read": 0, "write": 2**53},
        "network": {"received": None, "sent": None},
    }
    assert isinstance(first["disk"]["read"], int)
    assert (second["cpu"]["cpu_percent"], second["memory"]["memory_percent"]) == (None, None)


async def test_the_interval_applies_per_op_within_inclusive_bounds(telemetry):
    record(telemetry, "a", 900, 1000, 1999, 2000, 3500, 4499, 4500, 4501)
    record(telemetry, "b", 1500, 2400, 2600)
    stats = await telemetry.read_stats("job", start_ms=1000, end_ms=4500, interval_ms=1000)
    assert times(stats) == [("a", 1000), ("b", 1500), ("a", 2000), ("b", 2600), ("a", 3500), ("a", 4500)]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.integers(0, 50)).map(sorted),
    st.none() | st.integers(0, 50),
    st.none() | st.integers(0, 50),
    st.integers(0, 20),
)
def test_selection_agrees_with_the_rule_as_written(timestamps_ms, start_ms, end_ms, interval_ms):
    ring, expected = StatRing(1 << 20), []
    for now_ms in timestamps_ms:
        ring.add(now_ms, Sample().measures())
        inside = (start_ms is None or start_ms <= now_ms) and (end_ms is None or now_ms <= end_ms)
        if inside and (not expected or now_ms - expected[-1] >= interval_ms):
            expected.append(now_ms)
    assert select(ring.take(), start_ms, end_ms, interval_ms)["timestamp"].tolist() == expected


async def test_a_range_is_a_numpy_view(telemetry):
    record(telemetry, "op", *range(0, 1000, 10))
    series = (await telemetry.read_series("job", start_ms=100, end_ms=300))["op"]
    assert not series.flags.owndata
    assert series["cpu_percent"].mean() == 20
    assert np.isnan(series["disk_read"]).all()


async def test_latest_gives_one_sample_for_each_op_that_is_recent(telemetry):
    record(telemetry, "old", 1, 99)
    record(telemetry, "edge", 100)
    record(telemetry, "new", *range(100, 130))
    assert times(await telemetry.latest_stats("job", since_ms=100)) == [("edge", 100), ("new", 129)]
    assert times(await telemetry.latest_stats("job", op_id="old")) == [("old", 99)]


def test_a_full_ring_drops_its_oldest():
    ring = StatRing(5 * SAMPLE_BYTES + 7)
    for now_ms in range(23):
        ring.add(now_ms, Sample().measures())
    assert np.frombuffer(ring.take(), DTYPE)["timestamp"].tolist() == [18, 19, 20, 21, 22]


async def test_stored_samples_are_bounded_and_the_newest(small):
    for start in range(0, 200, 10):
        record(small, "op", *range(start, start + 10))
        await small.flush()
    kept = [stat.timestamp for stat in await small.read_stats("job")]
    assert kept == list(range(200 - len(kept), 200))
    assert 1024 <= len(kept) * SAMPLE_BYTES <= 2048


async def test_following_carries_the_interval_from_history_into_live(telemetry):
    record(telemetry, "op", 0, 5, 10, 15)
    ended, seen = asyncio.Event(), []
    async for stats in telemetry.follow_stats("job", interval_ms=10, until=ended):
        seen += [stat.timestamp for stat in stats]
        if seen[-1] == 10:
            record(telemetry, "op", 19, 20, 25)
        elif seen[-1] == 20:
            record(telemetry, "op", 30)
            ended.set()
    assert seen == [0, 10, 20, 30]


async def test_deleting_a_scope_takes_its_stats(telemetry):
    record(telemetry, "op", 1)
    record(telemetry, "op", 2, scope="other")
    await telemetry.flush()
    telemetry.delete("job")
    assert await telemetry.read_stats("job") == await telemetry.latest_stats("job") == []
    assert times(await telemetry.read_stats("other")) == [("op", 2)]


async def test_a_bad_interval_is_refused(telemetry):
    with pytest.raises(InvalidInput, match="interval_ms is -1"):
        await telemetry.read_stats("job", interval_ms=-1)
