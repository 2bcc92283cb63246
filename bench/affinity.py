"""Would preferring the agent whose prefix is warm save prompt tokens? Counted on llama-server alone.

Several agents, each with a long prefix of its own, all have a backlog: the best case for a preference.
The same requests run in order of arrival, and again with each slot keeping to its agent for a bounded run.
"""

import asyncio
import random

from bench import inference
from bench.harness import Row
from bench.inference import SLOTS, Serving

LONGEST_RUN = 4
WORDS = ["river", "stone", "market", "winter", "letter", "garden", "engine", "harbour", "window", "forest"]

Turn = tuple[int, int]


def messages(agent: int, turn: int, prefix_words: int) -> list[dict[str, str]]:
    notes = " ".join(random.Random(agent).choices(WORDS, k=prefix_words))
    return [
        {"role": "system", "content": f"Agent {agent} keeps these notes: {notes}"},
        {"role": "user", "content": f"What is word number {turn + 1}?"},
    ]


async def computed_tokens(server: Serving, waiting: list[Turn], prefix_words: int, longest_run: int) -> int:
    async with inference.session(server) as client:

        async def fill_slot() -> int:
            computed, run, agent = 0, 0, -1
            while waiting:
                warm = [turn for turn in waiting if turn[0] == agent and run < longest_run]
                run = run + 1 if warm else 1
                agent, turn = chosen = (warm or waiting)[0]
                waiting.remove(chosen)
                body = {"messages": messages(agent, turn, prefix_words), "max_tokens": 4, "temperature": 0}
                async with client.post("/v1/chat/completions", json=body) as reply:
                    computed += (await reply.json())["timings"]["prompt_n"]
            return computed

        return sum(await asyncio.gather(*(fill_slot() for _ in range(SLOTS))))


def run(quick: bool = False) -> list[Row]:
    agents, turns, prefix_words = (3, 2, 60) if quick else (5, 4, 300)
    arrivals = [(agent, turn) for turn in range(turns) for agent in range(agents)]

    def count(flags: tuple[object, ...], longest_run: int) -> list[float]:
        with inference.llama_server(*flags) as server:
            return [asyncio.run(computed_tokens(server, list(arrivals), prefix_words, longest_run))]

    return [
        Row(
            f"Prompt tokens computed with a preference, {cache}",
            count(flags, LONGEST_RUN),
            count(flags, 1),
            "tokens",
            "order of arrival",
            note=f"{agents} agents, {turns} turns each, prefixes of {prefix_words} words, {SLOTS} slots",
        )
        for cache, flags in (("llama-server as it comes", ()), ("its RAM cache off", ("--cache-ram", 0)))
    ]
