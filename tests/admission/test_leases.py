"""What a lease promises, and every outcome of every call."""

import itertools
from types import MappingProxyType

import pytest
from msgspec.structs import replace

from slotwise import Conflict, NotFound, Usage
from tests.support.scheduling import START_MS, ending, finish, put, queued, running


def with_lease(admitted, **changes):
    return replace(admitted, lease=replace(admitted.lease, **changes))


def test_a_lease_is_active_until_the_millisecond_it_expires(scheduler, clock):
    admitted = put(scheduler, "r1", agent="indexer").admitted
    lease = admitted.lease
    assert (admitted.resource_id, admitted.logical_agent_id, admitted.slot) == ("gpu", "indexer", 0)
    assert (lease.owner_id, lease.acquired_at_ms, lease.expires_at_ms) == ("me", START_MS, START_MS + 600_000)
    put(scheduler, "r2")

    clock.advance(599_999)
    assert lease.is_active(clock())
    assert scheduler.check("gpu", lease.fencing_token).status == "active"
    clock.advance(1)
    assert not lease.is_active(clock())
    assert scheduler.check("gpu", lease.fencing_token).status == "stale"
    assert ending(scheduler, "r1") == ("INTERRUPTED", "expired")
    assert running(scheduler) == ["r2"]
    for outcome in (scheduler.renew(admitted), scheduler.release(admitted), scheduler.requeue(admitted)):
        assert (outcome.status, outcome.reason, outcome.inference_request_id) == (
            "not_found",
            "expired",
            "r1",
        )
    assert scheduler.status().aggregate.completed_count == 0


def test_renewal_runs_from_now_and_keeps_the_slot_and_token(scheduler, clock):
    admitted = put(scheduler, "r1", lease_duration_ms=50_000).admitted
    clock.advance(49_999)
    outcome = scheduler.renew(admitted)
    assert (outcome.status, outcome.expires_at_ms) == ("renewed", clock() + 50_000)
    clock.advance(49_999)
    assert scheduler.admission_status("r1").admitted == with_lease(
        admitted, expires_at_ms=outcome.expires_at_ms
    )
    assert scheduler.renew(admitted, now=clock() + 1).reason == "expired"
    assert scheduler.status().observed_at_ms == clock()


def test_a_lease_is_refused_with_the_reason(scheduler):
    admitted = put(scheduler, "r1").admitted
    put(scheduler, "r2")
    wrong = {
        "lease_mismatch": with_lease(admitted, lease_id="guess"),
        "not_owner": with_lease(admitted, owner_id="other"),
        "not_running": replace(admitted, inference_request_id="r2"),
        "unknown_request": replace(admitted, inference_request_id="r3"),
    }
    for reason, forged in wrong.items():
        for call in (scheduler.renew, scheduler.release, scheduler.requeue):
            outcome = call(forged)
            assert (outcome.status, outcome.reason) == ("not_found", reason)
    assert scheduler.release(admitted).status == "released"
    assert scheduler.release(admitted).reason == "released"


def test_only_the_owner_is_shown_the_lease_id(scheduler, open_scheduler):
    lease_id = put(scheduler, "r1").admitted.lease.lease_id
    assert len(bytes.fromhex(lease_id)) == 16
    other = open_scheduler(owner_id="other")
    seen = other.admission_status("r1"), put(other, "r1"), other.status(), other.explain("r1")
    assert seen[0].status == seen[1].status == "admitted"
    assert lease_id not in repr(seen)
    assert other.verify_lease("gpu", lease_id).inference_request_id == "r1"
    assert other.verify_lease("gpu", lease_id, owner_id="other") is None
    assert other.verify_lease("gpu", "guess") is None


def test_the_same_owner_reclaims_its_requests_after_a_restart(scheduler, open_scheduler):
    admitted = put(scheduler, "r1").admitted
    for id, base in (("low", -1), ("high", 1), ("mid", 0)):
        put(scheduler, id, base=base)
    scheduler.close()
    again = open_scheduler()
    assert again.admission_status("r1").admitted == admitted
    assert queued(again) == ["high", "mid", "low"]
    assert again.release(admitted).status == "released"


