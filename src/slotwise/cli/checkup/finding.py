"""What a check reports."""

from typing import Literal

import msgspec

Status = Literal["ok", "note", "warning", "failed"]


class Finding(msgspec.Struct, frozen=True):
    check: str
    status: Status
    """A note is about something that only some uses need. What has failed stops the server or its models."""
    summary: str
    remedy: str | None = None
