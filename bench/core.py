"""The embedded scheduler against a Python one on LMDB B-trees, and against itself as its queue grows."""

import contextlib
import gc
import heapq
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import slotwise
from bench.harness import Row, alternate
from bench.peers.btree import BTreeScheduler
from bench.peers.servers import MAX_QUEUE, scratch

BATCH = 32
ENQUEUE = {"op": "enqueue", "resource_id": "gpu", "logical_agent_id": "bench"}
# Bases this far apart are never reordered by aging, so the order of admission can be worked out beforehand.
BASE_STEP = 10_000

Command = dict[str, Any]


@contextlib.contextmanager
def native() -> Iterator[slotwise.Scheduler]:
    with scratch() as folder, slotwise.Scheduler(folder, durability="process") as scheduler:
        scheduler.register_resource("gpu", capacity=BATCH, max_queue=MAX_QUEUE)
        yield scheduler


@contextlib.contextmanager
def baseline() -> Iterator[BTreeScheduler]:
    with scratch() as folder, contextlib.closing(BTreeScheduler(folder)) as scheduler:
        scheduler.register_resource("gpu", capacity=BATCH)
        yield scheduler


def releases(admissions: list[Command]) -> list[Command]:
    """A reply that is not an admission has no lease, and stops the benchmark here."""
    return [
        {
            "op": "release",
            "inference_request_id": reply["inference_request_id"],
            "lease_id": reply["admitted"]["lease"]["lease_id"],
        }
        for reply in admissions
    ]


class Pipeline:
    """A step is one commit of 32 whole cycles: it releases 32 holders, and enqueues 32 that are admitted."""

    def __init__(self, scheduler: slotwise.Scheduler | BTreeScheduler) -> None:
        self._scheduler, self._holders = scheduler, scheduler.batch([ENQUEUE] * BATCH)

    def step(self) -> None:
        self._holders = self._scheduler.batch(releases(self._holders) + [ENQUEUE] * BATCH)[BATCH:]


def cycle(scheduler: slotwise.Scheduler | BTreeScheduler) -> None:
    """Enqueues 32, which are admitted, in one commit, and releases them in another."""
    if scheduler.batch(releases(scheduler.batch([ENQUEUE] * BATCH)))[-1]["status"] != "released":
        raise RuntimeError("a release was refused")


class Backlog:
    """Keeps `depth` requests waiting. A step enqueues 32, releases 32, and claims the 32 admitted."""

    def __init__(self, scheduler: slotwise.Scheduler, depth: int, distinct_bases: bool) -> None:
        self._scheduler, self._depth, self._distinct = scheduler, depth, distinct_bases
        self._random = random.Random(depth)
        self._order: list[tuple[int, str]] = []
        self._ranks: set[int] = set()
        self._serial = self._head_rank = 0
        self._holders = scheduler.batch([ENQUEUE] * BATCH)
        for start in range(0, depth, 10_000):
            scheduler.batch([self._arrival() for _ in range(min(10_000, depth - start))])
        self._steps: Iterator[tuple[list[Command], list[Command]]] = iter(())

    def _arrival(self) -> Command:
        """With distinct bases, it lands at a random place in the queue."""
        self._serial += 1
        request_id, rank = f"b{self._serial:014x}", 0
        while self._distinct and (not rank or rank in self._ranks):
            rank = self._head_rank + self._random.randrange(1, 16 * self._depth)
        self._ranks.add(rank)
        heapq.heappush(self._order, (rank, request_id))
        return ENQUEUE | {"inference_request_id": request_id, "priority": {"base": -rank * BASE_STEP}}

    def _next_admitted(self) -> Command:
        self._head_rank, request_id = heapq.heappop(self._order)
        return {"op": "get", "inference_request_id": request_id}

    def plan(self, steps: int) -> None:
        self._steps = iter(
            [
                ([self._arrival() for _ in range(BATCH)], [self._next_admitted() for _ in range(BATCH)])
                for _ in range(steps)
            ]
        )
        gc.freeze()  # The plan is the benchmark's, and the collector's time on it must not count.

    def step(self) -> None:
        arrivals, claims = next(self._steps)
        self._holders = self._scheduler.batch(arrivals + releases(self._holders) + claims)[-BATCH:]


def microseconds_per_cycle(step: Callable[[], None], steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - started) / steps / BATCH * 1e6


def against_btree(steps: int, rounds: int, two_commits: bool) -> Row:
    with native() as ours, baseline() as theirs:
        step, peer_step = (
            partial(cycle, each) if two_commits else Pipeline(each).step for each in (ours, theirs)
        )
        samples = alternate(
            {
                "native": lambda: 1e6 / microseconds_per_cycle(step, 6 * steps),
                "baseline": lambda: 1e6 / microseconds_per_cycle(peer_step, steps),
            },
            rounds,
        )
    name = f"Enqueue-admit-release, 32 cycles in {'two commits' if two_commits else 'one commit'}"
    target = "" if two_commits else ">= 6"
    return Row(name, samples["native"], samples["baseline"], "cycles/s", "Python on LMDB B-trees", target)


def flatness(depth: int, distinct_bases: bool, steps: int, rounds: int) -> Row:
    def timed(backlog: Backlog) -> float:
        backlog.plan(steps)
        return microseconds_per_cycle(backlog.step, steps)

    with native() as one, native() as other:
        deep, shallow = Backlog(one, depth, distinct_bases), Backlog(other, 1_000, distinct_bases)
        samples = alternate({"deep": lambda: timed(deep), "shallow": lambda: timed(shallow)}, rounds)
    gc.unfreeze()
    name = f"A cycle with {depth:,} waiting, {'every base different' if distinct_bases else 'one base'}"
    return Row(name, samples["deep"], samples["shallow"], "µs", "1,000 waiting", "<= 2")


def run(quick: bool = False) -> list[Row]:
    depth, steps, rounds = (100_000, 200, 3) if quick else (1_000_000, 2_000, 7)
    return [
        *(against_btree(steps // 4, rounds, two_commits) for two_commits in (False, True)),
        *(flatness(depth, distinct_bases, steps, rounds) for distinct_bases in (False, True)),
    ]
