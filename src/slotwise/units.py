"""Durations and sizes as people write them."""

import math
import re

from slotwise.errors import InvalidInput

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ns|us|µs|ms|min|s|m|h|d)\s*")
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(i?))?b?")


class Seconds(float):
    """A duration. In a settings struct, it reads `"90s"`, `"1h30m"` or a number of seconds."""


class Bytes(int):
    """A size. In a settings struct, it reads `"20GiB"`, `"512 MB"` or a number of bytes."""


def parse_duration(value: object) -> Seconds:
    """The sign is kept, since a negative `keep_alive` means for ever."""
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return Seconds(value)
    if isinstance(value, str):
        text = value.strip().lower()
        sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
        if re.fullmatch(_NUMBER, text):
            return Seconds(sign * float(text))
        if text and not _DURATION_PART.sub("", text):
            return Seconds(sign * sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(text)))
    raise InvalidInput(f'{value!r} is not a duration: write it like "90s" or "5m", or as seconds')


def parse_size(value: object) -> Bytes:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return Bytes(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        return Bytes(float(number) * (1024 if binary else 1000) ** power)
    raise InvalidInput(f'{value!r} is not a size: write it like "20GiB" or "512 MB", or as bytes')


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 1024:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"
