"""The checker passes a sound history, and catches each way of spoiling it by the rule that is meant to."""

import pytest

from tests.soak import checker, history
from tests.soak.evidence import Evidence
from tests.soak.history import Call, Recorder

LEASE_MS = 100


def call(at_ms, op, request_id, status=None, reply=None, **body):
    """It takes a millisecond. Without a `status`, its reply was lost."""
    body |= {"inference_request_id": request_id, "resource_id": "gpu"}
    return (
        Call(op, body, at_ms, {"status": status, **(reply or {})}, at_ms + 1)
        if status
        else Call(op, body, at_ms)
    )


def admit(at_ms, request_id, token, slot, op="acquire", acquired_ms=None, **body):
    acquired_ms = acquired_ms or at_ms
    lease = {"lease_id": f"l{token}", "fencing_token": token, "slot": slot}
    lease |= {"acquired_at_ms": acquired_ms, "expires_at_ms": acquired_ms + LEASE_MS}
    return call(at_ms, op, request_id, "admitted", {"admitted": {"lease": lease}}, **body)


def release(at_ms, request_id, token, status="released", reply=None):
    terms = {"lease_id": f"l{token}", "state": "COMPLETED", "usage": {"input": 7}}
    return call(at_ms, "release", request_id, status, reply, **terms)


def found(request_id, state="COMPLETED", reason=None, tokens=7):
    ending = {"reason": reason} if reason else {"usage": {"input": tokens}}
    return call(1000, "get", request_id, "terminal", {"state": state, **ending})


def answered(at_ms, op, reply, **body):
    return Call(op, body, at_ms, reply, at_ms + 1)


def status(at_ms, *holders, **totals):
    """`holders` are tokens with their slots."""
    running = {"state": "RUNNING", "resource_id": "gpu", "slots": 1}
    queue = [running | {"fencing_token": token, "slot": slot} for token, slot in holders]
    counts = {"completed_count": 2, "failed_count": 0, "cancelled_count": 1, "interrupted_count": 2}
    resource = {"resource_id": "gpu", "busy_slots": 0, "queue_depth": 0} | counts | totals
    return answered(at_ms, "status", {"queue": queue, "resources": [resource]})


def grants(**states):
    listed = [{"grant_id": grant_id, "state": state} for grant_id, state in states.items()]
    return answered(1000, "list_grants", {"grants": listed})


SOUND = {
    "a is admitted": admit(10, "a", token=1, slot=0),
    "b is admitted": admit(20, "b", token=2, slot=1, holder={"pid": 99}),
    "c waits": call(30, "enqueue", "c", "queued"),
    "d waits": call(32, "enqueue", "d", "queued"),
    "d is cancelled": call(34, "cancel", "d", "cancelled"),
    "f never arrives": call(36, "enqueue", "f"),
    "both hold": status(40, (1, 0), (2, 1)),
    "a renews": call(50, "renew", "a", "renewed", {"expires_at_ms": 150}, lease_id="l1"),
    "b is killed": answered(60, "kill", {}, pid=99),
    "c has b's slot": admit(70, "c", token=3, slot=1, op="get"),
    "c requeues unheard": call(80, "requeue", "c", lease_id="l3"),
    "c is back": admit(90, "c", token=4, slot=1, op="get"),
    "a is released": release(140, "a", token=1),
    "e has a's slot": admit(145, "e", token=5, slot=0),
    "e is released unheard": release(160, "e", token=5, status=None),
    "a job": answered(200, "submit_job", {"job_id": "j"}),
    "a grant": answered(200, "issue_grant", {"grant_id": "kept"}),
    "a revocation": answered(210, "revoke_grant", {"state": "revoked"}, grant_id="gone"),
    "a lost revocation": Call("revoke_grant", {"grant_id": "either"}, 220),
    "the end": status(999),
    "a is found": found("a"),
    "b is found": found("b", "INTERRUPTED", "holder_gone"),
    "c is found": found("c", "INTERRUPTED", "expired"),
    "d is found": found("d", "CANCELLED", "cancelled"),
    "e is found": found("e"),
    "f is not": call(1000, "get", "f", "unknown"),
    "jobs": answered(1000, "list_jobs", {"jobs": [{"job_id": "j", "status": "success"}]}),
    "grants": grants(kept="active", gone="revoked", either="active"),
}

