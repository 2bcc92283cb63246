"""Eligibility, the order of preference, pools, and waiting for a worker."""

import asyncio
import random

import pytest

from slotwise.errors import InvalidInput
from slotwise.mesh.eligibility import obstacle
from slotwise.mesh.records import (
    Capacity,
    OfferedModel,
    PoolDefinition,
    Registrant,
    Worker,
    WorkerPool,
    amounts,
)
from tests.mesh.rig import workload

FIT = {
    "worker_id": "w",
    "tenant_id": "default",
    "application_id": "default",
    "name": "w",
    "declared_capabilities": ("gpu", "tpu"),
    "granted_capabilities": ("gpu",),
    "workload_kinds": ("inference", "process/run"),
    "labels": {"zone": "a"},
    "resource_profile": {"memory": 8},
    "capacity": Capacity(4, 3),
    "health": "HEALTHY",
    "lifecycle": "READY",
    "models": (OfferedModel(name="m", slots=2),),
    "max_ops": 1,
    "registered_by": Registrant("worker", "w"),
}
WANTED = {"model": "m", "capabilities": ("gpu",), "labels": {"zone": "a"}, "resources": {"memory": 8}}
OP = {"kind": "process/run", "model": None}


@pytest.mark.parametrize(
    ("code", "of_worker", "of_workload", "of_pool"),
    [
        (None, {}, {}, {}),
        (None, {"models": None, "workload_kinds": ()}, {"model": "any"}, {}),
        (None, {"active_by_model": {"m": 2}}, OP, {}),
        (None, {"active_ops": 1}, {}, {"worker_ids": ("w",), "required_labels": {"zone": "a"}}),
        ("tenant", {"tenant_id": "other"}, {}, {}),
        ("application", {"application_id": "other"}, {}, {}),
        *[
            ("lifecycle", {"lifecycle": state}, {}, {})
            for state in ("REGISTERED", "DRAINING", "OFFLINE", "RECOVERING")
        ],
        *[("health", {"health": health}, {}, {}) for health in ("DEGRADED", "UNHEALTHY", "UNKNOWN")],
        ("full", {"capacity": Capacity(4, 4), "lifecycle": "BUSY"}, {}, {}),
        ("full", {"active_by_model": {"m": 2}}, {}, {}),
        ("full", {"active_ops": 1}, OP, {}),
        ("full", {"claimed_resources": {"memory": 1}}, OP, {}),
        ("capability", {}, {"capabilities": ("tpu",)}, {}),
        ("kind", {}, {"kind": "container/run"}, {}),
        ("model", {}, {"model": "other"}, {}),
        ("label", {}, {"labels": {"zone": "b"}}, {}),
        ("resources", {}, {"resources": {"memory": 8.5}}, {}),
        ("resources", {}, {"resources": {"gpus": 1}}, {}),
        ("pool_membership", {}, {}, {"worker_ids": ("other",)}),
        ("pool_membership", {}, {}, {"application_id": "other"}),
        ("pool_label", {}, {}, {"required_labels": {"zone": "b"}}),
        ("pool_capability", {}, {}, {"capabilities": ("tpu",)}),
    ],
)
def test_each_condition_alone_rules_a_worker_out(code, of_worker, of_workload, of_pool):
    pool = WorkerPool(pool_id="p", tenant_id="default", name="p", **of_pool)
    found = obstacle(workload(**WANTED | of_workload), Worker(**FIT | of_worker), pool)
    assert (found and found.code) == code


async def test_the_loaded_model_wins_then_the_fewest_claims_then_the_larger_capacity_then_the_id(mesh):
    cold, warm = [{"name": "m", "slots": 9}], [{"name": "m", "slots": 1, "loaded": True}]
    for name, concurrency, models in [
        ("first", 2, cold),
        ("second", 2, cold),
        ("large", 3, cold),
        ("warm", 1, warm),
    ]:
        await mesh.ready(name, concurrency, models=models)
    chosen = []
    while worker := mesh.registry.selector.choose(workload(model="m")):
        chosen.append(mesh.claim(worker, model="m").worker.name)
    assert chosen == ["warm", "large", "first", "second", "large", "first", "second", "large"]


