"""The lifecycle, claims, silence and storage, in one process."""

import asyncio
import contextlib
from typing import get_args

import pytest

from slotwise import limits
from slotwise.errors import Conflict, NotFound, QueueFull, StorageError
from slotwise.mesh.records import Lifecycle, Reconciliation
from slotwise.mesh.store import MeshStore
from tests.mesh.rig import FORGET_S, TIMEOUT_S, WORKER, until


def reconcile(mesh, worker, *known):
    return mesh.registry.reconcile(worker.worker_id, Reconciliation(known_claims=list(known)))


async def worker_in(mesh, state):
    worker = await mesh.register(concurrency=1)
    if state != "REGISTERED":
        mesh.beat(worker)
    if state in ("BUSY", "DRAINING"):
        mesh.claim(worker)
    if state in ("DRAINING", "OFFLINE", "RECOVERING"):
        await mesh.registry.drain(worker.worker_id)
    if state == "RECOVERING":
        await mesh.registry.recover(worker.worker_id)
    assert worker.lifecycle == state
    return worker


# The columns are REGISTERED, READY, BUSY, DRAINING, OFFLINE and RECOVERING. A dash is a conflict.
MOVES = {
    "heartbeat": "READY READY BUSY DRAINING - RECOVERING",
    "reconcile": "REGISTERED READY BUSY DRAINING - READY",
    "drain": "OFFLINE OFFLINE DRAINING DRAINING - OFFLINE",
    "recover": "- - - RECOVERING RECOVERING RECOVERING",
    "register": "REGISTERED READY BUSY DRAINING OFFLINE RECOVERING",
}


@pytest.mark.parametrize("event", MOVES)
async def test_every_move_from_every_state(mesh, event):
    found = []
    for state in get_args(Lifecycle):
        worker = await worker_in(mesh, state)
        try:
            if event == "heartbeat":
                mesh.beat(worker)
            elif event == "reconcile":
                reconcile(mesh, worker, *worker.claims)
            elif event == "register":
                await mesh.register(concurrency=1)
            else:
                await getattr(mesh.registry, event)(worker.worker_id)
            found.append(worker.lifecycle)
        except Conflict:
            assert worker.lifecycle == state
            found.append("-")
        await mesh.registry.delete(worker.worker_id)
    assert found == MOVES[event].split()


async def test_granted_capabilities_are_those_declared_and_listed_and_their_version_follows_them(mesh):
    worker = await mesh.register(capabilities=["gpu", "tpu"])
    assert (worker.granted_capabilities, worker.capability_version) == (("gpu",), 1)
    await mesh.register(capabilities=["tpu", "gpu", "npu"], labels={"a": "b"})
    assert worker.capability_version == 1
    await mesh.register(capabilities=["gpu", "tpu"], grant=mesh.issue(*WORKER, "worker:capability:tpu"))
    assert (worker.granted_capabilities, worker.capability_version) == (("tpu",), 2)
    assert mesh.beat(worker, capability_version=99).capability_version == 2
    await mesh.register(capabilities=["gpu", "tpu"], grant=mesh.issue("admin", "worker:capability:gpu"))
    assert worker.granted_capabilities == ("gpu",)


async def test_registrations_that_race_under_one_name_make_one_worker(mesh):
    workers = await asyncio.gather(*(mesh.register(version=str(n)) for n in range(5)))
    assert mesh.registry.list() == workers[:1] and workers[0].version == "4"


async def test_the_server_counts_claims_and_a_late_heartbeat_cannot_change_them(mesh):
    worker = await mesh.ready()
    first, second = mesh.claim(worker), mesh.claim(worker)
    full = {"capacity": {"concurrency": 2, "active": 2}, "running_claims": list(worker.claims)}
    assert worker.claims == ["r@1", "r@2"]
    with pytest.raises(Conflict, match="BUSY"):
        mesh.claim(worker)

    mesh.beat(worker, capacity={"concurrency": 2, "active": 0})
    assert (worker.lifecycle, worker.capacity.active) == ("BUSY", 2)
    first.release()
    first.release()
    mesh.beat(worker, **full)
    assert (worker.lifecycle, worker.capacity.active, worker.claims) == ("READY", 1, [second.claim_id])


async def test_a_worker_is_busy_by_its_concurrency_and_its_own_load(mesh):
    worker = await mesh.ready()
    for capacity, state in [((2, 2), "BUSY"), ((3, 2), "READY"), ((0, 0), "BUSY"), ((1, 0), "READY")]:
        mesh.beat(worker, capacity=dict(zip(("concurrency", "active"), capacity, strict=True)))
        assert (worker.lifecycle, worker.claims) == (state, [])


