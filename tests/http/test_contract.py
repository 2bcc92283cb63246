"""The same calls give the same answers through Scheduler, AsyncScheduler, Client and AsyncClient."""

import itertools
import socket
import time

import msgspec
import pytest

from slotwise import Conflict, InvalidInput, NotFound, Policy, QueueFull, Usage
from tests.http.blocking import load, totals
from tests.support.server import eventually


@pytest.fixture
def scheduler(site, name):
    site.admin.register_resource(name, capacity=1, backend="llama", model=name, policy={"aging_weight": 0})
    return site.open()


def test_resources_are_registered_found_replaced_and_deleted(site, name):
    settings = {
        "capacity": 2,
        "backend": "llama",
        "model": name,
        "location": {"host": "rack 1"},
        "context_window": 4096,
        "max_output_tokens": 512,
        "max_queue": 7,
    }
    made = site.admin.register_resource(name, **settings, policy=Policy(interactive_boost=5))
    assert {field: getattr(made, field) for field in settings} == settings
    assert (made.policy.interactive_boost, made.policy.verification_boost) == (5, 200)
    reader = site.open()
    assert made in reader.list_resources()
    assert reader.resource_for({"provider": "llama", "id": name}) == made
    assert reader.resource_for({"provider": "other", "id": name}) is None
    assert site.admin.register_resource(made, capacity=3) == msgspec.structs.replace(made, capacity=3)

    held = reader.enqueue(made, agent="a").admitted
    with pytest.raises(Conflict, match="1 running"):
        site.admin.delete_resource(name)
    reader.release(held)
    site.admin.delete_resource(name)
    assert name not in [each.resource_id for each in reader.list_resources()]


def test_a_request_from_enqueue_to_history(scheduler, name):
    first = scheduler.enqueue(name, agent="a").admitted
    second = scheduler.enqueue(
        model={"provider": "llama", "id": name},
        logical_agent_id="b",
        mission_id="m",
        assignment_id="as",
        execution_id="e",
        estimated_input_tokens=30,
        max_output_tokens=12,
    )
    assert (first.slot, first.lease.owner_id) == (0, scheduler.owner_id)
    assert first.lease.is_active(first.lease.expires_at_ms - 1)
    assert not first.lease.is_active(first.lease.expires_at_ms)
    assert (second.status, second.position) == ("queued", 1)
    assert scheduler.admission_status(second.inference_request_id) == second
    running, queued = [each for each in scheduler.status().queue if each.resource_id == name]
    assert (running.state, running.fencing_token) == ("RUNNING", first.lease.fencing_token)
    assert (queued.mission_id, queued.assignment_id, queued.execution_id) == ("m", "as", "e")
    assert totals(scheduler, name).estimated_tokens_queued == 42
    assert scheduler.explain(second.inference_request_id).holders == [running]

    assert scheduler.renew(first).expires_at_ms >= first.lease.expires_at_ms
    assert scheduler.check(name, first.lease.fencing_token).status == "active"
    assert scheduler.verify_lease(name, first.lease.lease_id).lease.fencing_token == running.fencing_token
    assert scheduler.release(first, "FAILED", usage=Usage(3, 4), error_message="boom").status == "released"

    ended = scheduler.enqueue(name, agent="a", inference_request_id=first.inference_request_id)
    assert (ended.status, ended.state, ended.error_message) == ("terminal", "FAILED", "boom")
    assert ended.usage == Usage(3, 4)
    assert {scheduler.renew(first).status, scheduler.release(first).status} == {"not_found"}
    assert scheduler.check(name, first.lease.fencing_token).status == "stale"
    assert scheduler.verify_lease(name, first.lease.lease_id) is None
    successor = scheduler.admission_status(second.inference_request_id).admitted
    assert successor.lease.fencing_token > first.lease.fencing_token
    assert scheduler.admission_status("never-made").status == "unknown"


