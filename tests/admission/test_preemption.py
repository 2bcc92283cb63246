"""Preemption, reserved slots, and what `explain` says."""

import pytest

from slotwise import NotFound
from tests.support.scheduling import ending, finish, put, queued, running

AGED_MS = 300_000


def asked(scheduler):
    return [each.inference_request_id for each in scheduler.status().queue if each.yield_by_ms]


def renew(scheduler, admitted, **fields):
    lease = {"inference_request_id": admitted.inference_request_id, "lease_id": admitted.lease.lease_id}
    return scheduler.batch([{"op": "renew", **lease, **fields}])[0]


@pytest.mark.parametrize("urgency", [{"interactive": True}, {"verification": True}, {}])
def test_any_higher_class_has_a_preemptible_holder_told_to_yield(scheduler, clock, urgency):
    bulk = put(scheduler, "bulk", preemptible=True).admitted
    put(scheduler, "same class", preemptible=True, base=5)
    put(scheduler, "batch by base", base=-86_400)
    assert asked(scheduler) == []
    put(scheduler, "urgent", **urgency)
    assert scheduler.renew(bulk).yield_by_ms == clock() + 5_000


def test_a_holder_that_is_not_preemptible_is_left_alone(scheduler):
    put(scheduler, "bulk", base=-86_400)
    put(scheduler, "chat", interactive=True)
    assert (asked(scheduler), scheduler.preempt("gpu")) == ([], 0)


@pytest.mark.parametrize("give_up", ["requeue", "release"])
def test_a_yielded_slot_is_handed_past_an_aged_backlog_in_one_commit(scheduler, clock, give_up):
    bulk = put(scheduler, "bulk", preemptible=True).admitted
    put(scheduler, "backlog", preemptible=True)
    clock.advance(AGED_MS)
    assert put(scheduler, "chat", interactive=True).position == 2
    env = scheduler.store.directory.environment.env
    before = env.info()["last_txnid"]
    getattr(scheduler, give_up)(bulk)
    assert (running(scheduler), env.info()["last_txnid"]) == (["chat"], before + 1)
    assert scheduler.status().aggregate.preempted_count == 1


def test_a_preempted_request_keeps_its_age_and_returns_under_a_new_lease(scheduler, clock):
    first = put(scheduler, "old", preemptible=True).admitted
    clock.advance(7_000)
    put(scheduler, "newer", preemptible=True)
    put(scheduler, "chat", interactive=True)
    assert scheduler.requeue(first).position == 1
    request = scheduler.explain("old").request
    assert (request.priority_parts.aging, request.preemptions) == (7, 1)
    finish(scheduler, "chat")
    second = scheduler.admission_status("old").admitted
    assert second.lease.fencing_token > first.lease.fencing_token
    assert scheduler.release(first).reason == "lease_mismatch"


def test_the_cheapest_holders_are_asked_and_no_more_than_are_needed(scheduler):
    scheduler.register_resource("gpu", capacity=4)
    costs = {"dear": 900, "cheap": 10, "cheap and later": 10, "grown": 1}
    held = {
        id: put(scheduler, id, preemptible=True, estimated_input_tokens=cost) for id, cost in costs.items()
    }
    renew(scheduler, held["grown"].admitted, preempt_cost=5_000)
    order = []
    for count in range(1, 5):
        put(scheduler, f"chat{count}", interactive=True)
        order += [id for id in asked(scheduler) if id not in order]
        assert len(order) == count
    assert order == ["cheap and later", "cheap", "dear", "grown"]


def test_a_holder_may_decline_and_then_another_is_asked(scheduler, clock):
    scheduler.register_resource("gpu", capacity=2)
    put(scheduler, "first", preemptible=True)
    second = put(scheduler, "second", preemptible=True).admitted
    put(scheduler, "chat", interactive=True)
    assert asked(scheduler) == ["second"]
    assert "yield_by_ms" not in renew(scheduler, second, preemptible=False)
    assert asked(scheduler) == ["first"]
    clock.advance(5_000)
    assert running(scheduler) == ["second", "chat"]


def test_a_request_is_preempted_only_so_often(scheduler):
    scheduler.register_resource("gpu", capacity=1, policy={"max_preemptions": 2})
    put(scheduler, "bulk", preemptible=True)
    for chat in ("chat1", "chat2"):
        put(scheduler, chat, interactive=True)
        assert asked(scheduler) == ["bulk"]
        scheduler.requeue(scheduler.admission_status("bulk").admitted)
        finish(scheduler, chat)
    put(scheduler, "chat3", interactive=True)
    assert (running(scheduler), asked(scheduler)) == (["bulk"], [])


