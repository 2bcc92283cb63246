"""When a generation can go on from the text it has produced, and the request that makes it do so."""

from typing import Final

from slotwise.gateway.events import Json
from slotwise.runners.catalogue import Model
from slotwise.runners.client import TOKEN_LIMITS

# With one of these, the runner has state that the text alone does not restore.
_STATEFUL: Final = ("tools", "functions", "grammar", "json_schema", "best_of", "mirostat")
_THINKING_MARKS: Final = ("enable_thinking", "<think>", "reasoning_effort", "[THINK]")


def can_continue(body: Json, model: Model) -> bool:
    if any(map(body.get, _STATEFUL)) or body.get("response_format") not in (None, {"type": "text"}):
        return False
    if "messages" not in body:
        return isinstance(body.get("prompt"), str)
    final = body["messages"][-1]
    if final["role"] == "assistant" and not prefill_of(body):
        return False
    return body.get("add_generation_prompt") is not False and not _may_think(body, model)


def _may_think(body: Json, model: Model) -> bool:
    """A thinking template opens a reply in its own way, and llama-server may refuse to continue one."""
    options = body.get("chat_template_kwargs")
    if isinstance(options, dict) and options.get("enable_thinking") is False:
        return False
    template = model.facts.chat_template if model.facts else None
    return any(mark in (template or "") for mark in _THINKING_MARKS)


def prefill_of(body: Json) -> str:
    """The text of a final assistant message, with which the client has begun the reply itself."""
    messages = body.get("messages")
    final = messages[-1] if isinstance(messages, list) and messages else None
    if not isinstance(final, dict) or final.get("role") != "assistant" or final.get("tool_calls"):
        return ""
    content = final.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def continued(body: Json, text: str, tokens: int) -> Json:
    """The request for what follows `text`, which took `tokens` of the limit."""
    left = {
        key: body[key] - tokens for key in TOKEN_LIMITS if isinstance(body.get(key), int) and body[key] > 0
    }
    if "messages" not in body:
        return body | left | {"prompt": body["prompt"] + text}
    *earlier, final = body["messages"]
    if prefill := prefill_of(body):
        return body | left | {"messages": [*earlier, final | {"content": prefill + text}]}
    return body | left | {"messages": [*earlier, final, {"role": "assistant", "content": text}]}
