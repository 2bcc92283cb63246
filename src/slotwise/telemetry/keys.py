"""Keys in the telemetry tables: a scope's digest, then perhaps an op's, then perhaps a number.

Digests give every name the same length, so that a prefix selects exactly one scope or op whatever is in the
names. Numbers are big-endian, so that keys sort by them.
"""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any, Final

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


def scan(txn: Any, table: Any, prefix: bytes, start: int | None = None) -> Iterator[tuple[Any, Any]]:
    """The rows under `prefix` in order, from the number `start` if one is given."""
    cursor = txn.cursor(table)
    if cursor.set_range(prefix if start is None else numbered(prefix, start)):
        for key, value in cursor:
            if key[: len(prefix)] != prefix:
                return
            yield key, value


def scan_backwards(txn: Any, table: Any, prefix: bytes) -> Iterator[tuple[Any, Any]]:
    cursor = txn.cursor(table)
    if cursor.prev() if cursor.set_range(prefix + b"\xff" * _NUMBER_BYTES) else cursor.last():
        for key, value in cursor.iterprev():
            if key[: len(prefix)] != prefix:
                return
            yield key, value


def delete_all(txn: Any, table: Any, prefix: bytes) -> None:
    cursor = txn.cursor(table)
    cursor.set_range(prefix)
    while cursor.key().startswith(prefix):
        cursor.delete()


def _digest(name: str, size_bytes: int) -> bytes:
    return blake2b(name.encode(errors="surrogatepass"), digest_size=size_bytes).digest()
