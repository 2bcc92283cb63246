"""Random commands through several schedulers, under constant cleaning and failing commits. A seed replays."""

import asyncio
import contextlib
import random
import threading

import lmdb
import pytest

from slotwise import AsyncScheduler, Conflict, InvalidInput, NotFound, QueueFull, StorageError
from slotwise.admission import committer
from slotwise.ledger import entries
from tests.support.scheduling import PATIENCE_S

RESOURCES = ("gpu", "cpu")
IDS = [f"r{number}" for number in range(30)]


class Simulation:
    def __init__(self, seed, open_scheduler, clock):
        self.rng, self.clock, self._open = random.Random(seed), clock, open_scheduler
        self.schedulers = [self.open() for _ in range(3)]
        self.laggard = self.open()
        self.leases, self.holders, self.last_token = {}, {}, 0
        self.fail_next_commit = False

    def open(self):
        scheduler = self._open()
        scheduler.store.machine.slack_bytes = 0
        return scheduler

    def register(self, scheduler):
        pick = self.rng.choice
        capacity = pick([0, 1, 2, 3, 3, 4, 5])
        scheduler.register_resource(
            pick(RESOURCES),
            capacity=capacity,
            state=pick(["available"] * 7 + ["unavailable"]),
            reserved_slots=pick([0, 0, min(1, capacity)]),
            fairness=pick(["none", "tokens"]),
            weights=pick([{}, {"a": 3, "b": 0.5}]),
            max_per_agent=pick([None, None, 1, 2]),
            max_queue=pick([4, 100, 100]),
            policy=pick(
                [{}, {"history": 0}, {"aging_interval_ms": 700, "history": 2}, {"max_preemptions": 1}]
            ),
        )

    def set_policy(self, scheduler):
        policy = {"history": self.rng.choice([1, 3]), "interactive_boost": self.rng.choice([1, 100])}
        scheduler.set_policy(policy)

    def recreate(self, scheduler):
        resource = self.rng.choice(RESOURCES)
        doomed = [each for each in scheduler.status().queue if each.resource_id == resource]
        scheduler.batch(
            [{"op": "cancel", "inference_request_id": each.inference_request_id} for each in doomed]
        )
        self.check()
        scheduler.delete_resource(resource)
        self.check()
        scheduler.register_resource(resource, capacity=2)

    def command(self):
        pick = self.rng.choice
        op = pick(
            ["enqueue"] * 7 + ["release"] * 3 + ["renew", "requeue", "cancel", "get", "get", "reprioritize"]
        )
        command = {"op": op, "inference_request_id": pick(IDS)}
        if op in ("enqueue", "reprioritize"):
            command["priority"] = {"base": self.rng.randint(-2, 2), "interactive": self.rng.random() < 0.25}
        if op == "enqueue":
            command |= {
                "resource_id": pick(RESOURCES),
                "logical_agent_id": pick("abc"),
                "slots": pick([1, 1, 1, 1, 2, 3]),
                "preemptible": pick([False, True]),
                "lease_duration_ms": pick([None, 20_000]),
                "queue_wait_timeout_ms": pick([None, None, 15_000]),
                "estimated_input_tokens": self.rng.randrange(500),
            }
        elif op in ("release", "renew", "requeue") and self.leases:
            id = pick(list(self.leases))
            command |= {"inference_request_id": id, "lease_id": self.leases[id]}
            command |= {"usage": {"output": self.rng.randrange(900)}} if op == "release" else {}
            command |= {"preemptible": pick([None, False, True])} if op == "renew" else {}
        return command

    def send(self, scheduler):
        commands = [self.command() for _ in range(self.rng.choice([1, 1, 2, 8]))]
        for command, result in zip(commands, scheduler.batch(commands), strict=True):
            id = command["inference_request_id"]
            if result["status"] == "admitted":
                self.leases[id] = result["admitted"]["lease"]["lease_id"]
            elif result["status"] in ("released", "not_found"):
                self.leases.pop(id, None)

    def fail(self, scheduler):
        before = picture(scheduler)
        self.fail_next_commit = True
        with contextlib.suppress(StorageError):
            self.send(scheduler)
        self.fail_next_commit = False
        assert picture(scheduler) == before

    def tick(self, scheduler):
        self.clock.advance(self.rng.choice([1, 300, 2_500, 6_000]))

    def preempt(self, scheduler):
        scheduler.preempt(self.rng.choice(RESOURCES))

    def reopen(self, scheduler):
        scheduler.close()
        self.schedulers[self.schedulers.index(scheduler)] = self.open()

    def step(self):
        weights = {self.send: 60, self.tick: 14, self.register: 8, self.fail: 6, self.reopen: 3}
        weights |= {self.set_policy: 2, self.recreate: 2, self.preempt: 1}
        [action] = self.rng.choices(list(weights), list(weights.values()))
        with contextlib.suppress(Conflict, InvalidInput, NotFound, QueueFull):
            action(self.rng.choice(self.schedulers))
        self.check()

    def check(self):
        status, resources, _ = first = picture(self.schedulers[0])
        with self.open() as fresh:
            for other in self.schedulers[1:] + [fresh] + [self.laggard] * (self.rng.random() < 0.05):
                assert picture(other) == first

        holders = {each.fencing_token: each for each in status.queue if each.state == "RUNNING"}
        arrivals = [each for token, each in holders.items() if token not in self.holders]
        assert all(each.fencing_token > self.last_token for each in arrivals)
        assert all(
            each.slot == self.holders[token].slot for token, each in holders.items() if token in self.holders
        )
        assert all(each.expires_at_ms > self.clock() for each in holders.values())
        self.holders, self.last_token = holders, max([self.last_token, *holders])

        for resource, totals in zip(resources, status.resources, strict=True):
            here = [each for each in status.queue if each.resource_id == resource.resource_id]
            running = [each for each in here if each.state == "RUNNING"]
            waiting = [each for each in here if each.state == "QUEUED"]
            slots = [slot for each in running for slot in self.slots_of(each)]
            assert len(set(slots)) == len(slots) == sum(each.slots for each in running) == totals.busy_slots
            assert totals.queue_depth == len(waiting)
            for each in arrivals:
                if each in running:
                    assert resource.state == "available"
                    assert len(slots) <= resource.capacity
                    assert max(self.slots_of(each)) < resource.capacity
                    assert running_for(each, running) <= (resource.max_per_agent or len(running))
            assert not is_idling(resource, running, waiting)

    def slots_of(self, holder):
        lease = (
            self.schedulers[0]
            .admission_status(holder.inference_request_id, owner_id="onlooker")
            .admitted.lease
        )
        return lease.slots or (lease.slot,)


