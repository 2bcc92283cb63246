"""Admission commands, one to a line: `CALLER OP JSON`, or `tick MS`.

Each is answered or refused by name, a refusal changes nothing, and replicas come to the same state.
"""

import orjson

from slotwise import limits
from slotwise.core.caller import ANONYMOUS, EMBEDDED, Caller
from slotwise.errors import InvalidInput, SlotwiseError
from tests.fuzz.replica import Replica

CALLERS = {
    "operator": EMBEDDED,
    "tenant": Caller("t", "agent:s", "s", "g", resources=["gpu"], default_priority="batch", max_priority=150),
}
ASK = '"resource_id":"gpu","logical_agent_id":"a"'
SCRIPTS = [
    f"""
    operator put_resource {{"resource_id":"gpu","capacity":2,"max_queue":4,"policy":{{"history":2}}}}
    operator put_resource {{"resource_id":"old","capacity":1,"backend":"b","model":"m","location":{{"a":1}}}}
    operator set_policy {{"aging_interval_ms":7,"aging_weight":3,"dependency_weight":9,"dependency_cap":99}}
    anyone enqueue {{"model":{{"provider":"b","id":"m"}},"logical_agent_id":"a","lease_duration_ms":5}}
    anyone enqueue {{{ASK},"inference_request_id":"a","preemptible":true,"slots":2,"mission_id":"m"}}
    tenant enqueue {{{ASK},"inference_request_id":"b","queue_wait_timeout_ms":90000,"lease_id":"mine"}}
    anyone acquire {{{ASK},"inference_request_id":"c","priority":{{"base":-5,"interactive":true}}}}
    tick 10
    anyone renew {{"inference_request_id":"a","lease_id":"L1","preempt_cost":4,"now_ms":1800000000020}}
    anyone requeue {{"inference_request_id":"a","lease_id":"L1"}}
    anyone release {{"inference_request_id":"c","lease_id":"L2","usage":{{"input":3}},"error_message":"é"}}
    operator delete_resource {{"resource_id":"old"}}
    operator put_resource {{"resource_id":"fair","capacity":1,"fairness":"tokens","weights":{{"a":0.5}}}}
    anyone enqueue {{"resource_id":"fair","logical_agent_id":"a","estimated_input_tokens":70}}
    anyone enqueue {{"resource_id":"fair","logical_agent_id":"b","holder":{{"host":"here","pid":9}}}}
    tenant enqueue {{{ASK},"inference_request_id":"d","dependency":{{"unblocks_count":2}}}}
    """,
    f"""
    operator put_resource {{"resource_id":"gpu","capacity":2,"reserved_slots":1,"max_per_agent":1}}
    anyone batch {{"commands":[{{"op":"enqueue",{ASK},"inference_request_id":"a","preemptible":true}},1]}}
    tenant enqueue {{{ASK},"inference_request_id":"a","max_output_tokens":9}}
    tenant reprioritize {{"inference_request_id":"a","priority":{{"verification":true}}}}
    tenant get {{"inference_request_id":"a","wait_ms":5}}
    anyone watch {{"inference_request_id":"a","lease_id":"L0","wait_ms":5,"ignore_yield":false}}
    operator preempt {{"resource_id":"gpu"}}
    tenant explain {{"inference_request_id":"a"}}
    anyone check {{"resource_id":"gpu","fencing_token":1800000000000000}}
    anyone verify {{"resource_id":"gpu","lease_id":"L0","owner_id":"local"}}
    tick 6000
    anyone timeline {{"since_ms":0}}
    tenant cancel {{"inference_request_id":"a"}}
    operator recover {{"now_ms":1800000900000}}
    anyone status {{"limit":3}}
    """,
]
EXAMPLES = ["\n".join(map(str.strip, script.strip().splitlines())).encode() for script in SCRIPTS]


def run(replica, line):
    who, _, rest = line.partition(" ")
    if who == "tick" and rest.isascii() and rest.isdigit():
        replica.now_ms += min(int(rest[:20]), limits.DURATION_MS)
        return replica.decide()
    op, _, text = rest.partition(" ")
    try:
        body = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    position = replica.machine.position
    try:
        result = replica.ask(op, body if isinstance(body, dict) else {}, CALLERS.get(who, ANONYMOUS))
    except InvalidInput as refusal:
        result = refusal
    if isinstance(result, SlotwiseError):
        assert result.status < 500 and replica.machine.position == position, line
        result = result.to_wire()
    return orjson.dumps(result)


def play(data):
    writer = Replica()
    for line in data.decode(errors="replace").split("\n"):
        run(writer, line)
    return writer


def check(data):
    writer = play(data)
    follower, latecomer = Replica(key=1), Replica(writer.entries, key=1)
    follower.follow(writer.entries)
    follower.now_ms = latecomer.now_ms = writer.now_ms
    assert by_request(writer) == by_request(follower) == by_request(latecomer)


def by_request(replica):
    """A timeline's spans are in no order."""
    status, timeline, resources = replica.picture()
    return status, sorted(map(orjson.dumps, timeline["spans"])), resources
