"""Tenants, subjects, scopes and ceilings: what a caller under a grant may see and do."""

import pytest

from slotwise import Conflict, Forbidden, NotFound
from slotwise.core.caller import ANONYMOUS, Caller
from tests.support.scheduling import put


@pytest.fixture
def user(aio):
    def view(name, tenant="acme", **bounds):
        identity = {"subject": f"user:{name}", "owner_id": f"user:{name}", "grant_id": f"grant-{name}"}
        return aio.on_behalf_of(Caller(tenant_id=tenant, **identity | bounds))

    return view


async def test_tenants_share_slots_but_not_ids(aio, user):
    ann, zed, nobody = user("ann"), user("ann", "zeta"), aio.on_behalf_of(ANONYMOUS)
    assert (await put(ann, "r1")).status == "admitted"
    assert [(await put(each, "r1")).status for each in (zed, nobody)] == ["queued", "queued"]
    assert (await zed.cancel("r1")).status == "cancelled"
    assert [(await each.admission_status("r1")).status for each in (ann, zed, nobody)] == [
        "admitted",
        "terminal",
        "queued",
    ]


@pytest.mark.parametrize("stranger", [("bob", "acme", False), ("ann", "zeta", False), ("root", "zeta", True)])
async def test_a_stranger_can_neither_see_nor_touch_a_request(user, stranger):
    name, tenant, admin = stranger
    ann, other = user("ann"), user(name, tenant, admin=admin)
    admitted = (await put(ann, "held")).admitted
    await put(ann, "waiting")
    for id in ("held", "waiting"):
        assert (await other.admission_status(id, owner_id="user:ann")).status == "unknown"
        assert (await other.cancel(id, owner_id="user:ann")).status == "not_found"
        assert (await other.reprioritize(id, base=-1)).status == "not_found"
        with pytest.raises(NotFound):
            await other.explain(id)
    for call in (other.renew, other.release, other.requeue):
        assert (await call(admitted)).reason == "unknown_request"
    assert await other.verify_lease("gpu", admitted.lease.lease_id) is None
    checked = await other.check("gpu", admitted.lease.fencing_token)
    assert (checked.status, checked.inference_request_id) == ("active", None)
    assert (await other.recover(now=admitted.lease.expires_at_ms)).actions == []

    assert (await put(other, "mine", base=-1)).position == 2
    assert [each.inference_request_id for each in (await other.status()).queue] == ["mine"]
    explanation = await other.explain("mine")
    assert (explanation.ahead_count, explanation.ahead, explanation.holders) == (1, [], [])
    assert (await ann.release(admitted)).status == "released"


async def test_an_id_of_another_subject_in_the_tenant_is_taken(user):
    await put(user("ann"), "r1")
    with pytest.raises(Conflict, match="belongs to someone else"):
        await put(user("bob"), "r1")


async def test_a_grant_overrides_the_owner_and_a_new_grant_of_the_subject_reclaims(user):
    admitted = (await put(user("ann"), "r1", owner_id="spoofed")).admitted
    assert admitted.lease.owner_id == "user:ann"
    assert (await user("ann", grant_id="renewed").admission_status("r1")).admitted == admitted


async def test_an_admin_reads_and_cancels_within_its_tenant_without_the_lease_id(user):
    await put(user("ann"), "r1")
    admin = user("root", admin=True)
    assert (await admin.admission_status("r1", owner_id="user:ann")).admitted.lease.lease_id == ""
    assert (await admin.cancel("r1")).status == "cancelled"


async def test_an_operator_sees_every_tenant(user):
    await put(user("ann"), "r1")
    await put(user("zed", "zeta"), "r2")
    operator = user("root", "default", admin=True, operator=True)
    assert [each.tenant_id for each in (await operator.status()).queue] == ["acme", "zeta"]
    assert (await operator.cancel("r1")).status == "cancelled"


async def test_an_operator_names_the_tenant_where_ids_are_shared(aio, user):
    ann, zed, nobody = user("ann"), user("zed", "zeta"), aio.on_behalf_of(ANONYMOUS)
    for each in (ann, zed, nobody):
        await put(each, "r1")
    operator = user("root", "default", admin=True, operator=True)
    assert (await operator.explain("r1", tenant_id="")).request.position == 1
    assert (await operator.reprioritize("r1", tenant_id="zeta", base=9)).position == 1
    assert (await ann.cancel("r1", tenant_id="zeta")).status == "not_found"
    assert (await operator.cancel("r1", tenant_id="zeta")).status == "cancelled"
    left = [(await each.admission_status("r1")).status for each in (ann, zed, nobody)]
    assert left == ["admitted", "terminal", "queued"]