async def test_the_ranking_agrees_with_looking_at_every_worker(mesh):
    rng, claims, found = random.Random(7), [], 0

    def offers():
        return [{"name": name, "slots": 2, "loaded": rng.random() < 0.4} for name in rng.sample("xyz", 2)]

    await mesh.pool(required_labels={"zone": "a"}, max_concurrency=3)
    workers = await asyncio.gather(
        *(
            mesh.ready(f"w{n}", rng.randint(1, 4), models=offers(), labels={"zone": "ab"[n % 2]})
            for n in range(8)
        )
    )
    for _ in range(1_500):
        wanted = {"model": rng.choice("xyz"), "pool": rng.choice([None, "p"])}
        best = mesh.registry.selector.explain(workload(**wanted), workers).eligible_workers[:1]
        chosen = mesh.registry.selector.choose(workload(**wanted))
        assert best == ([chosen.worker_id] if chosen else [])
        if chosen:
            found += 1
            claims.append(mesh.claim(chosen, **wanted))
        if claims and rng.random() < 0.6:
            claims.pop(rng.randrange(len(claims))).release()
        if rng.random() < 0.2:
            mesh.beat(rng.choice(workers), health=rng.choice(["HEALTHY"] * 3 + ["DEGRADED"]), models=offers())
    assert 500 < found < 1_400


async def test_running_ops_use_up_a_workers_resources_but_for_vram(mesh):
    worker = await mesh.ready(concurrency=9, resource_profile={"cpu": 0.3, "vram": 8})
    op = {"kind": "process/run", "resources": {"cpu": 0.1, "vram": 8}}
    claims = [mesh.claim(worker, **op) for _ in range(3)]
    waiting = asyncio.create_task(mesh.registry.selector.wait_for(workload(**op)))
    await asyncio.sleep(0)
    assert not waiting.done() and mesh.registry.selector.choose(workload(kind="process/run")) is worker
    claims.pop().release()
    assert await waiting is worker
    for claim in claims:
        claim.release()
    assert worker.claimed_resources == {}


@pytest.mark.parametrize("amount", [-1, "-1", float("nan"), True, "lots", None])
def test_an_amount_is_a_number_from_zero_or_a_size(amount):
    assert amounts({"a": 0.5, "b": "1.5", "c": "1KiB", "d": 2}, "r") == {
        "a": 0.5,
        "b": 1.5,
        "c": 1024,
        "d": 2,
    }
    with pytest.raises(InvalidInput, match="`r` has cpu"):
        amounts({"cpu": amount}, "r")


async def test_a_choice_follows_a_worker_or_a_pool_that_changes(mesh):
    wanted, pool = workload(pool="p", labels={"zone": "a"}), await mesh.pool()
    worker = await mesh.ready()
    assert mesh.registry.selector.choose(wanted) is None
    await mesh.register(labels={"zone": "a"})
    assert mesh.registry.selector.choose(wanted) is worker
    await mesh.registry.pools.replace(
        "default", pool.pool_id, PoolDefinition(name="p", capabilities=("gpu",))
    )
    assert mesh.registry.selector.choose(wanted) is None
    await mesh.register(labels={"zone": "a"}, capabilities=["gpu"])
    assert mesh.registry.selector.choose(wanted) is worker
    await mesh.registry.delete(worker.worker_id)
    assert mesh.registry.selector.choose(wanted) is None


async def test_a_pool_counts_the_claims_made_through_it_on_all_its_workers(mesh):
    first, second = await mesh.ready("a", 5), await mesh.ready("b", 5)
    pool = await mesh.pool(max_concurrency=2)
    mesh.claim(first, pool="p")
    mesh.claim(second, pool=pool.pool_id)
    mesh.claim(second)
    refusals = mesh.registry.selector.explain(workload(pool="p"), [first, second]).ineligible_workers
    assert [refusal.code for refusal in refusals] == ["pool_full"] * 2

    waiting = asyncio.create_task(mesh.registry.selector.wait_for(workload(pool="p")))
    await asyncio.sleep(0)
    await mesh.registry.delete(first.worker_id)
    assert await waiting is second
    mesh.claim(second, pool="p")
    await mesh.registry.pools.replace("default", pool.pool_id, PoolDefinition(name="q", max_concurrency=2))
    assert mesh.registry.selector.choose(workload(pool="q")) is None


async def test_waiters_get_a_worker_in_their_order_as_room_appears(mesh):
    served = []

    async def run(n):
        with mesh.claim(await mesh.registry.selector.wait_for(workload(pool="p")), pool="p") as claim:
            served.append((n, len(claim.worker.claims)))
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(run(n)) for n in range(5)]
    await mesh.ready(concurrency=1)
    tasks.pop(2).cancel()
    assert served == []
    await mesh.pool()
    await asyncio.gather(*tasks)
    assert served == [(0, 1), (1, 1), (3, 1), (4, 1)]


async def test_a_caller_adds_a_condition_of_its_own(mesh):
    _, second = await mesh.ready("a"), await mesh.ready("b")
    connected = set()
    waiting = asyncio.create_task(
        mesh.registry.selector.wait_for(workload(), lambda worker: worker.name in connected)
    )
    await asyncio.sleep(0)
    connected.add("b")
    mesh.registry.selector.wake()
    assert await waiting is second