def test_a_holder_that_does_not_yield_is_fenced_however_it_renews(scheduler, open_scheduler, clock):
    bulk = put(scheduler, "bulk", preemptible=True).admitted
    put(scheduler, "backlog", preemptible=True)
    clock.advance(AGED_MS)
    put(scheduler, "chat", interactive=True)
    clock.advance(4_999)
    assert scheduler.renew(bulk).status == "renewed"
    scheduler.close()
    clock.advance(1)
    again = open_scheduler()
    assert (ending(again, "bulk"), running(again)) == (("INTERRUPTED", "preempted"), ["chat"])
    assert again.check("gpu", bulk.lease.fencing_token).status == "stale"
    assert again.release(bulk).reason == "preempted"


def test_a_fenced_slot_is_handed_over_when_something_else_ends_in_the_same_round(scheduler, clock):
    put(scheduler, "bulk", preemptible=True)
    put(scheduler, "backlog", preemptible=True)
    clock.advance(AGED_MS)
    put(scheduler, "impatient", preemptible=True, queue_wait_timeout_ms=4_000)
    put(scheduler, "chat", interactive=True)
    clock.advance(5_000)
    assert running(scheduler) == ["chat"]


def test_slots_yielded_one_by_one_are_kept_for_a_request_that_needs_them_all(scheduler, clock):
    scheduler.register_resource("gpu", capacity=2)
    holders = [put(scheduler, id, preemptible=True).admitted for id in ("bulk1", "bulk2")]
    clock.advance(AGED_MS)
    put(scheduler, "wide", interactive=True, slots=2)
    for admitted in holders:
        scheduler.requeue(admitted)
    assert running(scheduler) == ["wide"]


def test_preempt_asks_every_preemptible_holder_once(scheduler):
    scheduler.register_resource("gpu", capacity=3)
    for id, preemptible in (("a", True), ("b", False), ("c", True)):
        put(scheduler, id, preemptible=preemptible)
    assert (scheduler.preempt("gpu"), scheduler.preempt("gpu"), asked(scheduler)) == (2, 0, ["a", "c"])


def test_only_interactive_requests_take_reserved_slots(scheduler, clock):
    scheduler.register_resource("gpu", capacity=3, reserved_slots=1)
    for id in "abc":
        put(scheduler, id, verification=True)
    clock.advance(AGED_MS)
    assert (running(scheduler), queued(scheduler)) == (["a", "b"], ["c"])
    assert "reserved for interactive" in scheduler.explain("c").summary
    assert put(scheduler, "chat", interactive=True).status == "admitted"
    finish(scheduler, "chat")
    assert queued(scheduler) == ["c"]
    assert scheduler.reprioritize("c", interactive=True).status == "running"


def test_interactive_requests_may_take_more_than_the_reserve(scheduler):
    scheduler.register_resource("gpu", capacity=3, reserved_slots=1)
    outcomes = [put(scheduler, id, interactive=id != "plain") for id in ("chat1", "chat2", "plain")]
    assert {each.status for each in outcomes} == {"admitted"}


def test_nobody_is_preempted_while_a_reserved_slot_is_free(scheduler):
    scheduler.register_resource("gpu", capacity=2, reserved_slots=1)
    put(scheduler, "bulk", preemptible=True)
    put(scheduler, "chat1", interactive=True)
    assert asked(scheduler) == []
    put(scheduler, "chat2", interactive=True)
    assert asked(scheduler) == ["bulk"]


def test_explain_gives_the_score_the_rivals_the_holders_and_a_wait(scheduler, clock):
    put(scheduler, "sample")
    put(scheduler, "holder")
    assert scheduler.explain("holder").estimated_wait_ms is None
    clock.advance(4_000)
    finish(scheduler, "sample")
    put(scheduler, "first", base=2)
    clock.advance(1)
    put(scheduler, "mine", base=2)
    put(scheduler, "chat", interactive=True)
    put(scheduler, "behind", base=-5)
    clock.advance(1_000)

    explanation = scheduler.explain("mine")
    request = explanation.request
    assert (request.position, request.effective_priority, request.priority_parts.aging) == (3, 3, 1)
    assert [(each.inference_request_id, each.why) for each in explanation.ahead] == [
        ("chat", "scores 98 more, mostly for interactive"),
        ("first", "the same score, and it came first"),
    ]
    assert [each.inference_request_id for each in explanation.holders] == ["holder"]
    assert explanation.summary == "Waiting: 1 of 1 slots are held; 2 ahead by score."
    assert explanation.estimated_wait_ms == 2_999 + 2 * 4_000
    assert scheduler.explain("holder").summary == "Running in slot 0 of gpu."
    assert scheduler.explain("sample").summary == "Ended COMPLETED."
    with pytest.raises(NotFound, match="never"):
        scheduler.explain("never")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"capacity": 2, "state": "unavailable"}, "unavailable"),
        ({"capacity": 2, "max_per_agent": 1}, "as many requests as it may"),
        ({"capacity": 0}, "its class may use 0"),
    ],
)
def test_explain_names_what_holds_a_request_back(scheduler, settings, cause):
    put(scheduler, "holder")
    put(scheduler, "mine")
    scheduler.register_resource("gpu", **settings)
    assert cause in scheduler.explain("mine").summary
