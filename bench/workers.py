"""Throughput with two workers against one, each with a stand-in runner that makes tokens at a fixed rate."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp

from bench.harness import Row, alternate
from tests.support.server import Server, eventually
from tests.support.workers import Worker, capacity, mesh_server

SLOTS = 2
TOKENS, TOKEN_MS = 20, 10
CLIENTS = 4 * SLOTS
"""Twice the slots of two workers, so that none is ever idle for want of a request."""


def run(quick: bool = False) -> list[Row]:
    requests, rounds = (16, 1) if quick else (120, 3)
    with _mesh() as server:
        rates = alternate(
            {
                model: lambda model=model: asyncio.run(_rate(server, model, requests))
                for model in ("two", "one")
            },
            rounds,
        )
    note = f"{SLOTS} slots a worker; a reply is {TOKENS} tokens, {TOKEN_MS} ms apart"
    return [Row("Two workers", rates["two"], rates["one"], "requests/s", "one worker", ">= 1.9", note)]


@contextlib.contextmanager
def _mesh() -> Iterator[Server]:
    """Both workers have the model `two`, and only the first has `one`."""
    slots = f"parallel = {SLOTS}"
    with (
        tempfile.TemporaryDirectory() as folder,
        mesh_server(Path(folder), heartbeat_interval=10, timeout_s=30) as server,
        Worker(server, "first", {"one": slots, "two": slots}),
        Worker(server, "second", {"two": slots}),
    ):
        eventually(lambda: (capacity(server, "one"), capacity(server, "two")) == (SLOTS, 2 * SLOTS), 60)
        for model in ("one", "two"):
            asyncio.run(_rate(server, model, CLIENTS))  # Loads the runners.
        yield server


async def _rate(server: Server, model: str, requests: int) -> float:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": "hi"}],
        "fake": {"tokens": TOKENS, "token_ms": TOKEN_MS},
    }
    unsent = iter(range(requests))

    async def client(session: aiohttp.ClientSession) -> None:
        for _ in unsent:
            async with session.post(f"{server.url}/v1/chat/completions", json=body) as reply:
                if (await reply.json())["usage"]["completion_tokens"] != TOKENS:
                    raise RuntimeError("a reply was cut short")

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        began_s = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        return requests / (time.perf_counter() - began_s)