async def test_a_drain_lets_claims_end_and_then_goes_offline(mesh):
    worker = await mesh.ready()
    seen = []
    mesh.registry.subscribe(lambda worker: seen.append(worker.lifecycle))
    with mesh.claim(worker), mesh.claim(worker):
        await mesh.registry.drain(worker.worker_id)
        with pytest.raises(Conflict, match="DRAINING"):
            mesh.claim(worker)
    assert (seen, worker.health, mesh.fences) == (["DRAINING", "OFFLINE"], "HEALTHY", [])


async def test_only_a_manager_undoes_a_managers_drain_whatever_happens_between(mesh):
    worker = await mesh.ready()
    with mesh.claim(worker):
        for by in ("worker", "manager", "worker"):
            await mesh.registry.drain(worker.worker_id, by)
    await mesh.restart()
    worker = await mesh.register()
    with pytest.raises(Conflict, match="a manager drained"):
        await mesh.registry.recover(worker.worker_id, "worker")
    await mesh.registry.recover(worker.worker_id, "manager")
    assert reconcile(mesh, worker).worker.lifecycle == "READY"


async def test_a_worker_that_drained_itself_joins_again(mesh):
    worker = await mesh.ready()
    await mesh.registry.drain(worker.worker_id, "worker")
    assert await mesh.register() is worker
    await mesh.registry.recover(worker.worker_id, "worker")
    assert reconcile(mesh, worker).worker.lifecycle == "READY"


async def test_silence_fences_and_the_worker_comes_back_by_itself(mesh):
    quiet, lively = await mesh.ready("quiet"), await mesh.ready("lively")
    claim = mesh.claim(quiet)
    mesh.now_s += TIMEOUT_S / 2
    mesh.beat(lively)
    mesh.now_s += TIMEOUT_S / 2
    await until(lambda: mesh.fences)
    assert (quiet.lifecycle, quiet.health, quiet.claims) == ("OFFLINE", "UNHEALTHY", [])
    assert (lively.lifecycle, claim.fenced) == ("READY", "silence")
    assert not mesh.registry.holds(quiet.worker_id, claim.claim_id)

    with pytest.raises(Conflict, match="OFFLINE"):
        mesh.beat(quiet, running_claims=[claim.claim_id])
    await mesh.registry.recover(quiet.worker_id, "worker")
    assert reconcile(mesh, quiet, claim.claim_id).fenced_claims == [claim.claim_id]
    claim.release()
    assert (quiet.lifecycle, quiet.health, quiet.capacity.active) == ("READY", "HEALTHY", 0)
    assert mesh.fences == ["silence"]


async def test_an_offline_worker_is_forgotten_unless_a_manager_drained_it_or_a_pool_names_it(mesh):
    def names():
        return [worker.name for worker in mesh.registry.list()]

    drained, pooled, left = [await mesh.ready(name) for name in ("drained", "pooled", "left")]
    await mesh.ready("silent")
    pool = await mesh.pool(worker_ids=(pooled.worker_id,))
    await mesh.registry.drain(drained.worker_id, "manager")
    for worker in pooled, left:
        await mesh.registry.drain(worker.worker_id, "worker")
    mesh.now_s += FORGET_S
    await until(lambda: names() == ["drained", "pooled", "silent"])

    await mesh.restart()
    assert names() == ["drained", "pooled", "silent"]
    await mesh.registry.pools.delete("default", pool.pool_id)
    await until(lambda: mesh.pass_time(FORGET_S) or names() == ["drained"])
    assert (await mesh.register("drained")).lifecycle == "OFFLINE"
    assert (await mesh.register("left")).worker_id != left.worker_id


async def test_a_worker_that_came_back_is_not_forgotten(mesh):
    back, gone = await mesh.ready("back"), await mesh.ready("gone")
    for worker in back, gone:
        await mesh.registry.drain(worker.worker_id, "worker")
    mesh.now_s += FORGET_S - TIMEOUT_S / 2
    await mesh.registry.recover(back.worker_id, "worker")
    mesh.now_s += TIMEOUT_S / 2
    await until(lambda: mesh.registry.get(gone.worker_id) is None)
    assert mesh.registry.list() == [back]


