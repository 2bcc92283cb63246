"""A person beside background work: `python -m bench.interactive [--quick] [PART ...]`.

Every server has the same file, slots, threads and requests. The peers ignore the priority header.
"""

import asyncio
import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from bench import inference
from bench.harness import CACHE, Row, free_port, running
from bench.inference import CONTEXT, SETTINGS, SLOTS, THREADS, Serving, ask
from slotwise import AsyncScheduler
from slotwise.core.caller import EMBEDDED
from slotwise.gateway.dialects.openai import Chat
from slotwise.gateway.service import Gateway
from slotwise.gateway.ticket import write_ticket
from slotwise.runners.pool import ModelPool
from slotwise.runners.settings import ModelSettings, RunnerSettings
from tests.support.models import real_llama_server, real_model

BATCH = {"X-Slotwise-Priority": "batch"}
INTERACTIVE = {"X-Slotwise-Priority": "interactive"}
FLOOD = 12
BACKLOG_AGE_MS = 600_000
WEIGHTS = {"flooder": 1, "first": 1, "second": 1, "third": 2}


def story(number: int) -> str:
    return f"Write a long story about sailor number {number} and the sea."


async def first_token_ms(client: aiohttp.ClientSession, number: int, model: str = "smol") -> float:
    """Each question is new, so no server has it in its prompt cache."""
    timed = await ask(client, f"{number} plus {number + 7} is what?", 2, model=model, headers=INTERACTIVE)
    return timed.first_token_s * 1000


@contextlib.contextmanager
def ollama(executable: str) -> Iterator[Serving]:
    with tempfile.TemporaryDirectory() as home:
        port = free_port()
        settings = {
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NUM_PARALLEL": str(SLOTS),
            "OLLAMA_NO_CLOUD": "1",
        }
        options = {"env": os.environ | settings | {"HOME": home, "OLLAMA_MODELS": f"{home}/models"}}
        recipe = Path(home, "Modelfile")
        recipe.write_text(
            f"FROM {real_model()}\nPARAMETER num_ctx {CONTEXT}\nPARAMETER num_thread {THREADS}\n"
        )
        with running([executable, "serve"], port=port, stderr=subprocess.DEVNULL, **options) as process:
            subprocess.run(
                [executable, "create", "smol", "-f", recipe], check=True, capture_output=True, **options
            )
            yield Serving(f"http://127.0.0.1:{port}", process.pid)


@dataclass
class Flooded:
    idle_ms: list[float]
    flooded_ms: list[float]
    finish_s: float
    tokens: int


async def under_flood(server: Serving, questions: int, flood: int, tokens: int) -> Flooded:
    async with inference.session(server) as client:
        await asyncio.gather(*(first_token_ms(client, number) for number in range(SLOTS)))
        idle_ms = [await first_token_ms(client, 100 + number) for number in range(questions)]

        # The flood's progress, and not the clock, spaces the questions: all come in its first third, on
        # any machine. None waits for the one before, which on a peer would outlast the flood.
        spacing = flood * tokens // (3 * questions)
        began_s, count = time.perf_counter(), itertools.count(1)
        asked: list[asyncio.Task[float]] = []

        def on_token() -> None:
            if next(count) % spacing == 0 and len(asked) < questions:
                if sum(not request.done() for request in background) <= SLOTS:
                    raise RuntimeError("the flood no longer saturates the server")
                asked.append(asyncio.create_task(first_token_ms(client, 200 + len(asked))))

        background = [
            asyncio.create_task(ask(client, story(number), tokens, headers=BATCH, on_token=on_token))
            for number in range(flood)
        ]
        produced = sum(timed.tokens for timed in await asyncio.gather(*background))
        if len(asked) < questions:
            raise RuntimeError(f"the flood ended after {produced} tokens and {len(asked)} questions")
        flooded_ms = await asyncio.gather(*asked)
        return Flooded(idle_ms, flooded_ms, time.perf_counter() - began_s, produced)


