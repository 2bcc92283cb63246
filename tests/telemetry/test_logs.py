import asyncio
import random
import time

import pytest

from slotwise.errors import InvalidInput
from slotwise.telemetry.service import Telemetry


def messages(page):
    return [entry.message for entry in page.logs]


def numbers(start, stop):
    return b"".join(b"%d\n" % number for number in range(start, stop))


@pytest.fixture
def mixed(telemetry):
    a, b, c = (telemetry.writer("job", op, group=group) for op, group in ["a1", "b1", "c2"])
    a.info("starting\nnow")
    a.feed("stdout", b"a1\na2\n")
    b.feed("stderr", b"b1\n")
    a.feed("stdout", b"a3\n")
    c.error("failed")
    c.feed("stdout", b"c1\n")
    telemetry.writer("job2", "a").info("another job")
    return telemetry


async def test_an_entry_has_the_documented_fields(mixed):
    wire = (await mixed.read_logs("job", op_id="b")).to_wire()
    assert abs(wire["logs"][0].pop("timestamp") - time.time() * 1000) < 60_000
    entry = {"seq": 4, "op_id": "b", "group": "1", "type": "container", "stream": "stderr", "message": "b1"}
    assert wire == {"logs": [entry], "next_after": 4, "missed": 0, "has_more": False}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, ["starting\nnow", "a1", "a2", "b1", "a3", "failed", "c1"]),
        ({"op_id": "a"}, ["starting\nnow", "a1", "a2", "a3"]),
        ({"op_id": "unknown"}, []),
        ({"group": "2"}, ["failed", "c1"]),
        ({"group": "2", "op_id": "a"}, []),
        ({"type": "error"}, ["failed"]),
        ({"type": "container", "group": "1", "after": 2}, ["a2", "b1", "a3"]),
        ({"after": 7}, []),
        ({"after": 2**63 - 1}, []),
        ({"tail": 0}, []),
        ({"tail": 2}, ["failed", "c1"]),
        ({"tail": 2, "op_id": "a"}, ["a2", "a3"]),
        ({"tail": 99, "type": "info"}, ["starting\nnow"]),
        ({"tail": 5, "after": 6}, ["c1"]),
    ],
)
async def test_filters(mixed, query, expected):
    page = await mixed.read_logs("job", **query)
    assert (messages(page), page.missed, page.has_more) == (expected, 0, False)


@pytest.mark.parametrize(
    "query", [{"type": "stdout"}, {"after": -1}, {"after": 2**64}, {"limit": 0}, {"tail": -1}]
)
async def test_a_bad_query_names_its_field(telemetry, query):
    with pytest.raises(InvalidInput, match=f"^{next(iter(query))} is"):
        await telemetry.read_logs("job", **query)


async def test_pages_join_without_gap_or_repeat(telemetry):
    for start in range(0, 1000, 100):
        telemetry.writer("job", f"op{start % 3}").feed("stdout", numbers(start, start + 100))
    seen, after, has_more = [], 0, True
    while has_more:
        page = await telemetry.read_logs("job", after=after, limit=37)
        seen += messages(page)
        after, has_more = page.next_after, page.has_more
    assert seen == [str(number) for number in range(1000)]


async def test_a_rare_entry_is_found_behind_thousands_of_ops(telemetry):
    for number in range(2500):
        telemetry.writer("job", f"op{number}").info("fine")
    telemetry.writer("job", "last").error("needle")
    assert messages(await telemetry.read_logs("job", type="error")) == ["needle"]
    assert (await telemetry.logged_ops("job"))[-2:] == ["op2499", "last"]


async def test_a_noisy_op_evicts_only_its_own_oldest_lines(small):
    small.writer("job", "quiet").info("still here")
    noisy = small.writer("job", "noisy")
    for start in range(0, 5000, 500):
        noisy.feed("stdout", numbers(start, start + 500))
        await small.flush()
    page = await small.read_logs("job")
    assert messages(page) == ["still here", *map(str, range(page.missed, 5000))]
    assert 1024 <= sum(len(message) + 1 for message in messages(page)) <= 2048