def picture(scheduler):
    """All that can be seen of the state. An onlooker's questions claim no lease."""
    questions = [{"op": "get", "inference_request_id": id, "owner_id": "onlooker"} for id in IDS]
    spans = sorted(map(repr, scheduler._call("timeline", {})["spans"]))
    return scheduler.status(), scheduler.list_resources(), (scheduler.batch(questions), spans)


def running_for(request, running):
    return sum(each.logical_agent_id == request.logical_agent_id for each in running)


def is_idling(resource, running, waiting):
    """Whether there are eligible waiters and all would fit. One that does not may hold the others back."""
    free = resource.capacity - sum(each.slots for each in running)
    in_reserve = sum(each.slots for each in running if each.priority_class == "interactive")
    fits = []
    for each in waiting:
        reserved = 0 if each.priority_class == "interactive" else resource.reserved_slots
        capped = running_for(each, running) >= (resource.max_per_agent or len(running) + 1)
        if not capped and each.slots <= resource.capacity - reserved:
            fits.append(each.slots <= free - max(0, reserved - in_reserve))
    return resource.state == "available" and bool(fits) and all(fits)


@pytest.mark.parametrize("seed", range(8))
def test_replicas_agree_and_no_slot_is_overbooked_or_wasted(open_scheduler, clock, monkeypatch, seed):
    simulation, append = Simulation(seed, open_scheduler, clock), entries.Entries.append

    def append_or_fail(*arguments):
        append(*arguments)
        if simulation.fail_next_commit and threading.current_thread() is threading.main_thread():
            raise lmdb.DiskError("injected")

    monkeypatch.setattr(entries.Entries, "append", append_or_fail)
    monkeypatch.setattr(entries, "KEPT_BYTES", 0)
    monkeypatch.setattr(entries, "TRIM_EVERY_BYTES", 1)
    for resource in RESOURCES:
        simulation.laggard.register_resource(resource, capacity=3)
    for _ in range(150):
        simulation.step()
    assert simulation.last_token
    assert simulation.schedulers[0].store.machine.needed_from > 0


@pytest.mark.parametrize("seed", range(3))
async def test_failing_commits_and_reloads_strand_no_waiter(tmp_path, monkeypatch, seed):
    rng, append, slots = random.Random(seed), entries.Entries.append, set()

    def append_or_fail(*arguments):
        append(*arguments)
        if rng.random() < 0.1:
            raise lmdb.DiskError("injected")

    async def insist(call, *arguments, **options):
        while True:
            with contextlib.suppress(StorageError):
                return await call(*arguments, **options)

    async def work(scheduler):
        for _ in range(15):
            admitted = (await insist(scheduler.acquire, "gpu", agent="a", base=rng.randrange(3))).admitted
            assert admitted.slot not in slots
            slots.add(admitted.slot)
            await asyncio.sleep(0)
            slots.remove(admitted.slot)
            assert (await insist(scheduler.release, admitted)).status == "released"

    async with AsyncScheduler(tmp_path, durability="process") as one, AsyncScheduler(tmp_path) as other:
        await one.register_resource("gpu", capacity=2, policy={"history": 3})
        one.store.machine.slack_bytes = other.store.machine.slack_bytes = 0
        monkeypatch.setattr(entries, "KEPT_BYTES", 0)
        monkeypatch.setattr(entries, "TRIM_EVERY_BYTES", 1)
        monkeypatch.setattr(entries.Entries, "append", append_or_fail)
        monkeypatch.setattr(committer, "RETRY_S", 0.005)
        await asyncio.wait_for(asyncio.gather(*map(work, (one, other) * 5)), PATIENCE_S)
        status = await one.status()
        assert (status.queue, status.aggregate.completed_count) == ([], 150)