def flood(quick: bool) -> list[Row]:
    sizes = (2, 6, 24) if quick else (10, FLOOD, 128)
    servers = {
        "Slotwise": inference.slotwise(inference.real_config("smol")),
        "llama-server": inference.llama_server(),
    }
    if executable := shutil.which(CACHE / "ollama/bin/ollama") or shutil.which("ollama"):
        servers["Ollama"] = ollama(executable)
    else:
        print("Skipping Ollama: micromamba create -p .cache/ollama -c conda-forge 'ollama=0.24.*=cpu*'")
    results = {}
    for name, starting in servers.items():
        with starting as server:
            results[name] = asyncio.run(under_flood(server, *sizes))

    ours, alone = results.pop("Slotwise"), results["llama-server"]
    note = f"{SETTINGS}; {sizes[0]} questions beside {sizes[1]} requests of {sizes[2]} tokens"
    name = "First token under a batch flood"
    return [
        Row(name, ours.flooded_ms, ours.idle_ms, "ms", "Slotwise, idle", "<= 3", note),
        *(
            Row(
                name,
                ours.flooded_ms,
                peer.flooded_ms,
                "ms",
                peer_name,
                "<= 0.04",
                f"its flood: {peer.tokens} tokens",
            )
            for peer_name, peer in results.items()
        ),
        Row(
            "Time to finish the flood and the questions",
            [ours.finish_s],
            [alone.finish_s],
            "s",
            "llama-server",
            "<= 1.15",
            f"{ours.tokens} and {alone.tokens} tokens",
        ),
    ]


