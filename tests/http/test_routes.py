"""The routes as any HTTP client sees them on a real server, through the lane and through aiohttp."""

import contextlib
from unittest.mock import ANY

import pytest

from slotwise import Client, Scheduler, limits
from tests.http.blocking import load, totals
from tests.http.raw import ODD, Connection, exchange, post, request
from tests.support.server import Server, eventually


@pytest.fixture(params=[(), (ODD,)], ids=["lane", "aiohttp"])
def headers(request):
    return request.param


@pytest.fixture
def call(server, headers):
    def call(op, **body):
        data = request(f"GET /v1/admission/{op}", None, *headers) if "/" in op else post(op, body, *headers)
        answer = exchange(server, data)
        assert (answer.status, answer.from_lane) == (200, not headers), answer
        assert answer.headers["content-type"] == "application/json"
        return answer.json

    return call


def outcome(status, request_id, **fields):
    return {"status": status, "inference_request_id": request_id, **fields}


def test_every_admission_route_and_outcome(call, gpu):
    a, b, c, d = (f"{gpu}-{letter}" for letter in "abcd")
    ask = {"resource_id": gpu, "logical_agent_id": "indexer"}
    first = call("enqueue", **ask, inference_request_id=a)
    lease = first["admitted"]["lease"]
    terms = {"owner_id": "local", "lease_id": ANY, "fencing_token": ANY, "slot": 0, "acquired_at_ms": ANY}
    terms["expires_at_ms"] = lease["acquired_at_ms"] + 600_000
    assert first == outcome(
        "admitted", a, admitted={"inference_request_id": a, **ask, "slot": 0, "lease": terms}
    )
    mine = {"inference_request_id": a, "lease_id": lease["lease_id"]}
    assert call(f"requests/{a}") == call("acquire", **ask, inference_request_id=a) == first
    assert call("verify", resource_id=gpu, lease_id=lease["lease_id"]) == first
    assert call("renew", **mine) == outcome("renewed", a, expires_at_ms=ANY)
    assert call("watch", **mine, wait_ms=1) == outcome("active", a, expires_at_ms=ANY)
    assert call("check", resource_id=gpu, fencing_token=lease["fencing_token"]) == outcome("active", a)
    for op in ("renew", "release", "requeue"):
        assert call(op, **mine | {"lease_id": "guess"}) == outcome("not_found", a, reason="lease_mismatch")

    assert call("enqueue", **ask, inference_request_id=b) == outcome("queued", b, position=1)
    assert call("enqueue", **ask, inference_request_id=c) == outcome("queued", c, position=2)
    urgency = {"priority": {"base": 5, "interactive": True}, "dependency": {"unblocks_count": 1}}
    assert call("reprioritize", inference_request_id=c, **urgency) == outcome("queued", c, position=1)
    assert call("reprioritize", inference_request_id=a, **urgency) == outcome("running", a)
    assert call("reprioritize", inference_request_id=d, **urgency) == outcome("not_found", d)
    assert call(f"requests/{b}?wait_ms=1") == outcome("queued", b, position=2)
    assert call(f"requests/{d}?wait_ms=60000") == outcome("unknown", d)
    timed_out = call("acquire", **ask, inference_request_id=d, queue_wait_timeout_ms=1)
    assert timed_out == outcome("queue_timeout", d, waited_ms=ANY)

    assert call("cancel", inference_request_id=a, owner_id="other") == outcome("running", a)
    assert call("cancel", inference_request_id=b) == outcome("cancelled", b)
    assert call("cancel", inference_request_id=b) == outcome("not_found", b)
    assert call("release", **mine, usage={"input": 1, "output": 2}) == outcome("released", a)
    ended = outcome("terminal", a, state="COMPLETED", usage={"input": 1, "output": 2})
    for op in ("enqueue", "acquire"):
        assert call(op, **ask, inference_request_id=a) == ended
    assert call("watch", **mine) == outcome("stale", a, reason="released")
    assert call("check", resource_id=gpu, fencing_token=lease["fencing_token"]) == outcome("stale", None)

    commands = [{"op": "cancel", "inference_request_id": c}, {"op": "enqueue"}, {"op": "enqueue", **ask}]
    results = call("batch", commands=commands)["results"]
    assert [each["status"] for each in results] == ["cancelled", "error", "admitted"]
    counts = dict.fromkeys(("scanned_resources", "reconciled_requests", "unchanged_running"), ANY)
    assert call("recover") == {**counts, "corrupt_resources": 0, "actions": ANY}


