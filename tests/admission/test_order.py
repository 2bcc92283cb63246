"""The native order against the formula, written out naively."""

import random
from dataclasses import dataclass

import pytest

from tests.support.scheduling import START_MS, finish, put, queued, running


@dataclass
class Waiter:
    id: str
    enqueued_ms: int
    base: int
    interactive: bool
    verification: bool
    unblocks_count: int


def effective(waiter, policy, now_ms):
    return (
        waiter.base
        + waiter.interactive * policy["interactive_boost"]
        + waiter.verification * policy["verification_boost"]
        + min(waiter.unblocks_count * policy["dependency_weight"], policy["dependency_cap"])
        + max(0, now_ms - waiter.enqueued_ms) // policy["aging_interval_ms"] * policy["aging_weight"]
    )


def naive_order(waiters, policy, now_ms):
    ranked = sorted(waiters.values(), key=lambda w: (-effective(w, policy, now_ms), w.enqueued_ms, w.id))
    return [waiter.id for waiter in ranked]


def random_policy(rng):
    """Mostly small numbers, so that ties and crossovers are the rule."""
    return {
        "interactive_boost": rng.choice([0, 1, 3, 100, -2]),
        "verification_boost": rng.choice([0, 2, 200]),
        "dependency_weight": rng.choice([0, 1, 50, 2**31 - 1]),
        "dependency_cap": rng.choice([0, 2, 500, 10**12]),
        "aging_interval_ms": rng.choice([1, 3, 7, 10, 1_000, 2**31 - 1]),
        "aging_weight": rng.choice([0, 1, 1, 2, 5, 100_000]),
    }


def random_urgency(rng):
    return {
        "base": rng.choice([rng.randint(-3, 3)] * 8 + [-86_400, rng.choice([-(10**12), 10**12])]),
        "interactive": rng.random() < 0.2,
        "verification": rng.random() < 0.1,
        "unblocks_count": rng.choice([0, 0, 0, 0, 1, 2, 2**31 - 1]),
    }


@pytest.mark.parametrize("seed", range(25))
def test_the_native_order_is_the_naive_sort(open_scheduler, clock, seed):
    rng = random.Random(seed)
    scheduler, policy, waiters = open_scheduler(), random_policy(rng), {}
    scheduler.register_resource("gpu", capacity=1, policy=policy)
    holder, now_ms = put(scheduler, "first").admitted, START_MS

    for step in range(200):
        match rng.choices(
            ["enqueue", "tick", "release", "change", "cancel", "policy", "reopen"], [40, 25, 14, 8, 4, 3, 1]
        )[0]:
            case "enqueue":
                id, urgency = f"{rng.choice('azAé語😀')}{rng.randrange(100)}-{step}", random_urgency(rng)
                waiters[id] = Waiter(id, now_ms, **urgency)
                assert (
                    put(scheduler, id, **urgency).position
                    == naive_order(waiters, policy, now_ms).index(id) + 1
                )
            case "tick":
                step_ms = rng.choice([1, 1, 2, 3, 9, 499, 1_000, -1, -700])
                clock.advance(step_ms)
                now_ms += max(0, step_ms)
            case "release" if waiters:
                expected = naive_order(waiters, policy, now_ms)[0]
                scheduler.release(holder)
                holder = scheduler.admission_status(waiters.pop(expected).id).admitted
                assert holder is not None
            case "change" if waiters:
                id, urgency = rng.choice(list(waiters)), random_urgency(rng)
                waiters[id] = Waiter(id, waiters[id].enqueued_ms, **urgency)
                position = scheduler.reprioritize(id, **urgency).position
                assert position == naive_order(waiters, policy, now_ms).index(id) + 1
            case "cancel" if waiters:
                assert scheduler.cancel(waiters.pop(rng.choice(list(waiters))).id).status == "cancelled"
            case "policy":
                policy = random_policy(rng)
                scheduler.register_resource("gpu", capacity=1, policy=policy)
            case "reopen":
                scheduler.renew(holder)
                scheduler.close()
                scheduler = open_scheduler()

        status = scheduler.status(limit=1_000)
        assert status.observed_at_ms == now_ms
        assert [
            (each.inference_request_id, each.position, each.effective_priority) for each in status.queue[1:]
        ] == [
            (id, place, effective(waiters[id], policy, now_ms))
            for place, id in enumerate(naive_order(waiters, policy, now_ms), 1)
        ]