def test_a_slot_is_the_lowest_free_and_never_moves(scheduler):
    scheduler.register_resource("gpu", capacity=4)
    held = [put(scheduler, f"r{slot}").admitted for slot in range(4)]
    assert [each.slot for each in held] == [0, 1, 2, 3]
    scheduler.release(held[2])
    scheduler.release(held[0])
    assert [each.slot for each in scheduler.status().queue] == [1, 3]
    wide = put(scheduler, "wide", slots=2).admitted
    assert (wide.slot, wide.lease.slots) == (0, (0, 2))
    tokens = [each.lease.fencing_token for each in [*held, wide]]
    assert tokens == sorted(set(tokens))
    assert tokens[-1] < 2**53


def test_a_request_for_several_slots_is_not_starved_by_those_behind_it(scheduler, clock):
    scheduler.register_resource("gpu", capacity=2)
    put(scheduler, "holder")
    put(scheduler, "wide", slots=2)
    clock.advance(1)
    assert put(scheduler, "narrow").position == 2
    finish(scheduler, "holder")
    assert (running(scheduler), queued(scheduler)) == (["wide"], ["narrow"])


def test_a_request_wider_than_a_lowered_capacity_holds_nobody_back(scheduler):
    scheduler.register_resource("gpu", capacity=2, state="unavailable")
    put(scheduler, "wide", slots=2, base=9)
    put(scheduler, "narrow")
    scheduler.register_resource("gpu", capacity=1)
    assert (running(scheduler), queued(scheduler)) == (["narrow"], ["wide"])


def test_an_unclaimed_turn_lasts_for_the_claim_window(scheduler, open_scheduler, clock):
    for id in ("r1", "r2", "r3"):
        put(scheduler, id)
    finish(scheduler, "r1")
    clock.advance(9_999)
    assert open_scheduler(owner_id="other").admission_status("r2").admitted.lease.expires_at_ms == clock() + 1
    clock.advance(1)
    assert ending(scheduler, "r2") == ("INTERRUPTED", "unclaimed")
    clock.advance(9_999)
    assert scheduler.admission_status("r3").admitted.lease.expires_at_ms == clock() + 600_000


def test_enqueueing_a_known_id_changes_nothing(scheduler, clock):
    first, second = put(scheduler, "r1"), put(scheduler, "r2")
    assert (second.status, second.position) == ("queued", 1)
    clock.advance(5)
    before, position = scheduler.status(), scheduler.store.machine.position
    assert (put(scheduler, "r1", base=9), put(scheduler, "r2", base=9)) == (first, second)
    assert (scheduler.status(), scheduler.store.machine.position) == (before, position)


@pytest.mark.parametrize("state", ["COMPLETED", "FAILED", "CANCELLED", "INTERRUPTED"])
@pytest.mark.parametrize("usage", [Usage(3, 4), MappingProxyType({"input": 3, "output": 4})])
def test_a_release_is_remembered_with_its_state(scheduler, state, usage):
    scheduler.release(put(scheduler, "r1").admitted, state, usage=usage, error_message="why")
    outcome = put(scheduler, "r1")
    assert (outcome.status, outcome.state) == ("terminal", state)
    assert (outcome.usage, outcome.error_message) == (Usage(3, 4), "why")
    assert scheduler.acquire("gpu", agent="a", inference_request_id="r1") == outcome
    assert getattr(scheduler.status().aggregate, f"{state.lower()}_count") == 1


def test_history_keeps_a_thousand_endings_per_resource(scheduler, open_scheduler):
    scheduler.register_resource("cpu", capacity=1)
    scheduler.release(put(scheduler, "elsewhere", "cpu").admitted)
    commands = []
    for number in range(1_001):
        named = {"inference_request_id": f"r{number}"}
        commands += [
            {"op": "enqueue", "resource_id": "gpu", "logical_agent_id": "a"} | named,
            {"op": "cancel"} | named,
        ]
    scheduler.batch(commands)
    for each in (scheduler, open_scheduler()):
        statuses = [each.admission_status(id).status for id in ("r0", "r1", "elsewhere")]
        assert statuses == ["unknown", "terminal", "terminal"]
    assert put(scheduler, "r0").status == "admitted"


