"""A controlled clock, waits on conditions, and child processes, for the tests of admission and the ledger."""

import asyncio
import contextlib
import subprocess
import sys
import textwrap
import time

START_MS = 1_800_000_000_000
PATIENCE_S = 20


class Clock:
    def __init__(self, now_ms=START_MS):
        self.now_ms = now_ms

    def __call__(self):
        return self.now_ms

    def advance(self, ms):
        self.now_ms += ms


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return result


async def until_depth(scheduler, depth):
    async with asyncio.timeout(PATIENCE_S):
        while (await scheduler.status(limit=0)).aggregate.queue_depth != depth:
            await asyncio.sleep(0.001)


def put(scheduler, request_id, resource="gpu", **options):
    return scheduler.enqueue(resource, inference_request_id=request_id, **{"agent": "a", **options})


def finish(scheduler, request_id, **options):
    outcome = scheduler.release(scheduler.admission_status(request_id).admitted, **options)
    assert outcome.status == "released"


def listed(scheduler, state):
    return [each.inference_request_id for each in scheduler.status(limit=1_000).queue if each.state == state]


def running(scheduler):
    return listed(scheduler, "RUNNING")


def queued(scheduler):
    return listed(scheduler, "QUEUED")


def ending(scheduler, request_id):
    outcome = scheduler.admission_status(request_id)
    return outcome.state, outcome.reason


@contextlib.contextmanager
def child(data_dir, code):
    """Runs `code` with `Scheduler`, `store` and `say` defined, and kills it on exit."""
    prelude = (
        "import functools, sys\n"
        "from slotwise import Scheduler\n"
        "store, say = sys.argv[1], functools.partial(print, flush=True)\n"
    )
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), str(data_dir)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def heard(process):
    return process.stdout.readline().strip()


def prompt(process):
    print(file=process.stdin, flush=True)