async def test_only_an_operator_changes_resources(aio, user):
    for view in (aio.on_behalf_of(ANONYMOUS), user("root", admin=True)):
        for change in (
            view.register_resource("gpu", capacity=9),
            view.delete_resource("gpu"),
            view.preempt("gpu"),
            view.set_policy({"aging_weight": 0}),
        ):
            with pytest.raises(Forbidden):
                await change


async def test_a_scope_covers_a_name_or_a_prefix_on_a_slash(aio, user):
    for id in ("lab", "lab/gpu0", "laboratory"):
        await aio.register_resource(id, capacity=1)
    ann = user("ann", resources=("lab",))
    assert [each.resource_id for each in await ann.list_resources()] == ["lab", "lab/gpu0"]
    assert (await ann.status()).aggregate.capacity == 2
    assert (await put(ann, "r1", "lab/gpu0")).status == "admitted"
    for id in ("laboratory", "nowhere"):
        with pytest.raises(Forbidden, match=id):
            await put(ann, "r2", id)
    await put(user("ann"), "outside")
    assert (await ann.cancel("outside")).status == "not_found"


async def test_a_scope_binds_an_operator_too(user):
    await put(user("ann"), "r1")
    operator = user("root", "default", admin=True, operator=True, resources=("lab",))
    await operator.register_resource("lab/gpu0", capacity=1)
    with pytest.raises(Forbidden):
        await operator.register_resource("gpu", capacity=9)
    assert (await operator.cancel("r1")).status == "not_found"


async def test_a_tenants_resource_is_hidden_from_the_others(aio, user):
    await aio.register_resource("private", capacity=1, tenant_id="acme")
    assert (await put(user("ann"), "r1", "private")).status == "admitted"
    with pytest.raises(NotFound, match=r"there are: gpu$"):
        await put(user("zed", "zeta"), "r1", "private")


@pytest.mark.parametrize(
    ("ceiling", "score", "priority_class"),
    [
        (None, 1_000 + 100 + 500, "interactive"),
        ("verification", 200, "interactive"),
        ("interactive", 100, "interactive"),
        (99, 99, "plain"),
        (0, 0, "plain"),
        ("batch", -86_400, "batch"),
    ],
)
async def test_a_ceiling_bounds_the_score_before_aging(aio, user, clock, ceiling, score, priority_class):
    ann, urgency = (
        user("ann", max_priority=ceiling),
        {"base": 1_000, "interactive": True, "unblocks_count": 99},
    )
    await put(aio, "holder")
    await put(ann, "at once", **urgency)
    await put(ann, "later")
    await ann.reprioritize("later", **urgency)
    clock.advance(3_000)
    waiters = (await ann.status()).queue
    assert [(each.effective_priority, each.priority_class) for each in waiters] == [
        (score + 3, priority_class)
    ] * 2


async def test_a_ceiling_below_the_boost_denies_reserved_slots(aio, user):
    await aio.register_resource("gpu", capacity=1, reserved_slots=1)
    assert (await put(user("ann", max_priority=0), "r1", interactive=True)).status == "queued"
    assert (await put(user("bob"), "r2", interactive=True)).status == "admitted"


@pytest.mark.parametrize(
    ("default", "score"), [("interactive", 100), ("verification", 200), ("batch", -86_400), (-7, -7)]
)
async def test_a_default_priority_serves_requests_that_name_none(user, default, score):
    ann = user("ann", default_priority=default)
    await put(ann, "unnamed")
    await put(ann, "named", base=1)
    assert [each.effective_priority for each in (await ann.status()).queue] == [score, 1]


async def test_a_cap_per_grant_spans_its_agents_and_spares_callers_without_one(aio, user):
    await aio.register_resource("gpu", capacity=9, max_per_grant=1)
    ann = user("ann")
    first = await put(ann, "r1", agent="one")
    assert (await put(ann, "r2", agent="two")).status == "queued"
    others = [await put(user("bob"), "r3"), await put(aio, "r4"), await put(aio, "r5")]
    assert {each.status for each in others} == {"admitted"}
    await ann.release(first.admitted)
    assert (await ann.admission_status("r2")).status == "admitted"


async def test_fair_share_goes_by_subject_before_agent(aio, user):
    await aio.register_resource("gpu", capacity=0)
    views = {"user:ann": user("ann"), "user:bob": user("bob")}
    for number in range(60):
        await put(views["user:ann"], f"ann{number}", agent=f"agent{number % 6}")
        await put(views["user:bob"], f"bob{number}")
    await aio.register_resource("gpu", capacity=1, fairness="tokens", weights={"user:bob": 2})
    served = []
    for _ in range(54):
        holder = (await aio.status(limit=1)).queue[0]
        view = views[holder.owner_id]
        await view.release((await view.admission_status(holder.inference_request_id)).admitted)
        served.append(holder.logical_agent_id)
    assert served.count("a") == 36
    assert [served.count(f"agent{number}") for number in range(6)] == [3] * 6
