"""How admission routes become commands. The lane and aiohttp both go by this."""

from collections.abc import Mapping
from typing import Any, Final

from slotwise import limits

PREFIX: Final = "/v1/admission/"
LOOKUP_PREFIX: Final = PREFIX + "requests/"

BODY_LIMITS: Final = {
    **dict.fromkeys(
        "enqueue acquire watch renew release requeue cancel reprioritize check verify recover".split(),  # noqa: SIM905
        limits.COMMAND_BYTES,
    ),
    "batch": limits.BATCH_BYTES,
}
"""`POST PREFIX + op` runs the command `op` with its body."""


def number_or_text(text: str | None) -> int | str | None:
    """What is not a number is passed on, for the command to refuse in its own words."""
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 20 else text or None


def lookup_body(inference_request_id: str, query: Mapping[str, str]) -> dict[str, Any]:
    return {
        "inference_request_id": inference_request_id,
        "owner_id": query.get("owner_id") or None,
        "wait_ms": number_or_text(query.get("wait_ms")),
    }
