"""What the ledger's JSON must hold for the core's arithmetic to be safe. Other members are let through."""

from typing import Annotated, Any, Literal

import msgspec
import orjson
from msgspec import Meta, Struct

from slotwise import limits

_Score = Annotated[int, Meta(ge=-limits.PRIORITY, le=limits.PRIORITY)]
_Count = Annotated[int, Meta(ge=0, le=limits.COUNT)]
_Millis = Annotated[int, Meta(ge=0, le=limits.DURATION_MS)]
_Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Accounts = list[tuple[list[int | str], _Number]]


class _Policy(Struct, frozen=True):
    interactive_boost: _Score = 0
    verification_boost: _Score = 0
    dependency_weight: _Count = 0
    dependency_cap: _Score = 0
    aging_interval_ms: _Count = 0
    aging_weight: Annotated[int, Meta(ge=0, le=limits.AGING_WEIGHT)] = 0
    lease_duration_ms: _Millis = 0
    claim_window_ms: _Millis = 0
    queue_wait_timeout_ms: _Millis = 0
    history: _Count = 0
    preempt_grace_ms: _Millis = 0
    max_preemptions: _Count = 0


class _Settings(Struct):
    state: str
    capacity: Annotated[int, Meta(ge=0, le=limits.CAPACITY)]
    max_queue: _Count = 0
    reserved_slots: _Count = 0
    max_per_agent: _Count | None = None
    max_per_grant: _Count | None = None
    weights: dict[str, Annotated[float, Meta(ge=0.001, le=limits.COUNT)]] = {}
    policy: _Policy = _Policy()


class ResourceRecord(Struct):
    key: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    id: str
    settings: _Settings
    deleted: bool


class PeerRecord(Struct):
    key: _Number
    host: str
    pid: _Count
    start_ticks: _Number
    listens: bool
    gone: bool


class DefaultsRecord(Struct):
    policy: _Policy


SharesRecord = tuple[_Accounts, _Accounts]
CeilingRecord = Literal["interactive", "verification", "batch"] | _Score | None


def load(text: bytes, shape: Any) -> Any:
    """Plain JSON, so that what a later version added is written back. Raises ValueError."""
    record = orjson.loads(text)
    msgspec.convert(record, shape)
    return record