def test_raising_capacity_admits_and_lowering_it_takes_nothing_away(scheduler):
    for id in "abcd":
        put(scheduler, id)
    scheduler.register_resource("gpu", capacity=3)
    assert running(scheduler) == ["a", "b", "c"]
    scheduler.register_resource("gpu", capacity=1)
    totals = scheduler.status().aggregate
    assert (totals.busy_slots, totals.idle_slots) == (3, 0)
    finish(scheduler, "a")
    finish(scheduler, "b")
    assert running(scheduler) == ["c"]
    finish(scheduler, "c")
    assert scheduler.admission_status("d").admitted.slot == 0


def test_an_unavailable_resource_queues_and_admits_nothing(scheduler):
    put(scheduler, "r1")
    scheduler.register_resource("gpu", capacity=2, state="unavailable")
    assert put(scheduler, "r2", interactive=True).status == "queued"
    finish(scheduler, "r1")
    assert running(scheduler) == []
    scheduler.register_resource("gpu", capacity=2)
    assert running(scheduler) == ["r2"]


def commits(scheduler):
    return scheduler.store.directory.environment.env.info()["last_txnid"]


def test_a_release_and_the_admissions_it_causes_are_one_commit(scheduler):
    scheduler.register_resource("gpu", capacity=2)
    wide = put(scheduler, "wide", slots=2).admitted
    put(scheduler, "a")
    put(scheduler, "b")
    before = commits(scheduler)
    scheduler.release(wide)
    assert (running(scheduler), commits(scheduler)) == (["a", "b"], before + 1)


def test_a_batch_is_one_commit_in_which_a_bad_command_fails_alone(scheduler):
    request = {"op": "enqueue", "resource_id": "gpu", "logical_agent_id": "a"}
    before = commits(scheduler)
    results = scheduler.batch(
        [
            request | {"inference_request_id": "r1"},
            request | {"resource_id": "nowhere"},
            {"op": "acquire"},
            7,
            request | {"inference_request_id": "r2"},
            {"op": "cancel", "inference_request_id": "r1"},
            {"op": "get", "inference_request_id": "r2"},
        ]
    )
    statuses = ["admitted", "error", "error", "error", "queued", "cancelled", "admitted"]
    assert [each["status"] for each in results] == statuses
    assert results[1]["error"]["code"] == "unknown_resource"
    assert commits(scheduler) == before + 1


def test_cancel_spares_only_another_owners_running_request(scheduler, open_scheduler):
    other = open_scheduler(owner_id="other")
    for id in ("r1", "r2", "r3"):
        put(scheduler, id)
    assert [other.cancel(id).status for id in ("r1", "r2", "r2", "r9")] == [
        "running",
        "cancelled",
        "not_found",
        "not_found",
    ]
    assert running(scheduler) == ["r1"]
    assert scheduler.cancel("r1").status == "cancelled"
    assert ending(scheduler, "r1") == ending(scheduler, "r2") == ("CANCELLED", "cancelled")
    assert running(scheduler) == ["r3"]


def test_reprioritize_keeps_the_age_and_what_it_does_not_name(scheduler, clock):
    put(scheduler, "r1")
    put(scheduler, "r2", base=5)
    clock.advance(3_000)
    put(scheduler, "r3", base=50)
    outcome = scheduler.reprioritize("r2", unblocks_count=1)
    assert (outcome.status, outcome.position) == ("queued", 1)
    assert scheduler.explain("r2").request.effective_priority == 5 + 50 + 3
    assert [scheduler.reprioritize(id, base=1).status for id in ("r1", "r9")] == ["running", "not_found"]


def test_a_queue_timeout_ends_an_enqueued_request_before_it_can_take_a_slot(scheduler, clock):
    put(scheduler, "r1", lease_duration_ms=60_000)
    put(scheduler, "r2", queue_wait_timeout_ms=60_000)
    put(scheduler, "r3")
    clock.advance(60_000)
    assert ending(scheduler, "r2") == ("CANCELLED", "queue_timeout")
    assert running(scheduler) == ["r3"]


