"""Builds, from a stream's chunks, the reply that the runner would have sent without streaming."""

from typing import Any, Final

from slotwise.gateway.events import Json

# These name a thing and may be repeated in every delta. Any other string is a piece of a longer one.
_LABELS: Final = frozenset({"role", "id", "type", "format"})
_STREAM_ONLY: Final = frozenset({"choices", "obfuscation", "prompt_progress"})


class Assembler:
    """Works for chat and for text completions. Members that it does not know are kept."""

    __slots__ = ("_choices", "_head")

    def __init__(self) -> None:
        self._head: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, chunk: Json) -> None:
        for key, value in chunk.items():
            if key not in _STREAM_ONLY and (value is not None or key not in self._head):
                self._head[key] = value
        for piece in chunk.get("choices") or ():
            index = piece.get("index") or 0
            choice = self._choices.setdefault(index, {"index": index, "finish_reason": None})
            for key, value in piece.items():
                if key in ("delta", "text", "logprobs"):
                    _extend(choice, "message" if key == "delta" else key, value)
                elif value is not None or key not in choice:
                    choice[key] = value

    def reply(self) -> Json:
        reply = {
            "choices": [_finished(self._choices[index]) for index in sorted(self._choices)],
            **self._head,
        }
        if reply.get("object") == "chat.completion.chunk":
            reply["object"] = "chat.completion"
        return reply


class _Pieces(list[str]):
    """A string under construction; adding to a `str` would copy it for every token."""


def _extend(whole: Json, key: str, piece: Any) -> None:
    held = whole.get(key)
    if piece is None:
        whole.setdefault(key, None)
    elif key == "tool_calls" and isinstance(piece, list):
        if piece:
            whole[key] = _extend_calls(held or _Calls(), piece)
    elif isinstance(piece, dict):
        whole[key] = held = held if isinstance(held, dict) else {}
        for name, value in piece.items():
            _extend(held, name, value)
    elif isinstance(piece, str) and (key in _LABELS or key == "name"):
        whole[key] = held or piece
    elif isinstance(piece, str) and isinstance(held, _Pieces):
        held.append(piece)
    elif isinstance(piece, str):
        whole[key] = _Pieces([piece])
    elif isinstance(piece, list) and isinstance(held, list):
        held.extend(piece)
    else:
        whole[key] = piece


class CallNumbers:
    """Which tool call a piece belongs to. Some servers number none, and some give every call the index 0."""

    def __init__(self) -> None:
        self._ids: list[object] = []
        self._latest: dict[object, int] = {}

    def of(self, piece: Json) -> int:
        index, call_id = piece.get("index"), piece.get("id")
        number = self._latest.get(index)
        if index is None and call_id and call_id in self._ids:
            number = self._ids.index(call_id)
        elif number is None or (call_id and call_id != self._ids[number] and _names_a_function(piece)):
            number = len(self._ids)
            self._ids.append(call_id)
        self._latest[index] = number
        return number


def _names_a_function(piece: Json) -> bool:
    return bool((piece.get("function") or {}).get("name"))


class _Calls(dict[int, Json]):
    def __init__(self) -> None:
        self.numbers = CallNumbers()


def _extend_calls(calls: _Calls, pieces: list[Json]) -> _Calls:
    for piece in pieces:
        call = calls.setdefault(calls.numbers.of(piece), {})
        for key, value in piece.items():
            if key != "index":
                _extend(call, key, value)
    return calls


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _joined(member) for key, member in value.items()}
    return value


def _finished(choice: Json) -> Json:
    whole: Json = _joined(choice)
    if "message" in whole:
        message = whole["message"] = {"role": "assistant", **(whole["message"] or {})}
        message["content"] = message.get("content") or ""
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(calls.values())
    return whole


def as_chunk(reply: Json) -> Json:
    """The reverse, for a server that answers a request for a stream in one piece."""
    choices = []
    for choice in reply.get("choices") or ():
        if isinstance(delta := choice.pop("message", None), dict):
            for index, call in enumerate(delta.get("tool_calls") or ()):
                call["index"] = index
            choice["delta"] = delta
        choices.append(choice)
    kind = "chat.completion.chunk" if any("delta" in choice for choice in choices) else "text_completion"
    return {**reply, "object": kind, "choices": choices}