async def test_reconcile_keeps_what_both_sides_have_and_tells_attempts_apart(mesh):
    worker = await mesh.ready(concurrency=3)
    with mesh.claim(worker, "again") as old:
        pass
    again, forgotten = mesh.claim(worker, "again"), mesh.claim(worker, "forgotten")
    reply = reconcile(mesh, worker, old.claim_id, again.claim_id)
    assert reply.authoritative_claims == worker.claims == [again.claim_id]
    assert reply.fenced_claims == [old.claim_id, forgotten.claim_id]
    assert mesh.fences == ["reconciled"]


async def test_deletion_fences_every_claim_even_if_a_holder_fails(mesh, caplog):
    worker = await mesh.ready()
    mesh.claim(worker).on_fenced = lambda reason: 1 / 0
    mesh.claim(worker)
    await mesh.registry.delete(worker.worker_id)
    assert mesh.fences == ["deleted"] and "failed to stop" in caplog.text
    await mesh.restart()
    with pytest.raises(NotFound):
        mesh.beat(worker)


async def test_a_restart_keeps_the_records_drops_the_claims_and_gives_a_fresh_timeout(mesh):
    busy, draining, gone = [await mesh.ready(name, 1, labels={"rack": name}) for name in "abc"]
    claim, pool = mesh.claim(busy), await mesh.pool(worker_ids=(busy.worker_id,))
    mesh.claim(draining)
    await mesh.registry.drain(draining.worker_id)
    await mesh.__aexit__()
    mesh.now_s += 1_000
    await mesh.__aenter__()

    busy, draining, gone = mesh.registry.list()
    assert [worker.lifecycle for worker in (busy, draining, gone)] == ["READY", "OFFLINE", "READY"]
    assert (busy.labels, busy.claims, mesh.registry.pools.list()) == ({"rack": "a"}, [], [pool])
    mesh.now_s += TIMEOUT_S / 2
    await mesh.registry.recover(busy.worker_id, "worker")
    assert reconcile(mesh, busy, claim.claim_id).fenced_claims == [claim.claim_id]
    mesh.now_s += TIMEOUT_S / 2
    await until(lambda: gone.lifecycle == "OFFLINE")
    assert busy.lifecycle == "READY"


async def test_heartbeats_and_claims_that_change_nothing_lasting_are_not_written(mesh, monkeypatch):
    worker = await mesh.ready(concurrency=1, models=[{"name": "m"}])
    saved = []
    monkeypatch.setattr(MeshStore, "save", lambda *arguments: saved.append(arguments))
    worker.last_seen = 0
    with mesh.claim(worker, model="m"):
        mesh.beat(
            worker, capacity={"concurrency": 1, "active": 1}, running_claims=["r@1"], models=[{"name": "m"}]
        )
    assert worker.last_seen > 0 and not saved
    mesh.beat(worker, models=[{"name": "m", "loaded": True}])
    assert len(saved) == 1


async def test_a_failing_disk_changes_nothing_and_is_caught_up_with(mesh, monkeypatch):
    worker, pool = await mesh.ready(), await mesh.pool()

    def fail(*_):
        raise StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(MeshStore, "_commit", fail)
        for call in (
            mesh.register("new"),
            mesh.register(version="2"),
            mesh.registry.drain(worker.worker_id),
            mesh.registry.delete(worker.worker_id),
            mesh.pool("new"),
            mesh.registry.pools.delete("default", pool.pool_id),
        ):
            with pytest.raises(StorageError):
                await call
        assert (worker.lifecycle, worker.version) == ("READY", "1")
        mesh.beat(worker, health="DEGRADED")
    await mesh.restart()
    assert (mesh.registry.list(), mesh.registry.pools.list()) == ([worker], [pool])


async def test_a_caller_that_hangs_up_leaves_the_disk_as_memory_is(mesh):
    registering = asyncio.create_task(mesh.register())
    await asyncio.sleep(0)
    registering.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await registering
    await mesh.restart()
    assert mesh.registry.list() == []


async def test_a_tenant_has_a_limit_of_workers(mesh, monkeypatch):
    monkeypatch.setattr(limits, "TENANT_WORKERS", 1)
    worker = await mesh.register("a")
    with pytest.raises(QueueFull, match="at most 1 workers"):
        await mesh.register("b")
    await mesh.register("a")
    await mesh.register("b", grant=mesh.issue(*WORKER, tenant_id="other"))
    await mesh.registry.delete(worker.worker_id)
    assert (await mesh.register("b")).name == "b"