@pytest.mark.parametrize("selection", [{}, {"op_id": "a"}, {"group": "g"}])
async def test_a_cursor_counts_exactly_what_it_missed(small, selection):
    chance = random.Random(7)
    writers = [small.writer("job", op, group=group) for op, group in ["ag", "bg", "ch"]]
    written, next_line = dict.fromkeys("abc", 0), dict.fromkeys("abc", 0)
    cursor, read, missed = small.log_cursor("job", **selection), 0, 0
    for step in range(150):
        writer, count = chance.choice(writers), chance.choice([1, 5, 60, 900])
        writer.feed("stdout", numbers(written[writer.op_id], written[writer.op_id] + count))
        written[writer.op_id] += count
        if chance.random() < 0.3 or step == 149:
            await small.flush()
            page = cursor.read(chance.choice([3, 200]) if step < 149 else 10_000)
            read, missed = read + len(page.logs), missed + page.missed
            for entry in page.logs:
                assert int(entry.message) >= next_line[entry.op_id]
                next_line[entry.op_id] = int(entry.message) + 1
    chosen = [w.op_id for w in writers if all(getattr(w, key) == value for key, value in selection.items())]
    assert missed > 0
    assert read + missed == sum(written[op] for op in chosen)


async def test_a_reader_of_one_op_that_comes_back_with_a_seq_is_told_what_it_missed(small):
    small.writer("job", "op").feed("stdout", numbers(1, 5000))
    page = await small.read_logs("job", op_id="op", after=10)
    assert page.missed == int(page.logs[0].message) - 11


async def test_following_gives_history_then_live_without_gap_or_repeat(telemetry):
    writer, ended = telemetry.writer("job", "op"), asyncio.Event()
    writer.feed("stdout", numbers(0, 2500))
    seen, written = [], 2500
    async for page in telemetry.follow_logs("job", until=ended):
        seen += messages(page)
        if written < 2510:
            writer.feed("stdout", numbers(written, written + 1))
            written += 1
        elif not ended.is_set():
            writer.feed("stdout", b"2510")
            writer.finish()
            ended.set()
    assert seen == [str(number) for number in range(2511)]


async def test_a_stalled_follower_holds_nobody_up_and_learns_what_it_missed(small, tmp_path):
    writer, follower = small.writer("job", "op"), small.follow_logs("job")
    writer.feed("stdout", numbers(0, 1))
    assert messages(await anext(follower)) == ["0"]
    for start in range(1, 200_001, 5000):
        writer.feed("stdout", numbers(start, start + 5000))
        await small.flush()
    page = await anext(follower)
    assert messages(page) == [str(number) for number in range(1 + page.missed, 200_001)]
    assert (tmp_path / "telemetry" / "data.mdb").stat().st_size < 256 * 1024
    await follower.aclose()


async def test_closing_ends_followers(tmp_path):
    async with Telemetry(tmp_path) as telemetry:
        telemetry.writer("job", "op").info("hello")
        follower = telemetry.follow_logs("job")
        await anext(follower)
    assert [page async for page in follower] == []


async def test_time_order_survives_a_clock_that_steps_back(telemetry, monkeypatch):
    writer = telemetry.writer("job", "op")
    for now_ms in (5000, 1000, 6000):
        monkeypatch.setattr("slotwise.telemetry.writer.now_ms", lambda now_ms=now_ms: now_ms)
        writer.info("tick")
    assert [entry.timestamp for entry in (await telemetry.read_logs("job")).logs] == [5000, 5000, 6000]


async def test_any_text_serves_as_a_name(telemetry):
    names = ["", "a", "a\0b", "é" * 2000]
    for name in names:
        telemetry.writer(name, name).info("lone \ud800")
    for name in names:
        assert [(e.op_id, e.message) for e in (await telemetry.read_logs(name)).logs] == [(name, "lone ?")]


async def test_deleting_takes_the_stored_and_the_waiting_and_nothing_else(mixed):
    await mixed.flush()
    mixed.writer("job", "a").info("not yet stored")
    mixed.delete("job", "a")
    assert messages(await mixed.read_logs("job")) == ["b1", "failed", "c1"]
    mixed.delete("job")
    assert messages(await mixed.read_logs("job")) == await mixed.logged_ops("job") == []
    assert messages(await mixed.read_logs("job2")) == ["another job"]