def test_priorities_order_the_queue_and_can_be_changed(scheduler, name):
    held = scheduler.enqueue(name, agent="holder").admitted
    for agent, urgency in {
        "low": {"base": -1},
        "raised": {},
        "plain": {},
        "interactive": {"priority": {"interactive": True}},
        "blocking": {"dependency": {"unblocks_count": 3}},
        "verifying": {"verification": True},
    }.items():
        scheduler.enqueue(name, agent=agent, inference_request_id=f"{name}-{agent}", **urgency)
    assert scheduler.reprioritize(f"{name}-raised", base=1, unblocks_count=99).position == 1
    assert scheduler.reprioritize(held.inference_request_id, base=1).status == "running"
    for agent in ("raised", "verifying", "blocking", "interactive", "plain", "low"):
        scheduler.release(held, usage={"input": 1})
        held = scheduler.admission_status(f"{name}-{agent}").admitted
    assert held.logical_agent_id == "low"
    assert totals(scheduler, name).total_input_tokens == 6


def test_owners(site, scheduler, name):
    assert scheduler.owner_id.startswith(socket.gethostname()[:100])
    stranger, reborn = site.open(), site.open(owner_id=scheduler.owner_id)
    held = scheduler.enqueue(name, agent="a").admitted
    request_id = held.inference_request_id
    assert stranger.admission_status(request_id).admitted.lease.lease_id == ""
    assert stranger.admission_status(request_id, owner_id=scheduler.owner_id).admitted == held
    assert stranger.cancel(request_id).status == "running"
    assert reborn.admission_status(request_id).admitted == held
    assert [reborn.cancel(request_id).status for _ in range(2)] == ["cancelled", "not_found"]


def test_the_constructor_options(site, name):
    policy = {
        "interactive_boost": 1,
        "verification_boost": 2,
        "dependency_weight": 3,
        "dependency_cap": 4,
        "aging_interval_ms": 500_000,
        "aging_weight": 6,
    }
    made = site.open(token=site.server and site.server.token, **policy).register_resource(name, capacity=1)
    assert {field: getattr(made.policy, field) for field in policy} == policy

    serials, now_ms = itertools.count(), time.time_ns() // 10**6 + 20_000
    scheduler = site.open(
        now=lambda: now_ms,
        request_id_factory=lambda: f"{name}-{next(serials)}",
        lease_id_factory=lambda: "my-lease",
        lease_duration_ms=60_000,
        queue_wait_timeout_ms=3_600_000,
    )
    held = scheduler.enqueue(name, agent="a").admitted
    assert (held.inference_request_id, held.lease.lease_id) == (f"{name}-0", "my-lease")
    assert held.lease.expires_at_ms - held.lease.acquired_at_ms == 60_000
    assert scheduler.renew(held).expires_at_ms == now_ms + 60_000
    assert scheduler.renew(held, now=now_ms + 5).expires_at_ms == now_ms + 60_005

    assert scheduler.recover().unchanged_running >= 1
    now_ms += 60_005
    report = scheduler.recover()
    assert [(each.inference_request_id, each.action) for each in report.actions] == [
        (f"{name}-0", "interrupted")
    ]
    assert (report.reconciled_requests, report.corrupt_resources) == (1, 0)
    with pytest.raises(TypeError, match="wait_poll_ms"):
        site.open(wait_poll_ms=5)


def test_the_default_policy_is_merged_or_replaced(site, name):
    site.admin.set_policy({"dependency_cap": 7})
    site.admin.set_policy(Policy(history=9))
    merged = site.admin.register_resource(name, capacity=1).policy
    site.admin.set_policy({}, replace=True)
    assert (merged.dependency_cap, merged.history) == (7, 9)
    assert site.admin.register_resource(name, capacity=1).policy.dependency_cap == 500


def test_acquire_and_admission_status_wait_for_a_release(site, scheduler, name):
    held = scheduler.acquire(name, agent="a").admitted
    acquiring = site.in_background(scheduler.acquire, name, agent="b")
    eventually(lambda: load(scheduler, name) == (1, 1))
    last = scheduler.enqueue(name, agent="c").inference_request_id
    assert scheduler.admission_status(last, wait_ms=10).position == 2
    asking = site.in_background(scheduler.admission_status, last, wait_ms=60_000)
    scheduler.release(held)
    assert scheduler.requeue(acquiring.result().admitted).status == "admitted"
    scheduler.cancel(acquiring.result().inference_request_id)
    assert asking.result().admitted.logical_agent_id == "c"


