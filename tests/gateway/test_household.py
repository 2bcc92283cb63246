"""Follows docs/how-to/household.md: its configuration, its command, and its three kinds of client."""

import asyncio
import shlex

import anthropic
import ollama
import openai

from tests.gateway.rig import FakeRig, asking, until
from tests.manual.pages import examples
from tests.support.fake_runner import FakeRunner, text
from tests.support.models import SMOL, tiny_gguf
from tests.support.server import Server

(CONFIG,), (COMMAND,) = (examples("docs/how-to/household.md", language) for language in ("toml", "sh"))
MESSAGES = asking("")["messages"]


async def test_the_person_and_the_agent_overtake_the_script_which_loses_nothing(tmp_path):
    fake = FakeRunner(tmp_path)
    config = fake.config() + CONFIG.replace(SMOL, str(tiny_gguf(tmp_path / "home.gguf")))
    with Server(tmp_path, config) as server:
        key = server.cli(*shlex.split(COMMAND)[1:]).stdout.strip()
        async with (
            FakeRig(server, fake) as rig,
            openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=key) as script,
            anthropic.AsyncAnthropic(base_url=server.url, api_key="anything") as agent,
        ):
            # These cannot end before `release`, so whoever is answered before that has taken a slot from one.
            held = {"model": "home", "messages": MESSAGES, "extra_body": {"fake": {"hold_after": 2}}}
            bulk = [rig.start(script.chat.completions.create(**held)) for _ in range(4)]
            await rig.runner_saw("request", 2)
            assert {request["priority_class"] for request in await rig.queued(2)} == {"batch"}

            person = ollama.AsyncClient(server.url)
            assert "chat" in [model.model for model in (await person.list()).models]
            assert (await person.chat("chat", MESSAGES)).message.content == text(8)
            await until(lambda: len(rig.requests("RUNNING")) == 2)
            answer = await agent.messages.create(model="claude-anything", messages=MESSAGES, max_tokens=99)
            assert answer.content[0].text == text(8)
            assert rig.totals("home")["preempted_count"] == 2

            fake.release()
            assert [reply.choices[0].message.content for reply in await asyncio.gather(*bulk)] == [
                text(8)
            ] * 4
