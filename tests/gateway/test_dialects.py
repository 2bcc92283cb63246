"""Translation, checked with each official client against a runner whose every delta is scripted."""

import base64
import copy
import json

import anthropic
import ollama
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.errors import InvalidInput
from slotwise.gateway.dialects.anthropic import Messages
from slotwise.gateway.dialects.ollama import Chat, Embed, Generate
from slotwise.gateway.dialects.responses import Responses
from tests.gateway.rig import asking, content, until
from tests.support.fake_hub import FakeHub
from tests.support.fake_runner import FakeRunner, text
from tests.support.models import tiny_gguf
from tests.support.server import Server

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Looks outside", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [IMAGE, {"type": "text", "text": "Where is this?"}]},
    {"role": "assistant", "content": "Oslo.", "reasoning_content": "A fjord.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
]
SCRIPT = [
    {"reasoning_content": "Let me"},
    {"reasoning_content": " see."},
    {"content": "Looking"},
    {"content": " now."},
    {
        "tool_calls": [
            {"index": 0, "id": "c1", "type": "function", "function": {"name": "weather", "arguments": ""}}
        ]
    },
    {"tool_calls": [{"index": 0, "function": {"arguments": '{"city":'}}]},
    {"tool_calls": [{"index": 0, "function": {"arguments": '"Oslo"}'}}]},
    {
        "tool_calls": [
            {"index": 1, "id": "c2", "type": "function", "function": {"name": "time", "arguments": "{}"}}
        ]
    },
]
MESSAGES = asking("one")["messages"]