def test_a_wait_ends_by_timeout_cancel_or_signal(site, scheduler, name):
    scheduler.enqueue(name, agent="a")
    for timed_out in (
        scheduler.acquire(name, agent="b", queue_wait_timeout_ms=20),
        site.open(queue_wait_timeout_ms=20).acquire(name, agent="b"),
    ):
        assert timed_out.status == "queue_timeout"
        assert timed_out.waited_ms >= 20

    signal, abort = site.event()
    cancelled = site.in_background(scheduler.acquire, name, agent="b", inference_request_id=name)
    aborted = site.in_background(scheduler.acquire, name, agent="b", signal=signal)
    eventually(lambda: load(scheduler, name) == (1, 2))
    scheduler.cancel(name)
    abort()
    assert (cancelled.result().status, cancelled.result().reason) == ("cancelled", "cancelled")
    assert (aborted.result().status, aborted.result().reason) == ("cancelled", "aborted")
    assert scheduler.acquire(name, agent="b", signal=signal).reason == "aborted"
    eventually(lambda: load(scheduler, name) == (1, 0))


def test_a_bad_command_of_a_batch_fails_alone(scheduler, name):
    good = {"op": "enqueue", "resource_id": name, "logical_agent_id": "a"}
    results = scheduler.batch([good, good | {"resource_id": "nowhere"}, {"op": "acquire"}, good])
    assert [each["status"] for each in results] == ["admitted", "error", "error", "queued"]
    assert results[0]["admitted"]["lease"]["owner_id"] == scheduler.owner_id
    assert results[1]["error"]["code"] == "unknown_resource"


def test_refusals_are_typed_and_change_nothing(site, scheduler, name):
    site.admin.register_resource(name, capacity=1, max_queue=0)
    held = scheduler.enqueue(name, agent="a").admitted
    before = totals(scheduler, name)
    for kind, words, call in [
        (QueueFull, "max_queue", lambda: scheduler.enqueue(name, agent="a")),
        (QueueFull, "max_queue", lambda: scheduler.acquire(name, agent="a")),
        (NotFound, "nowhere", lambda: scheduler.enqueue("nowhere", agent="a")),
        (NotFound, "nowhere", lambda: scheduler.explain("nowhere")),
        (NotFound, "nowhere", lambda: site.admin.preempt("nowhere")),
        (InvalidInput, "logical_agent_id", lambda: scheduler.enqueue(name)),
        (
            InvalidInput,
            "did you mean preemptible",
            lambda: scheduler.enqueue(name, agent="a", preemtible=True),
        ),
        (InvalidInput, "200 bytes", lambda: scheduler.enqueue(name, agent="é" * 101)),
        (InvalidInput, "priority.base", lambda: scheduler.acquire(name, agent="a", base="high")),
        (InvalidInput, "state must be", lambda: scheduler.release(held, "DONE")),
        (InvalidInput, "wait_ms", lambda: scheduler.admission_status("x", wait_ms=-1)),
        (InvalidInput, "limit", lambda: scheduler.status(limit=-1)),
        (InvalidInput, "capacity", lambda: site.admin.register_resource(name, capacity=-1)),
        (InvalidInput, "valid Unicode", lambda: site.admin.delete_resource("\udcff")),
        (InvalidInput, "control characters", lambda: site.admin.delete_resource("a\nb")),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert totals(scheduler, name) == before


def test_ids_may_hold_any_printable_text(site):
    scheduler = site.open(owner_id=f"{site.kind} é&x=1+%20")
    for text in [
        "org/model:Q4",
        "/a//b/",
        ".",
        "..",
        "a/../b",
        " a b ",
        "café/模型",
        "%2F?#+;{}",
        "a/explain",
        "a/preempt",
    ]:
        assert site.admin.register_resource(text, capacity=1, policy={"history": 0}).resource_id == text
        held = scheduler.acquire(text, agent=text, inference_request_id=text).admitted
        assert (held.inference_request_id, held.resource_id, held.logical_agent_id) == (text,) * 3
        assert scheduler.admission_status(text, wait_ms=1).admitted == held
        assert scheduler.explain(text).request.resource_id == text
        assert site.admin.preempt(text) == 0
        assert scheduler.release(held).status == "released"
        site.admin.delete_resource(text)
