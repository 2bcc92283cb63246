"""Mixed traffic against a server and a worker, whose memory, descriptors, threads and children stay flat."""

import asyncio
import math
import random
import subprocess
import time
from collections import Counter

import aiohttp

from tests.soak.gauges import Sample, floors, leaks
from tests.soak.report import Report
from tests.soak.traffic import PERIODS_S, REPLY_TOKENS, Traffic
from tests.support.fake_runner import FakeRunner
from tests.support.server import Server, eventually
from tests.support.workers import Worker, capacity, model_table

ACT_TIMEOUT_S = 60
# What is kept for a while is kept briefly, so that it has reached its bound by the end of the first quarter.
CONFIG = """
[policy]
history = 100
[jobs]
retention = "20s"
[mesh]
heartbeat_interval = 0.5
[resources.gpu]
capacity = 2
[resources.closed]
capacity = 0
"""
GAUGES = {
    "anonymous_mib": "resident anonymous memory, MiB",
    "mapped_mib": "resident file pages, MiB (not judged)",
    "descriptors": "descriptors",
    "threads": "threads",
    "children": "child processes",
}


def run(folder, arguments):
    fake = FakeRunner(folder, tokens=REPLY_TOKENS, token_ms=5)
    models = model_table(folder, "near") + model_table(folder, "brief")
    report = Report()
    with (
        Server(folder / "server", CONFIG + fake.config() + models) as server,
        Worker(server, "worker", {"far": "parallel = 2"}) as worker,
    ):
        worker.joined()
        eventually(lambda: capacity(server, "far"))
        pids = {"server": server.pid, "worker": worker.process.pid}
        acts, samples, sizes = asyncio.run(load(server, pids, arguments, report))
    report.require_clean_log(server.log_path)

    rarest = min(acts[act] for act in PERIODS_S)
    report.require(rarest, "some kind of act never succeeded")
    report.figures[f"Acts of {len(PERIODS_S)} kinds / of the rarest kind"] = f"{acts.total()} / {rarest}"
    report.figures["The lowest of each gauge"] = "second quarter -> last quarter"
    for name, series in samples.items():
        early, late = floors(series)
        for gauge, label in GAUGES.items():
            change = " -> ".join(str(round(getattr(floor, gauge), 1)) for floor in (early, late))
            report.figures[f"  {name}: {label}"] = change
        report.violations += [
            f"the {name}'s {each} did not stay flat"
            for each in leaks(series, arguments.growth_mib, arguments.growth_count)
        ]
    report.figures["Data directory after each quarter, MiB"] = ", ".join(f"{each:.1f}" for each in sizes)
    return report


async def load(server, pids, arguments, report):
    """How often each act succeeded, each process's samples, and the sizes of the data directory."""
    ends_at, acts = time.monotonic() + arguments.seconds, Counter()
    samples, sizes = {name: [] for name in pids}, []

    async def repeat(act, period_s):
        # A session for each act, since a connection that the lane has handed to aiohttp stays there.
        async with aiohttp.ClientSession(server.url, headers=server.headers) as session:
            traffic = Traffic(server, session, random.Random(f"{arguments.seed} {act.__name__}"))
            while (started := time.monotonic()) < ends_at:
                try:
                    await asyncio.wait_for(act(traffic), ACT_TIMEOUT_S)
                    acts[act] += 1
                except Exception as failure:
                    report.violations.append(f"{act.__name__} failed: {failure!r}")
                await asyncio.sleep(started + period_s - time.monotonic())

    async def sample():
        count = 4 * math.ceil(arguments.seconds / 4)
        for left in reversed(range(count)):
            await asyncio.sleep(ends_at - arguments.seconds * left / count - time.monotonic())
            for name, pid in pids.items():
                samples[name].append(Sample.of(pid))
            if left % (count // 4) == 0:
                sizes.append(size_mib(server.data_dir))

    await asyncio.gather(sample(), *(repeat(*each) for each in PERIODS_S.items()))
    return acts, samples, sizes


def size_mib(folder):
    # `du` complains of the scratch folders that vanish under it, and counts the rest.
    usage = subprocess.run(["du", "-sk", folder], capture_output=True, check=False)
    return int(usage.stdout.split()[0]) / 1024
