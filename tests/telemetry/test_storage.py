"""Restarts, other processes and a disk that misbehaves."""

import asyncio
import subprocess
import sys
import textwrap
from contextlib import aclosing

import pytest

from slotwise.errors import StorageError
from slotwise.ledger.environment import Environment
from slotwise.telemetry.service import LAYOUT, Telemetry
from slotwise.telemetry.types import Sample


def script(data_dir, body):
    prelude = (
        "import asyncio, os, sys\n"
        "from slotwise.telemetry.service import Telemetry\n"
        "from slotwise.telemetry.types import Sample\n"
        "telemetry = Telemetry(sys.argv[1])\n"
    )
    return [sys.executable, "-c", prelude + textwrap.dedent(body), str(data_dir)]


async def entries(telemetry):
    return [(entry.seq, entry.message) for entry in (await telemetry.read_logs("job")).logs]


async def test_closing_stores_everything_and_numbering_goes_on(tmp_path):
    with Telemetry(tmp_path) as first, first.writer("job", "op") as writer:
        writer.feed("stdout", b"one\ntwo")
        writer.sample(Sample(1.0))
    with Telemetry(tmp_path) as second:
        second.writer("job", "op").info("three")
        assert await entries(second) == [(1, "one"), (2, "two"), (3, "three")]
        assert len(await second.read_stats("job")) == 1


async def test_another_process_is_followed_live_and_its_lines_outlive_its_kill(telemetry, tmp_path):
    telemetry.writer("job", "here").info("first")
    async with aclosing(telemetry.follow_logs("job")) as follower:
        await anext(follower)
        body = "telemetry.writer('job', 'there').feed('stdout', b'second\\n'); sys.stdin.read()"
        with subprocess.Popen(script(tmp_path, body), stdin=subprocess.PIPE) as other:
            page = await anext(follower)
            other.kill()
    assert [entry.message for entry in page.logs] == ["second"]
    telemetry.writer("job", "here").info("third")
    assert await entries(telemetry) == [(1, "first"), (2, "second"), (3, "third")]


def test_logs_and_writing_samples_need_no_numpy(tmp_path):
    body = """
        telemetry.writer("job", "op").sample(Sample(1.0))
        asyncio.run(telemetry.read_logs("job"))
        assert asyncio.run(telemetry.latest_stats("job"))
        assert "numpy" not in sys.modules
    """
    subprocess.run(script(tmp_path, body), check=True)


async def test_writers_and_readers_go_on_while_the_write_lock_is_held(telemetry, tmp_path, monkeypatch):
    monkeypatch.setattr("slotwise.telemetry.service.READ_WAIT_S", 0.05)
    writer = telemetry.writer("job", "op")
    writer.info("before")
    await telemetry.flush()
    environment = Environment.open(tmp_path, LAYOUT)
    with environment.writing:
        writer.info("during")
        assert await entries(telemetry) == [(1, "before")]
    environment.close()
    await telemetry.flush()
    assert await entries(telemetry) == [(1, "before"), (2, "during")]


async def test_a_full_disk_loses_nothing_that_fits_the_rings(telemetry, tmp_path, caplog):
    writer = telemetry.writer("job", "op")
    writer.info("before")
    await telemetry.flush()
    environment = Environment.open(tmp_path, LAYOUT)
    environment.env.set_mapsize(256 * 1024)
    for _ in range(2):
        writer.feed("stdout", (b"x" * 999 + b"\n") * 400)
        with pytest.raises(StorageError, match="has room"):
            await telemetry.flush()
    assert await entries(telemetry) == [(1, "before")]
    assert caplog.text.count("not being stored") == 1

    with environment.writing:
        environment.env.set_mapsize(1 << 30)
    environment.close()
    assert [seq for seq, _ in await entries(telemetry)] == list(range(1, 802))


async def test_threads_may_write_at_once(telemetry):
    def write(op_id):
        writer = telemetry.writer("job", op_id)
        for number in range(500):
            writer.feed("stdout", b"%d\n" % number)

    await asyncio.gather(*(asyncio.to_thread(write, op_id) for op_id in "abc"))
    logs = (await telemetry.read_logs("job")).logs
    assert [entry.seq for entry in logs] == list(range(1, 1501))
    assert [int(entry.message) for entry in logs if entry.op_id == "b"] == list(range(500))
