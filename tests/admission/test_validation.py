"""Each field at its limit and just past it. A refusal names the field and writes nothing."""

import contextlib
from types import MappingProxyType

import pytest

from slotwise import InvalidInput, NotFound, QueueFull, Scheduler, SlotwiseError, TooLarge, limits
from tests.support.scheduling import Clock, put, queued

ID_FIELDS = [
    "logical_agent_id",
    "inference_request_id",
    "owner_id",
    "mission_id",
    "assignment_id",
    "execution_id",
]
REQUEST_RANGES = {
    "base": (-limits.PRIORITY, limits.PRIORITY),
    "unblocks_count": (0, limits.COUNT),
    "estimated_input_tokens": (0, limits.COUNT),
    "max_output_tokens": (0, limits.COUNT),
    "lease_duration_ms": (1, limits.DURATION_MS),
    "queue_wait_timeout_ms": (0, limits.DURATION_MS),
    "slots": (1, limits.REQUEST_SLOTS),
}
RESOURCE_RANGES = {
    "capacity": (0, limits.CAPACITY),
    "context_window": (0, limits.COUNT),
    "max_output_tokens": (0, limits.COUNT),
    "max_queue": (0, limits.MAX_QUEUE),
    "reserved_slots": (0, 5),
    "max_per_agent": (1, limits.COUNT),
    "max_per_grant": (1, limits.COUNT),
}
POLICY_RANGES = {
    "interactive_boost": (-limits.PRIORITY, limits.PRIORITY),
    "verification_boost": (-limits.PRIORITY, limits.PRIORITY),
    "dependency_weight": (0, limits.COUNT),
    "dependency_cap": (0, limits.PRIORITY),
    "aging_interval_ms": (1, limits.COUNT),
    "aging_weight": (0, limits.AGING_WEIGHT),
    "lease_duration_ms": (1, limits.DURATION_MS),
    "claim_window_ms": (1, limits.DURATION_MS),
    "queue_wait_timeout_ms": (0, limits.DURATION_MS),
    "history": (0, limits.HISTORY),
    "preempt_grace_ms": (1, limits.DURATION_MS),
    "max_preemptions": (0, limits.COUNT),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Scheduler(tmp_path_factory.mktemp("ledger"), durability="process", now=Clock()) as scheduler:
        scheduler.register_resource("gpu", capacity=100_000)
        yield scheduler


@contextlib.contextmanager
def refused(scheduler, naming, kind=InvalidInput):
    position = scheduler.store.machine.position
    with pytest.raises(kind, match=naming):
        yield
    assert scheduler.store.machine.position == position


def just_past(least, most):
    return least - 1, most + 1, 10**30, 1.5, "1", True


@pytest.mark.parametrize("field", ID_FIELDS)
def test_ids_are_one_to_two_hundred_bytes_of_text(shared, field):
    for good in ("x", "x" * 200, "é" * 100, "a/b c"):
        assert shared.enqueue("gpu", **{"logical_agent_id": "a", field: good}).status == "admitted"
    for bad in ("", "x" * 201, "é" * 100 + "x", "a\0b", "a\n", "\x7f", "\ud800", 7, b"x", ["x"]):
        with refused(shared, field):
            shared.enqueue("gpu", **{"logical_agent_id": "a", field: bad})


@pytest.mark.parametrize("field", REQUEST_RANGES)
def test_a_requests_numbers_are_bounded(shared, field):
    for good in REQUEST_RANGES[field]:
        assert shared.enqueue("gpu", agent="a", **{field: good}).status == "admitted"
    for bad in just_past(*REQUEST_RANGES[field]):
        with refused(shared, field):
            shared.enqueue("gpu", agent="a", **{field: bad})


@pytest.mark.parametrize(
    ("options", "naming"),
    [
        ({"agent": None}, "logical_agent_id is required"),
        ({"resource_id": None}, "resource_id, or model"),
        ({"resource_id": None, "model": "smol"}, "model must be an object"),
        ({"resource_id": None, "model": {"provider": "p"}}, "model.id"),
        ({"interactive": 1}, "priority.interactive"),
        ({"verification": "yes"}, "priority.verification"),
        ({"preemptible": 0}, "preemptible"),
        ({"priority": "interactive"}, "priority must be an object"),
        ({"priority": "interactive", "base": 1}, "priority must be an object"),
        ({"priority": {"interactiv": True}}, "did you mean interactive"),
        ({"dependency": 3}, "dependency must be an object"),
        ({"dependency": {"unblocks": 3}}, "did you mean unblocks_count"),
        ({"lease_duration": 5}, "did you mean lease_duration_ms"),
    ],
)
def test_a_malformed_request_is_refused(shared, options, naming):
    for call in (shared.enqueue, shared.acquire):
        with refused(shared, naming):
            call(**{"resource_id": "gpu", "agent": "a"} | options)


@pytest.mark.parametrize("field", RESOURCE_RANGES)
def test_a_resources_numbers_are_bounded(shared, field):
    for good in RESOURCE_RANGES[field]:
        assert getattr(shared.register_resource("tried", **{"capacity": 5, field: good}), field) == good
    for bad in just_past(*RESOURCE_RANGES[field]):
        with refused(shared, field):
            shared.register_resource("tried", **{"capacity": 5, field: bad})


@pytest.mark.parametrize("key", POLICY_RANGES)
def test_a_policys_numbers_are_bounded(shared, key):
    for good in POLICY_RANGES[key]:
        resource = shared.register_resource("tried", capacity=1, policy=MappingProxyType({key: good}))
        assert getattr(resource.policy, key) == good
    for bad in just_past(*POLICY_RANGES[key]):
        with refused(shared, key):
            shared.register_resource("tried", capacity=1, policy={key: bad})
        with refused(shared, key):
            shared.set_policy({key: bad})
        with refused(shared, key):
            Scheduler(shared.store, **{key: bad})


def nested(depth):
    return {"in": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("settings", "naming"),
    [
        ({"capacity": None}, "capacity"),
        ({"state": "down"}, "state"),
        ({"fairness": "requests"}, "fairness"),
        ({"weights": {"a": 0.0009}}, "weights"),
        ({"weights": {"a": 1_000.1}}, "weights"),
        ({"weights": {"a": float("nan")}}, "weights"),
        ({"backend": "x" * 201}, "backend"),
        ({"capacty": 2}, "capacty"),
        ({"policy": {"aging": 1}}, "aging"),
        ({"location": nested(limits.NESTING)}, "nests deeper"),
        ({"location": {"note": "x" * limits.COMMAND_BYTES}}, "larger than"),
        ({"location": {"rack": 2**64}}, "64-bit"),
        ({"location": {"rack": object()}}, "not a JSON value"),
    ],
)
def test_malformed_settings_are_refused(shared, settings, naming):
    with refused(shared, naming):
        shared.register_resource("tried", **{"capacity": 1} | settings)


def test_settings_at_their_limits_are_stored(shared):
    settings = {"location": nested(limits.NESTING - 1), "weights": {"a": 0.001, "b": 1_000}}
    resource = shared.register_resource("x" * 200, capacity=1, **settings)
    with Scheduler(shared.store, now=Clock()) as other:
        assert resource in other.list_resources()
    for bad in ("", "x" * 201, 7):
        with refused(shared, "resource_id"):
            shared.register_resource(bad, capacity=1)


def test_a_refused_release_keeps_the_lease(shared):
    admitted = put(shared, "kept").admitted
    for bad, naming in [
        ({"state": "RUNNING"}, "state must be one of"),
        ({"usage": {"input": -1}}, "input"),
        ({"usage": {"output": limits.COUNT + 1}}, "output"),
        ({"usage": 5}, "usage"),
        ({"error_message": 5}, "error_message"),
    ]:
        with refused(shared, naming):
            shared.release(admitted, **bad)
    shared.release(admitted, "FAILED", usage={"output": limits.COUNT}, error_message="\ud800" + "é" * 2_000)
    assert shared.admission_status("kept").error_message == "?" + "é" * (limits.ERROR_MESSAGE_CHARS - 1)


def test_the_other_calls_check_their_fields(shared):
    assert shared.status(limit=limits.STATUS_QUEUE).resources
    assert shared.admission_status("none", wait_ms=limits.DURATION_MS).status == "unknown"
    for naming, call in {
        "limit": lambda: shared.status(limit=limits.STATUS_QUEUE + 1),
        "wait_ms": lambda: shared.admission_status("none", wait_ms=limits.DURATION_MS + 1),
        "priority or dependency": lambda: shared.reprioritize("none"),
        "fencing_token is required": lambda: shared.check("gpu", None),
        "fencing_token must": lambda: shared.check("gpu", 2**63),
        "inference_request_id": lambda: shared.cancel(""),
        "commands": lambda: shared.batch({"op": "get"}),
        "now_ms": lambda: shared.recover(now=-1),
    }.items():
        with refused(shared, naming):
            call()


def test_an_unknown_resource_is_answered_with_those_that_exist(scheduler):
    with refused(scheduler, "no resource 'gpu0'; there are: gpu", NotFound):
        put(scheduler, "r1", "gpu0")
    with refused(scheduler, "has only 1"):
        put(scheduler, "r1", slots=2)


def test_a_batch_is_bounded(shared):
    commands = [{"op": "get", "inference_request_id": "none"}] * limits.BATCH_COMMANDS
    assert len(shared.batch(commands)) == limits.BATCH_COMMANDS
    with refused(shared, "at most 10000", TooLarge):
        shared.batch([*commands, commands[0]])


def test_the_number_of_resources_is_bounded(scheduler, monkeypatch):
    monkeypatch.setattr(limits, "RESOURCES", 2)
    scheduler.register_resource("second", capacity=1)
    scheduler.register_resource("second", capacity=2)
    with refused(scheduler, "at most 2 resources", TooLarge):
        scheduler.register_resource("third", capacity=1)


@pytest.mark.parametrize("max_queue", [0, 2])
def test_a_full_queue_refuses_only_what_would_wait(scheduler, max_queue):
    scheduler.register_resource("gpu", capacity=2, reserved_slots=1, max_queue=max_queue)
    for number in range(1 + max_queue):
        put(scheduler, f"r{number}")
    with refused(scheduler, f"max_queue of {max_queue}", QueueFull):
        put(scheduler, "extra")
    assert put(scheduler, "r0").status == put(scheduler, "chat", interactive=True).status == "admitted"


def test_a_full_queue_stays_bounded_behind_a_request_for_several_slots(scheduler):
    scheduler.register_resource("gpu", capacity=2, max_queue=1)
    put(scheduler, "holder")
    put(scheduler, "wide", slots=2, base=1)
    with refused(scheduler, "max_queue", QueueFull):
        put(scheduler, "narrow")
    assert queued(scheduler) == ["wide"]


def test_a_schedulers_own_options_are_checked(tmp_path):
    with pytest.raises(InvalidInput, match="durability"):
        Scheduler(tmp_path, durability="memory")
    with pytest.raises(TypeError, match="wait_poll_ms"):
        Scheduler(tmp_path, wait_poll_ms=5)
    with pytest.raises(InvalidInput, match="Unix milliseconds"):
        Scheduler(tmp_path, now=lambda: 1.8e18)


def test_a_broken_lease_id_factory_changes_nothing(scheduler, open_scheduler):
    with pytest.raises(SlotwiseError, match="lease_id_factory"):
        put(open_scheduler(lease_id_factory=lambda: 7), "r1")
    assert scheduler.admission_status("r1").status == "unknown"
