"""Ids that sort by the time at which they were made."""

import secrets
import time


def sortable_id(prefix: str) -> str:
    """`prefix`, the time in microseconds, and 32 random bits."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(4)}"
