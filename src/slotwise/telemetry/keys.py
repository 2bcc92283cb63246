"""Keys in the telemetry tables: a scope's digest, then perhaps an op's, then perhaps a number.

Digests give every name the same length, so that a prefix selects exactly one scope or op whatever is in the
names. Numbers are big-endian, so that keys sort by them.
"""

from hashlib import blake2b
from typing import Final

SCOPE_BYTES: Final = 16
OP_BYTES: Final = 8
_NUMBER_BYTES: Final = 8


def scope_key(scope: str) -> bytes:
    return _digest(scope, SCOPE_BYTES)


def op_key(scope: bytes, op_id: str) -> bytes:
    return scope + _digest(op_id, OP_BYTES)


def numbered(prefix: bytes, number: int) -> bytes:
    return prefix + number.to_bytes(_NUMBER_BYTES)


def number_of(key: bytes | memoryview) -> int:
    return int.from_bytes(key[-_NUMBER_BYTES:])


def past(prefix: bytes) -> bytes:
    """A key above all that are numbered under `prefix`."""
    return prefix + b"\xff" * _NUMBER_BYTES


def _digest(name: str, size_bytes: int) -> bytes:
    return blake2b(name.encode(errors="surrogatepass"), digest_size=size_bytes).digest()