def test_resource_and_status_routes(server, name):
    path = f"/v1/resources/org/{name}"
    settings = {"capacity": 1, "backend": "b", "model": name, "location": "here", "state": "unavailable"}
    assert server.request("PUT", path, settings, token=None).status == 401
    made = server.request("PUT", path, settings).json
    assert made.items() >= {"resource_id": f"org/{name}", **settings, "max_queue": 100_000}.items()
    assert server.request("GET", path, token=None).json == made
    assert made in server.request("GET", "/v1/resources", token=None).json["resources"]
    assert server.request("POST", f"{path}/preempt").json == {"resource_id": f"org/{name}", "asked": 0}

    ask = {
        "model": {"provider": "b", "id": name},
        "logical_agent_id": "a",
        "inference_request_id": f"x/{name}",
    }
    assert server.request("POST", "/v1/admission/enqueue", ask).json["status"] == "queued"
    assert server.request("GET", f"/v1/admission/requests/x/{name}").json["position"] == 1
    assert "unavailable" in server.request("GET", f"/v1/admission/requests/x/{name}/explain").json["summary"]
    status = server.request("GET", "/v1/status").json
    assert status.keys() == {"resources", "queue", "aggregate", "observed_at_ms"}
    assert status["aggregate"]["queue_depth"] == sum(each["queue_depth"] for each in status["resources"])
    [waiter] = [each for each in status["queue"] if each["resource_id"] == f"org/{name}"]
    assert (waiter["state"], waiter["position"]) == ("QUEUED", 1)
    assert waiter["effective_priority"] == sum(waiter["priority_parts"].values())

    assert server.request("DELETE", path).status == 409
    server.request("POST", "/v1/admission/cancel", {"inference_request_id": f"x/{name}"})
    assert [server.request(method, path).status for method in ("DELETE", "DELETE", "GET")] == [200, 404, 404]
    for body, word in [
        ({}, "capacity"),
        ({"capacity": 1, "colour": 2}, "colour"),
        ({"capacity": "1"}, "capacity"),
    ]:
        refused = server.request("PUT", path, body)
        assert (refused.status, word in refused.json["error"]["message"]) == (400, True)


def test_a_refusal_names_its_cause_and_changes_nothing(server, admin, name, headers):
    admin.register_resource(name, capacity=1, max_queue=1)
    ask = {"resource_id": name, "logical_agent_id": "a"}
    admin.batch([ask | {"op": "enqueue"}] * 2)
    before = totals(admin, name)
    for op, body, status, code, words in [
        ("enqueue", b'{"resource_id": ', 400, "invalid_json", "not valid JSON"),
        ("enqueue", [ask], 400, "invalid_json", "object"),
        ("enqueue", b"[" * 5000, 400, "invalid_json", "JSON"),
        ("enqueue", {"resource_id": name}, 400, "missing_field", "logical_agent_id"),
        ("enqueue", ask | {"priorty": {}}, 400, "unknown_field", "did you mean priority"),
        ("enqueue", ask | {"priority": {"base": 1.5}}, 400, "invalid_field", "priority.base"),
        ("enqueue", ask | {"slots": 2}, 400, "too_many_slots", "only 1"),
        ("acquire", ask | {"holder": {"pid": 1}}, 400, "invalid_field", "holder.host"),
        ("acquire", ask | {"resource_id": "nowhere"}, 404, "unknown_resource", "nowhere"),
        ("enqueue", ask, 429, "queue_full", "max_queue of 1"),
        ("acquire", ask, 429, "queue_full", "max_queue of 1"),
        ("release", {"inference_request_id": "x"}, 400, "missing_field", "lease_id"),
        ("enqueue", ask | {"mission_id": "m" * limits.COMMAND_BYTES}, 413, "too_large", "64.0 KiB"),
        ("batch", {"commands": [{}] * (limits.BATCH_COMMANDS + 1)}, 413, "too_large", "10000"),
    ]:
        answer = exchange(server, post(op, body, *headers))
        assert (answer.status, answer.json) == (
            status,
            {"error": {"code": code, "message": ANY, "type": ANY}},
        )
        assert words in answer.json["error"]["message"]
        assert answer.headers.get("retry-after") == ("1" if status == 429 else None)
    assert totals(admin, name) == before


