"""Processes that share one ledger, embedded and over HTTP, while some are killed or paused."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slotwise import Client, Scheduler, Unavailable
from tests.http.blocking import load, totals
from tests.http.raw import Connection, post, request
from tests.support.fake_runner import FakeRunner
from tests.support.models import tiny_gguf
from tests.support.server import Server, environment, eventually


class Contender:
    def __init__(self, path, *arguments):
        self._path = path
        with path.open("wb") as output:
            script = Path(__file__).with_name("contender.py")
            self.process = subprocess.Popen(
                [sys.executable, script, *arguments], stdout=output, env=environment()
            )

    def reports(self, event=None):
        lines = map(json.loads, self._path.read_text().split("\n")[:-1])
        return [line for line in lines if event in (None, line.get("event"))]

    def is_paused(self):
        return Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def arena(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("arena"), args=["--durability", "process"]) as server:
        yield server


@pytest.fixture
def referee(arena):
    with Client(arena.url, token=arena.token) as client:
        yield client
        for leftover in client.status().queue:
            client.cancel(leftover.inference_request_id)
        client.delete_resource("gpu")


@pytest.fixture
def start(arena, referee, tmp_path):
    started = []

    def start(role, way, *arguments):
        where = arena.url if way == "http" else arena.data_dir
        started.append(Contender(tmp_path / f"{len(started)}.jsonl", role, where, *arguments))
        return started[-1]

    yield start
    for contender in started:
        contender.kill()


def test_eight_processes_contend_for_three_slots(referee, start):
    referee.register_resource("gpu", capacity=3)
    everyone = [start("churn", way) for way in ("embedded", "http") * 4]
    eventually(lambda: all(each.reports("left") for each in everyone), 90)

    def progress():
        target = totals(referee, "gpu").completed_count + 30
        eventually(lambda: totals(referee, "gpu").completed_count >= target)

    # Paused at any moment, perhaps with the write lock, so nothing may wait for progress meanwhile.
    for contender in everyone * 3:
        contender.process.send_signal(signal.SIGSTOP)
        eventually(contender.is_paused)
        contender.process.send_signal(signal.SIGCONT)
    for contender in everyone[:2]:
        contender.kill()
        progress()

    # Paused past its lease: the slot goes on without it.
    for contender in everyone[2:4]:
        contender.process.send_signal(signal.SIGUSR1)
        eventually(contender.is_paused)
        [paused] = contender.reports("pausing")
        [lease] = [each for each in contender.reports("admitted") if each["token"] == paused["token"]]
        eventually(lambda lease=lease: time.time() * 1000 > lease["expires_at_ms"] + 50)
        contender.process.send_signal(signal.SIGCONT)
        [woke] = eventually(lambda contender=contender: contender.reports("woke"))
        assert (woke["renew"], woke["release"]) == ("not_found", "not_found")

    for contender in everyone[4:6]:
        contender.kill()
        progress()
    assert [each.process.poll() for each in everyone].count(None) == 4
    for contender in everyone:
        contender.kill()
    eventually(lambda: load(referee, "gpu") == (0, 0))
    check_history(everyone)


def check_history(contenders):
    leases = sorted(
        (each for one in contenders for each in one.reports("admitted")), key=lambda each: each["token"]
    )
    partings = {each["token"]: each for one in contenders for each in one.reports("left")}
    assert len({each["token"] for each in leases}) == len(leases) > 100
    for contender in contenders:
        tokens = [each["token"] for each in contender.reports("admitted")]
        assert tokens == sorted(tokens)
    times = [each["acquired_at_ms"] for each in leases]
    assert times == sorted(times)

    assert {each["slot"] for each in leases} == {0, 1, 2}
    for slot in range(3):
        for earlier, later in itertools.pairwise(each for each in leases if each["slot"] == slot):
            if parting := partings.get(earlier["token"]):
                held_until_ms = (
                    parting["until_ms"] if parting["release"] == "released" else earlier["expires_at_ms"]
                )
                assert held_until_ms <= later["acquired_at_ms"], (earlier, parting, later)
    for one in contenders:
        for paused in one.reports("pausing"):
            [lease] = [each for each in leases if each["token"] == paused["token"]]
            successors = [
                each for each in leases if each["slot"] == lease["slot"] and each["token"] > lease["token"]
            ]
            assert successors[0]["acquired_at_ms"] >= lease["expires_at_ms"]
    for parting in partings.values():
        slots = [slot for slot, _ in parting["running"]]
        assert len(set(slots)) == len(slots) <= 3
        assert parting["release"] == "not_found" or [parting["slot"], parting["token"]] in parting["running"]


@pytest.mark.parametrize("way", ["embedded", "http"])
def test_the_slot_of_a_killed_holder_goes_on_at_once(referee, start, way):
    """Its lease lasts ten minutes and nothing polls, so only its death can free the slot."""
    referee.register_resource("gpu", capacity=1)
    holder = start("hold", way)
    [held] = eventually(holder.reports)
    with ThreadPoolExecutor() as threads:
        successor = threads.submit(referee.acquire, "gpu", agent="next", queue_wait_timeout_ms=30_000)
        eventually(lambda: load(referee, "gpu") == (1, 1))
        holder.kill()
        killed_at_ms = time.time() * 1000
        assert successor.result().admitted.lease.acquired_at_ms < killed_at_ms + 1_000
    ended = referee.admission_status(held["id"])
    assert (ended.state, ended.reason) == ("INTERRUPTED", "holder_gone")


@pytest.mark.parametrize("way", ["embedded", "http"])
def test_a_holder_paused_past_its_lease_is_told(referee, start, way):
    referee.register_resource("gpu", capacity=1)
    holder = start("hold", way, "500")
    eventually(holder.reports)
    holder.process.send_signal(signal.SIGSTOP)
    eventually(holder.is_paused)
    # By the clock, since it may have been paused with the write lock.
    expired_at = time.monotonic() + 0.55
    eventually(lambda: time.monotonic() > expired_at)
    holder.process.send_signal(signal.SIGCONT)
    assert holder.process.wait(30) == 0
    assert holder.reports()[-1]["lost"] in ("expired", "unconfirmed")
    eventually(lambda: totals(referee, "gpu").interrupted_count == 1)


def test_what_was_acknowledged_survives_a_killed_server(tmp_path):
    fake = FakeRunner(tmp_path, hold_after=1)
    model = f'[models.smol]\nsource = "{tiny_gguf(tmp_path / "smol.gguf")}"\nparallel = 1\n'
    config = fake.config() + model + "[resources.gpu]\ncapacity = 2\npolicy = { aging_weight = 0 }\n"
    chat = request(
        "POST /v1/chat/completions", {"model": "smol", "messages": [{"role": "user", "content": "hi"}]}
    )
    acknowledged = []

    def enqueue_until_the_end(writer):
        with contextlib.suppress(Unavailable), Client(server.url, token="", owner_id="me") as own:
            for number in range(200):
                base = number % 3
                request_id = own.enqueue("gpu", agent=f"{writer}", base=base).inference_request_id
                acknowledged.append((-base, request_id))

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(tmp_path, config))
        client = stack.enter_context(Client(server.url, token="", owner_id="me"))
        leases = [client.enqueue("gpu", agent="a").admitted, client.acquire("gpu", agent="b").admitted]
        for data in (chat, chat, post("acquire", {"resource_id": "gpu", "logical_agent_id": "waiter"})):
            stack.enter_context(Connection(server, data))
        fake.wait_for("request")
        eventually(lambda: (load(client, "smol"), load(client, "gpu")) == ((1, 1), (2, 1)))
        with ThreadPoolExecutor() as threads:
            writers = [threads.submit(enqueue_until_the_end, writer) for writer in range(4)]
            eventually(lambda: len(acknowledged) > 100 or all(each.done() for each in writers))
            server.kill()
        assert len(acknowledged) > 100

        server.start()
        queue = [each for each in client.status(limit=1000).queue if each.state == "QUEUED"]
        expected = [request_id for _, request_id in sorted(acknowledged)]
        assert [
            each.inference_request_id for each in queue if each.inference_request_id in expected
        ] == expected
        assert "waiter" not in {each.logical_agent_id for each in queue}
        assert [client.admission_status(each.inference_request_id).admitted for each in leases] == leases
        assert load(client, "smol") == (0, 0)
        with Scheduler(server.data_dir) as embedded:
            assert embedded.release(leases[0]).status == "released"
        successor = client.admission_status(queue[0].inference_request_id).admitted
        assert successor.lease.fencing_token > leases[1].lease.fencing_token
