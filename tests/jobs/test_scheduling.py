"""Jobs joined to the scheduler: keys, model calls, the boost, leases and GPU reservations."""

import pytest

from slotwise import Job
from tests.support.fake_runner import text
from tests.support.jobs import FOREVER, Remote, by_id, chat, job, op, python, statuses
from tests.support.server import eventually

CALL = """
import json, os, sys, urllib.request as web
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
web.urlopen(web.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)).read()
"""


@pytest.fixture
def server(job_server):
    return job_server


def requests(server, resource_id, state):
    queue = server.request("GET", "/v1/status").json["queue"]
    return [each for each in queue if (each["resource_id"], each["state"].lower()) == (resource_id, state)]


def prompts(server, *wanted):
    asked = (
        event["body"]["messages"][0]["content"]
        for event in server.fake.requests()
        if "messages" in event["body"]
    )
    return [prompt for prompt in asked if prompt in wanted]


@pytest.mark.parametrize("kind", ["script", "chat"])
def test_the_call_that_five_ops_wait_on_goes_before_an_older_one(server, kind):
    def caller(name):
        return op(name, python(CALL, name)) if kind == "script" else chat(name, model="m", prompt=name)

    holder = Remote(server, job(op("holder", FOREVER, lease="m")))
    holder.until("holder", "running")
    older = Remote(server, job(caller(lonely := f"lonely-{kind}")))
    eventually(lambda: len(requests(server, "m", "queued")) == 1)
    waiters = (op(f"waiter{n}", depends_on=f"awaited-{kind}") for n in range(5))
    newer = Remote(server, job(caller(awaited := f"awaited-{kind}"), *waiters))
    eventually(lambda: len(requests(server, "m", "queued")) == 2)
    holder.post("/stop")
    assert (older.ended()["status"], newer.ended()["status"]) == ("success", "success")
    assert prompts(server, lonely, awaited) == [awaited, lonely]


def test_an_ops_key_is_for_inference_only_and_ends_with_the_op_or_its_parent(server):
    submitter = server.grant("job:run:process", "inference")
    tell = op("a", "echo $OPENAI_API_KEY $OPENAI_BASE_URL; sleep 600")
    remote = Remote(server, job(tell, {**tell, "id": "b"}), submitter["token"])
    (key, base_url), (other, _) = (eventually(lambda n=name: remote.output(n))[0].split() for name in "ab")

    def status(path, token):
        return server.request("GET", path, token=token).status

    assert (base_url, status("/v1/models", key), status("/v1/jobs", key)) == (f"{server.url}/v1", 200, 403)
    remote.post("/ops/a/stop")
    assert (status("/v1/models", key), status("/v1/models", other)) == (401, 200)
    server.request("POST", f"/v1/grants/{submitter['grant_id']}/revoke")
    assert status("/v1/models", other) == 401
    assert server.request("DELETE", remote.path).status == 200


def test_a_grant_without_inference_gives_its_ops_no_key(server):
    remote = Remote(
        server, job(op("a", "echo ${OPENAI_API_KEY-none}")), server.grant("job:run:process")["token"]
    )
    remote.ended()
    assert remote.output("a") == ["none"]


def test_chat_lists_its_replies_in_input_order_and_names_a_failure(server):
    ops = by_id(
        Remote(
            server,
            job(
                op("sizes", "printf '3\\n1\\n2\\n'", results={"n": ".+"}),
                chat("map", model="m", prompt="p", for_each="%%ops.sizes.results.n%%", max_tokens="%%item%%"),
                op("last", ["echo", "%%ops.map.results.text.2%%"], results={"said": ".+"}),
                chat("unknown", model="absent", prompt="p"),
            ),
        ).ended()
    )
    assert ops["map"]["results"] == {"text": [text(3), text(1), text(2)]}
    assert ops["last"]["results"] == {"said": [text(2)]}
    assert ops["unknown"]["status"] == "failed" and "absent" in ops["unknown"]["error"]


def test_stopping_a_chat_frees_its_slot(server):
    remote = Remote(server, job(chat("a", model="m", prompt="held", fake={"hold_after": 1})))
    eventually(lambda: prompts(server, "held"))
    assert statuses(remote.post("/stop").json) == {"a": "stopped"}
    assert Remote(server, job(chat("a", model="m", prompt="next"))).ended()["status"] == "success"


def test_ops_with_a_lease_take_turns(server):
    alone = "mkdir turn && sleep 0.02 && rmdir turn"
    view = Remote(server, job(*(op(f"op{n}", alone, lease="gpu0") for n in range(4)))).ended()
    assert list(statuses(view).values()) == ["success"] * 4


def test_a_lease_on_an_unknown_resource_fails_its_op(server):
    assert "no resource 'absent'" in by_id(Remote(server, job(op("a", lease="absent"))).ended())["a"]["error"]


def test_an_op_that_loses_its_lease_fails_and_one_stopped_in_the_queue_leaves_it(server):
    first = Remote(server, job(op("a", FOREVER, lease="gpu0")))
    first.until("a", "running")
    second = Remote(server, job(op("a", lease="gpu0")))
    eventually(lambda: requests(server, "gpu0", "queued"))
    second.post("/stop")
    eventually(lambda: not requests(server, "gpu0", "queued"))
    (holder,) = requests(server, "gpu0", "running")
    server.request("POST", "/v1/admission/cancel", {"inference_request_id": holder["inference_request_id"]})
    assert "lost its lease" in by_id(first.ended())["a"]["error"]


def test_an_op_with_a_whole_device_keeps_the_next_waiting(server):
    remote = Remote(server, job(op("a", "echo ${CUDA_VISIBLE_DEVICES+set}; sleep 600", gpu=True)))
    assert eventually(lambda: remote.output("a")) == ["set"]
    waiting = Remote(server, job(op("b", gpu=True, required_vram=0.01), op("no-gpu")))
    waiting.until("no-gpu", "success")
    assert waiting.get("/ops/b")["status"] == "starting"
    remote.post("/stop")
    assert waiting.ended()["status"] == "success"


def test_a_job_in_a_program_calls_a_server_and_leases_from_a_ledger(server):
    definition = job(chat("a", model="m", prompt="p", max_tokens=2, lease="gpu0"))
    view = Job(definition, data_dir=server.data_dir, base_url=server.url).run()
    assert by_id(view)["a"]["results"] == {"text": [text(2)]}
    assert server.request("GET", f"/v1/jobs/{view['job_id']}").json["status"] == "success"
