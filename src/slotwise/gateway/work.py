"""What a call does once it has a slot, in a form that can be interrupted and taken up again."""

from abc import ABC, abstractmethod
from typing import Any, Final, Protocol

import orjson

from slotwise import limits
from slotwise.admission.types import Usage
from slotwise.errors import InvalidInput, QueueFull, RunnerError, SlotwiseError, TooLarge
from slotwise.gateway.events import Json
from slotwise.runners.client import RunnerClient

CHARS_PER_TOKEN: Final = 4
TOKENS_PER_IMAGE: Final = 768
REFUSED: Final = "runner_refused"
"""The code of a failure that the runner reported itself. Asking again would get the same answer."""

_BY_STATUS: Final[dict[int, type[SlotwiseError]]] = {
    400: InvalidInput,
    413: TooLarge,
    422: InvalidInput,
    429: QueueFull,
    501: InvalidInput,
}


class Holder(Protocol):
    """What work tells whoever holds its slot."""

    def protect(self) -> None:
        """The work can no longer be interrupted without harm."""

    def set_cost(self, tokens: int) -> None:
        """What interrupting it now would waste."""


class Work(ABC):
    slots: int = 1
    estimated_input_tokens: int = 0
    max_output_tokens: int | None = None

    interruptible: bool = False
    """Whether `attempt` may be cancelled now and called again later."""
    ending: bool = False
    """All the output is in, so the slot is about to be free."""
    sent: bool = False
    """The client has some of the output, which cannot be taken back."""

    @abstractmethod
    async def attempt(self, client: RunnerClient, holder: Holder) -> None:
        """Does whatever is left to do."""

    @abstractmethod
    def usage(self) -> Usage:
        """Exact once the work is done, and an estimate until then."""

    @abstractmethod
    def result(self) -> Json:
        """The whole reply, in the OpenAI shape, for a call that does not stream."""


def serialise(body: Json) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError as error:
        raise InvalidInput(f"the request cannot be sent as JSON: {error}") from None


def estimate_tokens(value: Any) -> int:
    """For fair share and for status, which need the right size and not the right number."""
    return min(_characters(value, 0) // CHARS_PER_TOKEN + 1, limits.COUNT)


def _characters(value: Any, depth: int) -> int:
    if isinstance(value, str):
        return len(value)
    if depth > limits.NESTING:
        raise InvalidInput(f"the request nests deeper than {limits.NESTING} levels")
    if isinstance(value, dict):
        if value.get("type") in ("image_url", "input_audio"):
            return TOKENS_PER_IMAGE * CHARS_PER_TOKEN
        value = value.values()
    elif not isinstance(value, list):
        return CHARS_PER_TOKEN
    count = 0
    for each in value:
        if each is not None:
            count += len(each) if type(each) is str else _characters(each, depth + 1)
    return count


def as_count(value: object) -> int:
    """A runner's figure as one that the ledger will take."""
    return min(max(value, 0), limits.COUNT) if isinstance(value, int) else 0


def refusal(status: int, body: bytes) -> SlotwiseError:
    """The error for a runner's reply with a status other than 200."""
    try:
        detail = orjson.loads(body)
    except orjson.JSONDecodeError:
        detail = body.decode(errors="replace").strip()
    return failure(detail.get("error") or detail if isinstance(detail, dict) else detail, status)


def failure(detail: Any, status: int | None = None) -> SlotwiseError:
    """The error for what a runner reports, be it in a reply or in the middle of a stream."""
    members = detail if isinstance(detail, dict) else {"message": detail}
    code = members.get("code")
    status = status or (code if isinstance(code, int) else 500)
    message = str(members.get("message") or members.get("detail") or "no reason given")[
        : limits.ERROR_MESSAGE_CHARS
    ]
    if members.get("type") == "exceed_context_size_error" or "exceeds the context length" in message:
        return InvalidInput(
            # Anthropic's clients look for the words "prompt is too long", and then compact.
            f"the prompt is too long, and does not fit the model's context: {message}. Shorten it, or raise "
            "num_ctx in the model's configuration",
            code="context_length_exceeded",
        )
    # llama-server gives the next three the status 500, at which SDKs try again.
    if "input is not supported" in message:  # An image, where the model takes none.
        return InvalidInput(message, code="unsupported")
    if "logits computation" in message:
        return InvalidInput("this model only embeds or reranks, and writes no text", code="unsupported")
    if message.startswith(("Failed to parse tools", "Failed to parse messages")):
        return InvalidInput(message)
    if kind := _BY_STATUS.get(status):
        return kind(message, code=code if isinstance(code, str) else None)
    return RunnerError(f"the runner failed with status {status}: {message}", code=REFUSED)
