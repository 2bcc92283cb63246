"""Limits on time. Nothing is cut off before its limit, and the rest is cut off some time after it."""

import contextlib
import select
import socket
import time

import psutil
import pytest

from tests.http.raw import ODD, Connection, post, request
from tests.limits.rig import holdings, names, scaled_server, tries
from tests.support.jobs import Remote, free_port, job, op, python
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

ASK = {"resource_id": "gpu", "logical_agent_id": "a"}
CLOCK_SLACK_S = 0.05
"""The server's clocks are coarse."""
SILENT_SERVICE = """
import socket, sys, time
started = time.monotonic()
probe, _ = socket.create_server(("127.0.0.1", int(sys.argv[1]))).accept()
while probe.recv(1000): pass
print(time.monotonic() - started)
"""


@tries("SLOW_SENDER_MS")
def test_a_request_that_stops_half_way_is_refused(tmp_path, limit):
    calls = [post("enqueue", ASK), post("enqueue", ASK, ODD), request("POST /v1/chat/completions", ASK)]
    halves = [call[:cut] for call in calls for cut in (call.index(b"Content"), call.index(b"{"), -1)]
    # With two processes, about half of the model calls are forwarded.
    with (
        Server(tmp_path, "[resources.gpu]\ncapacity = 9", ["--workers", 2]) as server,
        contextlib.ExitStack() as stack,
    ):
        before, started = holdings(server), time.monotonic()
        idle, reused = (stack.enter_context(Connection(server, request("GET /health"))) for _ in range(2))
        assert idle.answer().status == reused.answer().status == 200
        stalled = [reused, *(stack.enter_context(Connection(server, half)) for half in halves * 4)]
        assert select.select([each.socket for each in stalled], [], [], 200)[0]
        assert time.monotonic() - started > limit / 1000 - CLOCK_SLACK_S
        # Only now: half a head that overlaps the request before it is left to the limit on idleness.
        reused.socket.sendall(b"GET /hea")
        for connection in stalled:
            connection.socket.settimeout(100)
        for answer in map(Connection.answer, stalled):
            assert answer.status == 408 and names(limit, answer.json["error"]["message"])
        assert holdings(server) == before
        idle.socket.sendall(request("GET /health"))
        assert idle.answer().status == 200


@pytest.mark.parametrize("headers", [(), (ODD,)], ids=["lane", "aiohttp"])
@tries("IDLE_CONNECTION_MS")
def test_an_idle_connection_is_closed(tmp_path, limit, headers):
    limit //= 1_800  # Two seconds for the hour. The lane looks at its connections by the other limit.
    with scaled_server(tmp_path, IDLE_CONNECTION_MS=limit, SLOW_SENDER_MS=limit) as server:
        started = time.monotonic()
        with Connection(server, post("recover", {}, *headers)) as connection:
            assert connection.answer().from_lane == (not headers)
            assert connection.socket.recv(1) == b""
        assert time.monotonic() - started > limit / 1000 - CLOCK_SLACK_S


@tries("HEALTH_PROBE_S")
def test_a_health_check_that_gets_no_answer_is_given_up(server, limit):
    expose = {"port": (port := free_port()), "health_checks": [{"type": "http"}]}
    remote = Remote(server, job(op("silent", python(SILENT_SERVICE, port), expose=expose)))
    remote.ended(3 * limit)
    assert float(*remote.output("silent")) > limit - CLOCK_SLACK_S


@tries("STALLED_SUBSCRIBER_S")
def test_a_subscriber_that_stops_reading_is_dropped(server, limit):
    flood = python("import time\nfor _ in range(64): print('x' * 500_000); time.sleep(0.05)\ntime.sleep(600)")
    remote, started = Remote(server, job(op("loud", flood))), time.monotonic()
    upgrade = ["Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"]
    upgrade += [f"Sec-WebSocket-Key: {'A' * 22}==", f"Authorization: Bearer {server.token}"]
    with Connection(server, request(f"GET {remote.path}/logs", None, *upgrade)) as subscriber:
        subscriber.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4_096)
        assert subscriber.socket.recv(12) == b"HTTP/1.1 101"
        ours = subscriber.socket.getsockname()
        while ours in [each.raddr for each in psutil.Process(server.pid).net_connections("tcp4")]:
            time.sleep(0.5)
    assert time.monotonic() - started > limit - CLOCK_SLACK_S
    assert remote.get()["status"] == "running"