@pytest.mark.parametrize("aging_weight", [1, 40])
def test_positions_are_exact_through_a_thousand_in_a_long_queue(scheduler, clock, aging_weight):
    rng, waiters = random.Random(aging_weight), {}
    policy = {"interactive_boost": 5, "verification_boost": 9, "dependency_weight": 0, "dependency_cap": 0}
    policy |= {"aging_interval_ms": 1_000, "aging_weight": aging_weight}
    scheduler.register_resource("gpu", capacity=0, policy=policy)
    for _ in range(100):
        clock.advance(rng.randrange(60))
        commands = []
        for _ in range(40):
            id = f"{rng.getrandbits(48):x}"
            priority = {
                "base": rng.randint(-20, 20),
                "interactive": rng.random() < 0.1,
                "verification": False,
            }
            waiters[id] = Waiter(id, clock(), **priority, unblocks_count=0)
            request = {"resource_id": "gpu", "logical_agent_id": "a", "inference_request_id": id}
            commands.append({"op": "enqueue", "priority": priority, **request})
        scheduler.batch(commands)

    for _ in range(4):
        clock.advance(277)
        order = naive_order(waiters, policy, clock())
        replies = scheduler.batch([{"op": "get", "inference_request_id": id} for id in order])
        positions = [reply["position"] for reply in replies]
        assert positions[:1_000] == list(range(1, 1_001))
        assert all(1_000 < position <= len(order) for position in positions[1_000:])
        assert queued(scheduler) == order[:1_000]


def test_floored_aging_makes_two_requests_trade_places(scheduler, clock):
    put(scheduler, "holder")
    put(scheduler, "early", base=0)
    clock.advance(500)
    put(scheduler, "late", base=1)
    leaders = []
    for at_ms in (900, 1_000, 1_500):
        clock.now_ms = START_MS + at_ms
        leaders.append(queued(scheduler)[0])
    assert leaders == ["late", "early", "late"]


def test_the_default_policy_scores_as_documented(scheduler, clock):
    put(scheduler, "holder")
    put(scheduler, "all", base=-7, interactive=True, verification=True, unblocks_count=3)
    put(scheduler, "capped", unblocks_count=11)
    clock.advance(2_999)
    scores = {each.inference_request_id: each.effective_priority for each in scheduler.status().queue[1:]}
    assert scores == {"all": -7 + 100 + 200 + 150 + 2, "capped": 500 + 2}


def test_generated_ids_sort_in_arrival_order_across_schedulers(scheduler, open_scheduler, clock):
    schedulers, ids = [scheduler, open_scheduler()], []
    for count in range(60):
        clock.advance([0, 0, 1, -5][count % 4])
        ids.append(schedulers[count % 2].enqueue("gpu", agent="a").inference_request_id)
    assert ids == sorted(set(ids))
    assert running(scheduler) + queued(scheduler) == ids


@pytest.mark.parametrize(("boost", "winner"), [(100, "backlog"), (86_400, "chat")])
def test_a_ten_minute_backlog_yields_only_to_a_models_boost(scheduler, clock, boost, winner):
    scheduler.register_resource("gpu", capacity=1, policy={"interactive_boost": boost})
    put(scheduler, "holder", lease_duration_ms=3_600_000)
    put(scheduler, "backlog")
    clock.advance(600_000)
    put(scheduler, "chat", interactive=True)
    finish(scheduler, "holder")
    assert running(scheduler) == [winner]


def test_a_resources_policy_beats_the_ledgers_which_every_opener_adopts(open_scheduler):
    first = open_scheduler(aging_weight=7, interactive_boost=9)
    first.register_resource("gpu", capacity=1, policy={"interactive_boost": 3})
    policy = open_scheduler().list_resources()[0].policy
    assert (policy.aging_weight, policy.interactive_boost, policy.verification_boost) == (7, 3, 200)
    open_scheduler().set_policy({"history": 5}, replace=True)
    policy = first.list_resources()[0].policy
    assert (policy.aging_weight, policy.interactive_boost, policy.history) == (1, 3, 5)