async def served_before_a_question(data_dir: Path) -> int:
    """Of an old backlog. All slots are held while the clock jumps, and then one is freed."""
    skew_ms, served = 0, list[str | None]()
    model = ModelSettings(source=str(real_model()), parallel=SLOTS, num_ctx=CONTEXT, num_threads=THREADS)
    async with contextlib.AsyncExitStack() as stack:
        scheduler = AsyncScheduler(data_dir, now=lambda: time.time_ns() // 1_000_000 + skew_ms)
        pool = ModelPool(await stack.enter_async_context(scheduler), data_dir)
        stack.push_async_callback(pool.close)
        await pool.configure(RunnerSettings(executable=str(real_llama_server())), {"smol": model})
        gateway = Gateway(scheduler, pool)

        async def call(priority: str | None) -> None:
            body = {"model": "smol", "messages": [{"role": "user", "content": story(0)}], "max_tokens": 1}
            chat = Chat(body)
            await gateway.answer(write_ticket(pool.catalogue, chat.body, EMBEDDED, priority=priority), chat)
            served.append(priority)

        async def until_queued(count: int) -> None:
            async with asyncio.timeout(60):
                while sum(each.state == "QUEUED" for each in (await scheduler.status()).queue) < count:
                    await asyncio.sleep(0.01)

        holding = {"agent": "holder", "lease_duration_ms": 2 * BACKLOG_AGE_MS}
        await stack.enter_async_context(scheduler.lease("smol", slots=SLOTS - 1, **holding))
        async with asyncio.TaskGroup() as calls, scheduler.lease("smol", **holding):
            for _ in range(FLOOD):
                calls.create_task(call(None))
            await until_queued(FLOOD)
            skew_ms = BACKLOG_AGE_MS
            calls.create_task(call("interactive"))
            await until_queued(FLOOD + 1)
    return served.index("interactive")


def backlog(quick: bool) -> list[Row]:
    overtakers: list[float] = []
    for _ in range(1 if quick else 10):
        with tempfile.TemporaryDirectory() as folder:
            overtakers.append(asyncio.run(served_before_a_question(Path(folder))))
    name = "Requests of a ten-minute-old unlabelled backlog served before a question"
    note = f"the worst of {len(overtakers)} rounds, with {FLOOD} waiting and a controlled clock"
    return [Row(name, [max(overtakers)], [], "requests", target="<= 0", note=note)]


async def beside_another_model(
    server: Serving, questions: int, *, evicts: bool
) -> tuple[list[float], list[float], int]:
    """First tokens without and with a flood on the other model, and how many replies were cut short."""
    async with inference.session(server) as client:

        async def question(number: int) -> float:
            waited_ms = await first_token_ms(client, number)
            if evicts:
                await client.delete("/v1/runners/smol")
            return waited_ms

        await question(0)
        quiet_ms = [await question(100 + number) for number in range(questions)]

        speaking, over, numbers = asyncio.Event(), asyncio.Event(), itertools.count()

        async def background() -> int:
            short = 0
            while not over.is_set():
                timed = await ask(
                    client, story(next(numbers)), 24, model="other", headers=BATCH, on_token=speaking.set
                )
                short += timed.tokens != 24
            return short

        flooding = asyncio.gather(*(background() for _ in range(2 * SLOTS)))
        flooded_ms = []
        for number in range(questions):
            speaking.clear()
            await speaking.wait()
            flooded_ms.append(await question(200 + number))
        over.set()
        return quiet_ms, flooded_ms, sum(await flooding)


def eviction(quick: bool) -> list[Row]:
    questions = 2 if quick else 10
    with inference.slotwise(inference.real_config("smol", "other", runners="max_loaded = 1")) as server:
        cold_ms, evicting_ms, lost = asyncio.run(beside_another_model(server, questions, evicts=True))
    with inference.slotwise(inference.real_config("smol", "other")) as server:
        warm_ms, sharing_ms, _ = asyncio.run(beside_another_model(server, questions, evicts=False))
    name = "First token, the flood on another model"
    return [
        Row(f"{name}, only one fits", evicting_ms, cold_ms, "ms", "a cold load", "<= 1.5", SETTINGS),
        Row("Background replies lost to those evictions", [lost], [], "replies", target="<= 0"),
        Row(
            f"{name}, both fit", sharing_ms, warm_ms, "ms", "idle", note="the two runners share the processor"
        ),
    ]


async def shares(server: Serving, requests: int) -> Counter[str]:
    """The tokens that each agent gets while all of them have requests waiting."""
    served: Counter[str] = Counter()
    count, enough = itertools.count(1), asyncio.Event()
    async with inference.session(server) as client:
        await first_token_ms(client, 0)

        async def keep_asking(agent: str) -> None:
            while True:
                # With replies of one length, taking turns would pass for sharing tokens.
                tokens = 24 if agent == "flooder" else 4
                timed = await ask(client, story(0), tokens, headers={"X-Slotwise-Agent": agent})
                if not enough.is_set():
                    served[agent] += timed.prompt_tokens + timed.tokens
                if next(count) == requests:
                    enough.set()

        callers = [agent for agent in WEIGHTS for _ in range(40 if agent == "flooder" else SLOTS + 1)]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_asking(agent)) for agent in callers]
            await enough.wait()
            for task in tasks:
                task.cancel()
    return served


def fairness(quick: bool) -> list[Row]:
    weights = ", ".join(f"{agent} = {weight}" for agent, weight in WEIGHTS.items())
    config = inference.real_config("smol", more=f'fairness = "tokens"\nweights = {{ {weights} }}')
    with inference.slotwise(config) as server:
        served = asyncio.run(shares(server, 20 if quick else 200))
    per_weight = served.total() / sum(WEIGHTS.values())
    worst = max(abs(served[agent] / weight / per_weight - 1) for agent, weight in WEIGHTS.items())
    note = "; ".join(f"{agent}, weight {weight}: {served[agent]} tokens" for agent, weight in WEIGHTS.items())
    return [
        Row(
            "Worst departure of a token share from its weight",
            [100 * worst],
            [],
            "%",
            target="<= 10",
            note=note,
        )
    ]


PARTS = {"flood": flood, "backlog": backlog, "eviction": eviction, "fairness": fairness}


def run(quick: bool = False) -> list[Row]:
    return [row for part in PARTS.values() for row in part(quick)]


if __name__ == "__main__":
    inference.main(PARTS)
