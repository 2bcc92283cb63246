"""From a release in one process until a waiter in another holds the slot, against Redis's LPUSH to BLPOP.

Both sides are Python, Redis through redis-py with hiredis. Nothing is pinned: three processes take part.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import redis

import slotwise
from bench.harness import Row, alternate
from bench.peers.servers import redis_server, scratch

# Long enough for the waiter to be asleep, as a real one would be.
SETTLE_S = 0.002


def wait_in_slotwise(pipe: Connection, folder: Path) -> None:
    with slotwise.Scheduler(folder) as scheduler:
        while pipe.recv():
            outcome = scheduler.acquire("gpu", agent="waiter")
            held_at = time.monotonic()
            assert outcome.admitted is not None
            scheduler.release(outcome.admitted)
            pipe.send(held_at)


def wait_in_redis(pipe: Connection, port: int) -> None:
    with redis.Redis("127.0.0.1", port) as client:
        while pipe.recv():
            popped = client.blpop(["slot"])
            held_at = time.monotonic()
            assert popped is not None
            pipe.send(held_at)


def median_us(
    pipe: Connection, hold: Callable[[], Callable[[], object]], waiting: Callable[[], object], count: int
) -> float:
    delays = []
    for _ in range(count):
        release = hold()
        pipe.send(True)
        while not waiting():
            time.sleep(SETTLE_S / 10)
        time.sleep(SETTLE_S)
        released_at = time.monotonic()
        release()
        delays.append(pipe.recv() - released_at)
    return statistics.median(delays) * 1e6


def run(quick: bool = False) -> list[Row]:
    count, rounds = (100, 2) if quick else (300, 7)
    context = multiprocessing.get_context("spawn")
    with (
        scratch() as folder,
        slotwise.Scheduler(folder, durability="process") as scheduler,
        redis_server("everysec", core=None) as server,
    ):
        scheduler.register_resource("gpu", capacity=1)
        pipes, waiters = [], []
        for target, where in ((wait_in_slotwise, folder), (wait_in_redis, server.port)):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            waiters.append(context.Process(target=target, args=(theirs, where), daemon=True))
            waiters[-1].start()

        def hold_slot() -> Callable[[], object]:
            admitted = scheduler.acquire("gpu", agent="holder").admitted
            assert admitted is not None
            return lambda: scheduler.release(admitted)

        samples = alternate(
            {
                "slotwise": lambda: median_us(
                    pipes[0], hold_slot, lambda: scheduler.status(limit=0).aggregate.queue_depth, count
                ),
                "redis": lambda: median_us(
                    pipes[1],
                    lambda: lambda: server.client.lpush("slot", 0),
                    lambda: server.client.info("clients")["blocked_clients"],
                    count,
                ),
            },
            rounds,
        )
        for pipe, waiter in zip(pipes, waiters, strict=True):
            pipe.send(False)
            waiter.join()
    return [
        Row(
            "Hand-off to another process, median",
            samples["slotwise"],
            samples["redis"],
            "µs",
            "Redis BLPOP",
            "<= 3",
        )
    ]