def test_recover_interrupts_what_has_expired_and_completes_nothing(scheduler, clock):
    scheduler.register_resource("gpu", capacity=2)
    put(scheduler, "short", lease_duration_ms=60_000)
    put(scheduler, "long")
    put(scheduler, "next")
    assert scheduler.recover().reconciled_requests == 0
    report = scheduler.recover(now=clock() + 60_000)
    assert (report.scanned_resources, report.reconciled_requests) == (1, 1)
    assert (report.unchanged_running, report.corrupt_resources) == (1, 0)
    assert [(each.inference_request_id, each.action) for each in report.actions] == [("short", "interrupted")]
    assert running(scheduler) == ["long", "next"]


def test_status_counts_waits_runs_tokens_and_idle_time(scheduler, clock):
    scheduler.register_resource("cpu", capacity=3)
    put(scheduler, "r1")
    put(scheduler, "r2", estimated_input_tokens=10, max_output_tokens=5, lease_duration_ms=60_000)
    put(scheduler, "r3", estimated_input_tokens=100, mission_id="m", assignment_id="s", execution_id="e")
    clock.advance(700)
    finish(scheduler, "r1", usage=Usage(8, 2))
    scheduler.admission_status("r2")
    status = scheduler.status()
    cpu, gpu = status.resources
    assert (cpu.resource_id, cpu.idle_slots, status.aggregate.capacity) == ("cpu", 3, 4)
    assert (gpu.busy_slots, gpu.queue_depth, gpu.max_queue_depth, gpu.admitted_count) == (1, 1, 2, 2)
    assert (gpu.total_wait_ms, gpu.total_run_ms, gpu.total_input_tokens, gpu.total_output_tokens) == (
        700,
        700,
        8,
        2,
    )
    assert (gpu.estimated_tokens_running, gpu.estimated_tokens_queued, gpu.avoidable_idle_ms) == (15, 100, 0)
    assert [(each.state, each.position) for each in status.queue] == [("RUNNING", None), ("QUEUED", 1)]
    assert (status.queue[1].mission_id, status.queue[1].assignment_id, status.queue[1].execution_id) == (
        "m",
        "s",
        "e",
    )
    assert scheduler.status(limit=0).queue == []

    clock.advance(60_250)
    totals = scheduler.status().aggregate
    assert (totals.expired_count, totals.avoidable_idle_ms) == (1, 250)


def test_a_resource_is_deleted_only_when_unused_and_comes_back_empty(scheduler):
    first = put(scheduler, "r1").admitted
    with pytest.raises(Conflict, match="1 running and 0 queued"):
        scheduler.delete_resource("gpu")
    scheduler.release(first)
    scheduler.delete_resource("gpu")
    assert scheduler.list_resources() == []
    with pytest.raises(NotFound, match="gpu"):
        scheduler.delete_resource("gpu")
    scheduler.register_resource("gpu", capacity=1)
    assert scheduler.status().aggregate.completed_count == 0
    assert put(scheduler, "r1").admitted.lease.fencing_token > first.lease.fencing_token


def test_a_request_may_name_a_model_in_place_of_a_resource(scheduler):
    resource = scheduler.register_resource("smol", capacity=1, backend="llama", model="smol-135m")
    model = {"provider": "llama", "id": "smol-135m"}
    assert scheduler.resource_for(model) == resource
    assert scheduler.enqueue(agent="a", model=model).admitted.resource_id == "smol"
    assert scheduler.enqueue(resource, agent="a").position == 1
    assert scheduler.resource_for(model | {"id": "big"}) is None
    with pytest.raises(NotFound, match="big"):
        scheduler.enqueue(agent="a", model=model | {"id": "big"})


def test_a_schedulers_options_apply_to_its_requests(scheduler, open_scheduler):
    custom = open_scheduler(
        request_id_factory=map("request-{}".format, itertools.count()).__next__,
        lease_id_factory=map("lease-{}".format, itertools.count()).__next__,
        lease_duration_ms=70_000,
    )
    admitted = custom.enqueue("gpu", agent="a").admitted
    assert (admitted.inference_request_id, admitted.lease.lease_id) == ("request-0", "lease-0")
    assert admitted.lease.expires_at_ms == START_MS + 70_000
    assert open_scheduler(owner_id=None).owner_id != open_scheduler(owner_id=None).owner_id