# The rule, and the calls that replace those of the sound history or join them. None takes one away.
SPOILED = [
    ("no_call_is_refused", {"more": call(37, "enqueue", "f", "error")}),
    ("no_request_is_lost", {"f never arrives": call(36, "enqueue", "f", "queued")}),
    ("no_request_is_lost", {"more": call(33, "get", "c", "unknown")}),
    ("no_request_is_lost", {"more": release(300, "c", 4, "not_found", {"reason": "unknown_request"})}),
    ("endings_stay", {"a is found": found("a", "INTERRUPTED", "expired")}),
    ("endings_stay", {"a is found": found("a", tokens=8)}),
    ("endings_stay", {"more": release(142, "a", token=1)}),
    ("endings_stay", {"more": call(40, "get", "d", "queued")}),
    ("endings_have_a_cause", {"e is released unheard": None}),
    ("endings_have_a_cause", {"d is cancelled": None}),
    ("endings_have_a_cause", {"b is killed": answered(5, "kill", {}, pid=99)}),
    ("endings_have_a_cause", {"c is found": found("c", "CANCELLED", "waiter_gone")}),
    ("endings_have_a_cause", {"c is found": found("c", "CANCELLED", "queue_timeout")}),
    ("leases_last", {"both hold": status(40, (2, 1))}),
    ("leases_last", {"more": status(130, (4, 1))}),
    ("leases_last", {"more": call(45, "get", "a", "queued")}),
    ("leases_last", {"a is released": release(140, "a", 1, "not_found", {"reason": "expired"})}),
    ("an_attempt_is_admitted_once", {"c requeues unheard": None}),
    ("an_attempt_is_admitted_once", {"c requeues unheard": call(80, "requeue", "c", "not_found")}),
    ("a_slot_has_one_holder", {"e has a's slot": admit(130, "e", token=5, slot=0)}),
    ("a_slot_has_one_holder", {"c has b's slot": admit(55, "c", token=3, slot=1, op="get")}),
    ("a_slot_has_one_holder", {"both hold": status(40, (1, 0), (2, 0))}),
    ("holders_fit_the_capacity", {"e has a's slot": admit(145, "e", token=5, slot=2)}),
    ("holders_fit_the_capacity", {"both hold": status(40, (1, 0), (2, 1), (9, 2))}),
    ("tokens_rise", {"e has a's slot": admit(145, "e", token=4, slot=0)}),
    ("tokens_rise", {"e has a's slot": admit(145, "e", token=5, slot=0, acquired_ms=85)}),
    ("tokens_rise", {"e has a's slot": admit(145, "e", token=0, slot=0, acquired_ms=5)}),
    ("nothing_is_left_over", {"f is not": call(1000, "get", "f", "queued")}),
    ("nothing_is_left_over", {"the end": status(999, busy_slots=1)}),
    ("nothing_is_left_over", {"the end": status(999, queue_depth=1)}),
    ("nothing_is_left_over", {"the end": status(999, completed_count=3)}),
    ("no_job_is_lost", {"jobs": None}),
    (
        "no_job_is_lost",
        {"jobs": answered(1000, "list_jobs", {"jobs": [{"job_id": "j", "status": "running"}]})},
    ),
    ("no_grant_is_lost", {"grants": grants(gone="revoked", either="revoked")}),
    ("no_grant_is_lost", {"grants": grants(kept="active", gone="active", either="revoked")}),
]


def violations(calls):
    ordered = sorted(filter(None, calls.values()), key=lambda each: each.sent_ms)
    return checker.violations(Evidence(ordered, {"gpu": 2}))


def test_a_sound_history_passes():
    assert violations(SOUND) == []


def test_a_call_without_a_reply_may_have_gone_the_other_way():
    other_way = {
        "f is not": found("f", "INTERRUPTED", "unclaimed"),
        "e is found": found("e", "INTERRUPTED", "expired"),
        "grants": grants(kept="active", gone="revoked", either="revoked"),
        "the end": status(999, completed_count=1, interrupted_count=4),
    }
    assert violations(SOUND | other_way) == []


@pytest.mark.parametrize(("rule", "changes"), SPOILED, ids=[rule for rule, _ in SPOILED])
def test_a_spoiled_history_is_caught(rule, changes):
    assert rule in [violation.partition(":")[0] for violation in violations(SOUND | changes)]


def test_every_rule_is_tried():
    assert {rule for rule, _ in SPOILED} == {rule.__name__ for rule in checker.RULES}


def test_a_history_that_was_cut_off_keeps_the_calls_that_were_sent(tmp_path):
    recorder, path = Recorder(tmp_path / "client"), tmp_path / "client"
    batch = {"commands": [{"op": "enqueue"}, {"op": "cancel"}]}
    for _ in range(2):
        recorder.record("batch", batch, lambda: {"results": [{"status": "queued"}, {"status": "cancelled"}]})
    path.write_bytes(path.read_bytes()[:-5])
    assert [(each.op, each.status) for each in history.load(tmp_path)] == [
        ("enqueue", "queued"),
        ("cancel", "cancelled"),
        ("enqueue", None),
        ("cancel", None),
    ]
