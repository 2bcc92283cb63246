"""Another process is stopped in the middle of a write, to each store in turn."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.ledger.filling import ledger
from tests.ledger.outage import WRITES, census, held_stream, read, server_with_model, slots_are_free, write
from tests.support.jobs import Remote, job, op
from tests.support.scheduling import child, heard
from tests.support.server import eventually

pytestmark = pytest.mark.slow

# More than an event loop has threads to leave them to.
WRITERS = 40
# The signal goes to the thread that has the lock. Sent to the process, it could let that one run on.
IN_A_ROUND = """
    import signal, time
    def now():
        if opened:
            say("writing")
            signal.raise_signal(signal.SIGSTOP)
            opened.clear()
        return time.time_ns() // 1_000_000
    opened = []
    opened.append(scheduler := Scheduler(store, now=now))
    scheduler.status()
    input()
"""
IN_A_TRANSACTION = """
    import lmdb, signal
    with lmdb.open(store, lib_version=0).begin(write=True):
        say("writing")
        signal.raise_signal(signal.SIGSTOP)
    input()
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    server, fake = server_with_model(tmp_path_factory.mktemp("paused"))
    with server:
        done = Remote(server, job(op("say", ["echo", "said"])))
        done.ended()
        yield server, fake, done
    assert "Traceback" not in server.log


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
@pytest.mark.parametrize("store", [*WRITES, "telemetry"])
def test_health_and_streams_go_on_and_the_writes_follow(served, store, ending):
    server, fake, done = served
    written = "jobs" if store == "telemetry" else store
    count = 2 if store == "telemetry" else WRITERS
    before = census(server)[written]
    where, code = (
        (server.data_dir, IN_A_ROUND) if store == "ledger" else (server.data_dir / store, IN_A_TRANSACTION)
    )
    with (
        ThreadPoolExecutor(count) as threads,
        held_stream(server, fake) as finish,
        child(where, code) as writer,
    ):
        assert heard(writer) == "writing"
        os.waitpid(writer.pid, os.WUNTRACED)
        open_before = server_sockets(server)
        writes = [threads.submit(write, server, written) for _ in range(count)]
        if store != "telemetry":
            eventually(lambda: server_sockets(server) >= open_before + count)
        read(server, "/health")
        finish()
        if store == "ledger":
            assert server.request("GET", "/ready").json["error"]["code"] == "ledger_stalled"
        else:
            assert store == written or census(server)["jobs"] >= before
            assert store != written or census(server)[store] == before
            assert (done.get()["status"], done.output("say")) == ("success", ["said"])
        assert store == "telemetry" or not any(each.done() for each in writes)
        if ending == signal.SIGKILL:
            ledger("backup", server.folder / store, data_dir=server.data_dir)
        writer.send_signal(ending)
        assert {each.result().status for each in writes} <= {200, 201}
    assert census(server)[written] == before + count
    slots_are_free(server)


def server_sockets(server):
    return sum(each.status == "ESTABLISHED" for each in psutil.Process(server.pid).net_connections("tcp"))
