"""What is said of one route."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Final

from msgspec import Meta

JSON: Final = "application/json"
JSON_LINES: Final = "application/x-ndjson"
EVENTS: Final = "text/event-stream"


@dataclass(frozen=True)
class Operation:
    """Types are anything that msgspec can describe, or a JSON Schema as a dict."""

    route: str
    """The method and the path, as in `GET /v1/jobs/{job_id}`."""
    name: str
    """The `operationId`, from which generated clients name their methods."""
    summary: str
    _: KW_ONLY
    takes: Any = None
    body_is_optional: bool = False
    gives: Any = None
    status: int = 200
    media: tuple[str, ...] = ()
    """The media types of replies that are not one JSON value."""
    websocket: str | None = None
    """What is sent once the connection is upgraded, if it can be."""
    query: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, Any] = field(default_factory=dict)


def about(description: str) -> Meta:
    return Meta(description=description)


def between(lowest: int, highest: int, description: str | None = None) -> Meta:
    return Meta(ge=lowest, le=highest, description=description)