def test_a_waiter_leaves_with_its_connection_and_an_enqueued_request_stays(server, admin, gpu, call, headers):
    ask = {"resource_id": gpu, "logical_agent_id": "a"}
    call("enqueue", **ask)
    call("enqueue", **ask, inference_request_id=f"{gpu}-stays")
    with contextlib.ExitStack() as stack:
        for request_id in (f"{gpu}-stays", f"{gpu}-leaves"):
            stack.enter_context(
                Connection(server, post("acquire", ask | {"inference_request_id": request_id}, *headers))
            )
        eventually(lambda: load(admin, gpu) == (1, 2))
    eventually(lambda: load(admin, gpu) == (1, 1))
    assert call(f"requests/{gpu}-leaves")["reason"] == "waiter_gone"
    assert call(f"requests/{gpu}-stays")["position"] == 1


def test_a_revocation_ends_a_wait(server, admin, gpu, headers):
    admin.enqueue(gpu, agent="holder")
    grant = server.grant("admission")
    ask = post(
        "acquire", {"resource_id": gpu, "logical_agent_id": "a"}, f"X-Api-Key: {grant['token']}", *headers
    )
    with Connection(server, ask) as connection:
        eventually(lambda: load(admin, gpu) == (1, 1))
        server.request("POST", f"/v1/grants/{grant['grant_id']}/revoke")
        answer = connection.answer()
        assert (answer.status, answer.json["error"]["code"]) == (401, "grant_revoked")
        assert answer.from_lane == (not headers)
        connection.socket.sendall(ask)
        assert connection.answer().status == 401
    assert load(admin, gpu) == (1, 0)


def test_sigterm_ends_a_wait_with_a_reply(tmp_path):
    with Server(tmp_path, "[resources.gpu]\ncapacity = 0") as server, Client(server.url, token="") as client:
        ask = post("acquire", {"resource_id": "gpu", "logical_agent_id": "a"})
        with Connection(server, ask) as first, Connection(server, ask * 2) as second:
            eventually(lambda: load(client, "gpu") == (0, 2))
            assert server.stop() == 0
            for answer in (first.answer(), second.answer()):
                assert (answer.status, answer.json["error"]["code"], answer.from_lane) == (
                    503,
                    "stopping",
                    True,
                )
    assert "Traceback" not in server.log
    with Scheduler(server.data_dir) as scheduler:
        assert load(scheduler, "gpu") == (0, 0)


def test_resources_come_in_pages(tmp_path):
    config = "".join(f"[resources.{name}]\ncapacity = 1\n" for name in "cab")
    with Server(tmp_path, config) as server:
        first = server.request("GET", "/v1/resources?limit=2").json
        last = server.request("GET", f"/v1/resources?limit=2&after={first['next']}").json
    assert [each["resource_id"] for each in first["resources"] + last["resources"]] == ["a", "b", "c"]
    assert "next" not in last
