"""What is remembered of past leases and waits."""

from slotwise import limits
from slotwise.core.caller import Caller
from tests.support.scheduling import START_MS, finish, put


def spans(scheduler, **body):
    found = scheduler.timeline(**body).spans
    return sorted(found, key=lambda span: (span.started_at_ms, span.slot))


def test_a_preemption_shows_as_three_spans_in_any_scheduler(scheduler, open_scheduler, clock):
    bulk = put(scheduler, "bulk", preemptible=True).admitted
    clock.advance(10)
    put(scheduler, "chat", interactive=True)
    scheduler.requeue(bulk)
    assert [span.outcome for span in spans(scheduler)] == ["REQUEUED", "RUNNING"]
    clock.advance(5)
    finish(scheduler, "chat", state="FAILED")
    assert [
        (span.inference_request_id, span.started_at_ms, span.ended_at_ms, span.outcome, span.preempted)
        for span in spans(open_scheduler())
    ] == [
        ("bulk", START_MS, START_MS + 10, "REQUEUED", True),
        ("chat", START_MS + 10, START_MS + 15, "FAILED", False),
        ("bulk", START_MS + 15, None, "RUNNING", False),
    ]
    assert spans(scheduler, since_ms=START_MS + 11) == spans(scheduler)[1:]


def test_an_expired_lease_ends_when_it_expired_on_each_of_its_slots(scheduler, clock):
    scheduler.register_resource("cpu", capacity=2)
    put(scheduler, "elsewhere")
    put(scheduler, "wide", "cpu", slots=2, lease_duration_ms=60_000)
    clock.advance(90_000)
    seen = [(span.slot, span.ended_at_ms, span.outcome) for span in spans(scheduler, resource_id="cpu")]
    assert seen == [(slot, START_MS + 60_000, "INTERRUPTED") for slot in (0, 1)]


def test_a_request_keeps_its_last_sixteen_spans(scheduler, clock):
    admitted = put(scheduler, "r1").admitted
    for _ in range(20):
        clock.advance(1)
        admitted = scheduler.requeue(admitted).admitted
    assert [span.started_at_ms - START_MS for span in spans(scheduler)] == list(range(4, 21))


async def test_a_caller_sees_only_its_own_spans(aio):
    ann, bob = (aio.on_behalf_of(Caller(tenant_id="acme", subject=name)) for name in ("ann", "bob"))
    await put(ann, "r1")
    assert [len((await each._call("timeline", {}))["spans"]) for each in (ann, bob)] == [1, 0]


def test_a_wait_is_counted_under_the_first_bound_that_it_does_not_pass(scheduler, open_scheduler, clock):
    bounds_ms = limits.WAIT_BUCKETS_MS
    for wait_ms in (bounds_ms[1], bounds_ms[1] + 1, bounds_ms[-1] + 1):
        scheduler.register_resource("gpu", capacity=0)
        put(scheduler, f"r{wait_ms}")
        clock.advance(wait_ms)
        scheduler.register_resource("gpu", capacity=1)
        finish(scheduler, f"r{wait_ms}")
    assert open_scheduler().status().resources[0].wait_buckets == [0, 1, 1] + [0] * (len(bounds_ms) - 3) + [1]