ANTHROPIC = {
    "model": "m",
    "max_tokens": 9,
    "top_k": 4,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: 1"},
        {"type": "text", "text": "Be brief."},
    ],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
                {"type": "text", "text": "Where is this?", "cache_control": {"type": "ephemeral"}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "A fjord.", "signature": ""},
                {"type": "text", "text": "Oslo."},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Rain"}]},
    ],
    "tools": [
        {"name": "weather", "description": "Looks outside", "input_schema": SCHEMA},
        {"type": "web_search_20250305", "name": "web_search"},
    ],
    "tool_choice": {"type": "any"},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "metadata": {"user_id": "ada"},
    "thinking": {"type": "disabled"},
}
RESPONSES = {
    "model": "m",
    "max_output_tokens": 9,
    "top_k": 4,
    "instructions": "Be brief.",
    "input": [
        {
            "role": "user",
            "content": [
                {"type": "input_image", "image_url": IMAGE["image_url"]["url"]},
                {"type": "input_text", "text": "Where is this?"},
            ],
        },
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "A fjord."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Oslo."}]},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
    ],
    "tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}],
    "text": {"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA}},
}
OLLAMA = {
    "model": "m",
    "options": {"num_predict": 9, "top_k": 4, "num_ctx": 8192},
    "keep_alive": "1m",
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Where is this?", "images": [PNG]},
        {
            "role": "assistant",
            "content": "Oslo.",
            "thinking": "A fjord.",
            "tool_calls": [{"id": "c1", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}],
        },
        {"role": "tool", "tool_name": "weather", "content": "Rain"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "format": SCHEMA,
}
REQUESTS = [(Messages, ANTHROPIC), (Responses, RESPONSES), (Chat, OLLAMA)]


@pytest.mark.parametrize(("dialect", "asked"), REQUESTS)
def test_every_dialect_says_the_same_to_the_runner(dialect, asked):
    body = dialect(copy.deepcopy(asked)).body
    body["messages"][-1].pop("name", None)
    assert body["messages"] == CONVERSATION
    assert body["tools"] == [{"type": "function", "function": FUNCTION}]
    assert body["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "reply", "schema": SCHEMA},
    }
    assert (body["max_tokens"], body["top_k"]) == (9, 4)
    assert not body.keys() & {"system", "input", "options", "num_ctx", "keep_alive", "metadata", "format"}


def places(value):
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, member in members:
        yield value, key
        yield from places(member)


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(
    st.sampled_from([*REQUESTS, (Generate, OLLAMA | {"prompt": "a"}), (Embed, OLLAMA | {"input": ["a"]})]),
    st.sampled_from([None, 1, -1.5, True, "", "x", [], [1], [{}], {}, {"type": []}]),
    st.data(),
)
def test_a_malformed_request_is_refused_and_never_crashes(case, junk, data):
    dialect, asked = case[0], copy.deepcopy(case[1])
    found = list(places(asked))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = junk
    try:
        body = dialect(asked).body
    except InvalidInput as error:
        assert error.status == 400
    else:
        assert json.dumps(body)


@pytest.mark.parametrize(
    ("dialect", "asked", "named"),
    [
        (
            Messages,
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            r"messages\[0\].content\[0\].text",
        ),
        (Messages, {"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "video"),
        (Responses, {"input": "a", "previous_response_id": "resp_1"}, "whole conversation"),
        (Chat, {"messages": MESSAGES, "keep_alive": "soon"}, "keep_alive"),
        (Generate, {"prompt": "a", "format": "xml"}, "format"),
    ],
)
def test_a_refusal_names_the_field(dialect, asked, named):
    with pytest.raises(InvalidInput, match=named):
        dialect(asked)


@pytest.fixture
def scripted(_fake_rig):
    _fake_rig.fake.set(deltas=SCRIPT, finish_reason="tool_calls")
    yield _fake_rig.url
    _fake_rig.fake.set(deltas=None, finish_reason="stop")


def test_openai_gets_thinking_text_and_calls(scripted):
    client = openai.OpenAI(base_url=f"{scripted}/v1", api_key="-")
    message = client.chat.completions.create(model="one", messages=MESSAGES).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Looking now.")
    assert [call.to_dict() for call in message.tool_calls] == [
        CALL,
        {"id": "c2", "type": "function", "function": {"name": "time", "arguments": "{}"}},
    ]

    with client.responses.stream(model="one", input="hi") as stream:
        told = list(stream)
    assert [event.sequence_number for event in told] == list(range(len(told)))
    for response in (told[-1].response, client.responses.create(model="one", input="hi")):
        thinking, _, *calls = response.output
        assert (thinking.content[0].text, response.output_text) == ("Let me see.", "Looking now.")
        assert [(call.call_id, call.arguments) for call in calls] == [("c1", '{"city":"Oslo"}'), ("c2", "{}")]
        assert (response.status, response.usage.output_tokens) == ("completed", 8)
    raw = client.responses.with_raw_response.create(model="one", input="hi")
    openai.types.responses.Response.model_validate_json(raw.content)


def test_anthropic_gets_thinking_text_and_calls(scripted):
    client = anthropic.Anthropic(base_url=scripted, api_key="-")
    with client.messages.stream(model="one", messages=MESSAGES, max_tokens=9) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(model="one", messages=MESSAGES, max_tokens=9)):
        thinking, said, *calls = message.content
        assert (thinking.thinking, said.text) == ("Let me see.", "Looking now.")
        assert [(call.id, call.name, call.input) for call in calls] == [
            ("c1", "weather", {"city": "Oslo"}),
            ("c2", "time", {}),
        ]
        assert (message.stop_reason, message.usage.input_tokens, message.usage.output_tokens) == (
            "tool_use",
            2,
            8,
        )


def test_ollama_gets_thinking_text_and_calls(scripted):
    client = ollama.Client(scripted)
    for parts in (list(client.chat("one", MESSAGES, stream=True)), [client.chat("one", MESSAGES)]):
        messages = [part.message for part in parts]
        assert "".join(message.thinking or "" for message in messages) == "Let me see."
        assert "".join(message.content for message in messages) == "Looking now."
        calls = [call.function for message in messages for call in message.tool_calls or ()]
        assert [(call.name, call.arguments) for call in calls] == [
            ("weather", {"city": "Oslo"}),
            ("time", {}),
        ]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]


async def test_an_empty_ollama_call_loads_or_unloads(rig):
    async def loaded():
        return {each["name"]: each for each in (await (await rig.session.get("/api/ps")).json())["models"]}

    assert (await rig.call({"model": "cold", "keep_alive": -1}, path="/api/generate"))[
        "done_reason"
    ] == "load"
    assert (await loaded())["cold"]["expires_at"] > "2200"
    unloading = {"model": "cold", "messages": [], "keep_alive": 0}
    assert (await rig.call(unloading, path="/api/chat"))["done_reason"] == "unload"
    assert "cold" not in await loaded()

    await rig.call(asking("cold", stream=False, keep_alive="1ms"), path="/api/chat")
    await until(lambda: rig.server.request("GET", "/v1/runners/cold").status == 404)


async def test_every_dialect_works_in_front_of_another_server(rig):
    assert content(await rig.call(asking("hosted"))) == text(8)
    assert (await rig.call(asking("hosted", max_tokens=2), path="/v1/messages"))[
        "stop_reason"
    ] == "max_tokens"
    assert (await rig.call(asking("hosted"), path="/v1/messages/count_tokens"))["input_tokens"] > 0
    raw = {"model": "hosted", "prompt": "a", "raw": True, "stream": False}
    assert (await rig.call(raw, path="/api/generate"))["response"] == text(8)
    assert (
        len((await rig.call({"model": "hosted", "input": ["a", "b"]}, path="/api/embed"))["embeddings"]) == 2
    )
    cut = await rig.call({"model": "hosted", "input": "a", "max_output_tokens": 2}, path="/v1/responses")
    assert cut["incomplete_details"] == {"reason": "max_output_tokens"}
    assert "tools" in (await rig.call({"model": "hosted"}, path="/api/show"))["capabilities"]


def test_ollama_pulls_a_repository_and_can_use_it_at_once(tmp_path):
    with FakeHub() as hub:
        hub.repositories["acme/tiny-GGUF"] = {
            "tiny-Q8_0.gguf": tiny_gguf(tmp_path / "tiny.gguf").read_bytes()
        }
        env = {"HF_ENDPOINT": hub.url, "SLOTWISE_CACHE_DIR": tmp_path / "cache"}
        with Server(tmp_path, FakeRunner(tmp_path).config(), env=env) as server:
            client = ollama.Client(server.url)
            *steps, last = client.pull("hf.co/acme/tiny-GGUF", stream=True)
            assert any(step.total and step.completed == step.total for step in steps)
            assert last.status == "success"
            assert client.chat("hf.co/acme/tiny-GGUF", MESSAGES).message.content == text(8)
            with pytest.raises(ollama.ResponseError, match="acme/missing"):
                list(client.pull("acme/missing", stream=True))
