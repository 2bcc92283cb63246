import http.client
import json
import os
import signal
from contextlib import closing

import psutil
import pytest

from tests.support.processes import alive
from tests.support.server import Server, eventually

CONFIG = "[server]\nworkers = 2\n[resources.gpu0]\ncapacity = 1"


class Connection(http.client.HTTPConnection):
    """Stays with the worker that accepted it."""

    def __init__(self, server):
        super().__init__("127.0.0.1", server.port, timeout=60)
        self.token = server.token
        self.pid = self.call("GET", "/health")[1]["pid"]

    def begin(self, method, path, body=None, token=None):
        self.request(method, path, body and json.dumps(body), {"X-Api-Key": token or self.token})

    def finish(self):
        reply = self.getresponse()
        return reply.status, json.load(reply)

    def call(self, *args, **options):
        self.begin(*args, **options)
        return self.finish()


def connect_to_both(server):
    """The leader's connection and the other worker's. Only the leader has the telemetry store open."""
    by_pid = {}

    def reached_both():
        connection = Connection(server)
        if by_pid.setdefault(connection.pid, connection) is not connection:
            connection.close()
        return len(by_pid) == 2

    eventually(reached_both)
    leads = {
        pid: any("/telemetry/" in file.path for file in psutil.Process(pid).open_files()) for pid in by_pid
    }
    assert sorted(leads.values()) == [False, True]
    return [by_pid[pid] for pid in sorted(by_pid, key=leads.get, reverse=True)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("workers") / ("longer than a socket path " * 5), CONFIG) as server:
        yield server


@pytest.fixture
def both(server):
    leader, follower = connect_to_both(server)
    with closing(leader), closing(follower):
        yield leader, follower


def test_every_route_answers_alike_through_either_worker(both):
    for path, token, status in [
        ("/v1/resources", None, 200),
        ("/v1/models", "placeholder", 200),
        ("/v1/runners", None, 200),
        ("/v1/runners", "placeholder", 401),
        ("/v1/jobs", None, 200),
        ("/v1/admission/enqueue", None, 405),
        ("/nowhere", None, 404),
    ]:
        direct, forwarded = (connection.call("GET", path, token=token) for connection in both)
        assert direct == forwarded and direct[0] == status, path


def test_workers_share_the_ledger_and_revocations(server, both):
    leader, follower = both
    request = {"resource_id": "gpu0", "logical_agent_id": "x"}
    assert leader.call("POST", "/v1/admission/acquire", request)[1]["status"] == "admitted"
    grant = server.grant("admission")
    follower.begin("POST", "/v1/admission/acquire", request, token=grant["token"])
    eventually(lambda: leader.call("GET", "/v1/status")[1]["aggregate"]["queue_depth"] == 1)
    leader.call("POST", f"/v1/grants/{grant['grant_id']}/revoke")
    assert follower.finish()[1]["error"]["code"] == "grant_revoked"
    eventually(lambda: leader.call("GET", "/v1/status")[1]["aggregate"]["queue_depth"] == 0)


def test_dead_workers_are_replaced_with_the_last_good_configuration_while_calls_wait(server, both):
    leader, follower = both
    assert server.reload(CONFIG.replace("workers = 2", "workers = 2\nrequire_auth = true"))
    assert not server.reload("broken")
    # The parent is held still, so that the call certainly arrives while there is no leader.
    os.kill(server.pid, signal.SIGSTOP)
    try:
        os.kill(leader.pid, signal.SIGKILL)
        eventually(lambda: not alive(leader.pid))
        follower.call("GET", "/health")
        follower.begin("GET", "/v1/runners")
    finally:
        os.kill(server.pid, signal.SIGCONT)
    assert follower.finish()[0] == 200

    os.kill(follower.pid, signal.SIGKILL)
    eventually(lambda: not alive(follower.pid))
    for connection in connect_to_both(server):
        with closing(connection):
            assert connection.pid not in (leader.pid, follower.pid)
            assert connection.call("GET", "/v1/status", token="placeholder")[0] == 401
    assert server.log.count("is serving on") == 1
    server.config_path.write_text(CONFIG)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_their_parent(tmp_path, number):
    with Server(tmp_path, CONFIG) as server:
        workers = psutil.Process(server.pid).children()
        assert len(workers) == 2
        server.process.send_signal(number)
        assert server.process.wait() == (0 if number == signal.SIGTERM else -number)
        eventually(lambda: not any(alive(worker.pid) for worker in workers))
        assert "Traceback" not in server.log


def test_a_leader_that_cannot_start_stops_the_server_with_its_reason(tmp_path):
    server = Server(tmp_path, CONFIG)
    server.data_dir.mkdir()
    (server.data_dir / "grants").touch()
    with pytest.raises(AssertionError, match="exited with 1"):
        server.start()
    assert server.log.count("cannot open") == 1 and "Traceback" not in server.log
