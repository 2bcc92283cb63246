"""Numbers, durations and sizes as people write them."""

import re
from contextlib import suppress

from slotwise.errors import InvalidInput

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ns|us|µs|ms|min|s|m|h|d)\s*")
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(i?))?b?")
_THOUSANDS_OR_FRACTION = re.compile(r"\s*-?[1-9]\d{0,2}\.000\s*")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_LARGEST = 2**63


class Seconds(float):
    """A duration. In a settings struct, it reads `"90s"`, `"1h30m"` or a number of seconds."""


class Bytes(int):
    """A size. In a settings struct, it reads `"20GiB"`, `"512 MB"` or a number of bytes."""


def as_boolean(value: object) -> bool | None:
    return _BOOLEANS.get(str(value).strip().lower())


def as_number(value: object) -> int | float | None:
    """None for "1,000" and "1.000", since each is a thousand in one country and one in the next."""
    if isinstance(value, str) and not _THOUSANDS_OR_FRACTION.fullmatch(value):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= _LARGEST:
        return None
    return int(value) if value == int(value) else float(value)


def parse_duration(value: object) -> Seconds:
    """The sign is kept, since a negative `keep_alive` means for ever."""
    seconds = value
    if isinstance(value, str):
        text = value.strip().lower()
        sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
        if text and not _DURATION_PART.sub("", text):
            seconds = sign * sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(text))
    if (number := as_number(seconds)) is None:
        raise InvalidInput(f'{value!r:.80} is not a duration: write it like "90s" or "5m", or as seconds')
    return Seconds(number)


def parse_size(value: object) -> Bytes:
    size_bytes = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        digits, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        size_bytes = float(digits) * (1024 if binary else 1000) ** power
    if (number := as_number(size_bytes)) is None or number < 0:
        raise InvalidInput(f'{value!r:.80} is not a size: write it like "20GiB" or "512 MB", or as bytes')
    return Bytes(number)


def parse_amount(value: object) -> float:
    """How much of a worker's resource: a number, which may be a fraction, or a size."""
    number = as_number(value)
    return float(parse_size(value) if number is None or number < 0 else number)


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 1024:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"
