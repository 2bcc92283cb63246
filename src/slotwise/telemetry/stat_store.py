"""Stats in LMDB.

| Table      | Key              | Value                                           |
|------------|------------------|-------------------------------------------------|
| `stats`    | op, block number | packed samples; all blocks but the last are full |
| `stat_ops` | op               | `OpStats`                                       |
"""

import struct
from collections.abc import Iterator
from typing import Final

import msgspec

from slotwise.core.stat_ring import SAMPLE_BYTES
from slotwise.ledger.environment import Environment
from slotwise.ledger.tables import Transaction
from slotwise.telemetry import keys
from slotwise.telemetry.types import MEASURES, Stat

TABLES: Final = ("stats", "stat_ops")

_ROW: Final = struct.Struct(f"=q{len(MEASURES)}d")
# Small enough to share an LMDB page, since the last block is rewritten with every sample.
_BLOCK_SAMPLES: Final = 12
_BLOCK_BYTES: Final = _BLOCK_SAMPLES * SAMPLE_BYTES


class OpStats(msgspec.Struct, array_like=True):
    op_id: str
    samples: int = 0
    """All that the op ever had, evicted or not."""
    first_block: int = 0
    last_ms: int = 0


_decode_op = msgspec.msgpack.Decoder(OpStats).decode


class StatStore:
    def __init__(self, environment: Environment, capacity_bytes: int) -> None:
        self.environment = environment
        self._capacity_blocks = max(1, capacity_bytes // _BLOCK_BYTES)

    def append(self, txn: Transaction, scope: str, op_id: str, samples: bytes) -> None:
        key = keys.op_key(keys.scope_key(scope), op_id)
        row = txn.get("stat_ops", key)
        op = _decode_op(row) if row else OpStats(op_id)
        block = op.samples // _BLOCK_SAMPLES
        packed = bytearray(txn.get("stats", keys.numbered(key, block)) or b"")
        for timestamp_ms, *measures in _ROW.iter_unpack(samples):
            # Ranges are found by bisection, so times stay sorted when the clock steps back.
            op.last_ms = max(op.last_ms, timestamp_ms)
            op.samples += 1
            packed += _ROW.pack(op.last_ms, *measures)
        for start in range(0, len(packed), _BLOCK_BYTES):
            txn.put("stats", keys.numbered(key, block), packed[start : start + _BLOCK_BYTES])
            block += 1
        while block - op.first_block > self._capacity_blocks:
            txn.delete("stats", keys.numbered(key, op.first_block))
            op.first_block += 1
        txn.put("stat_ops", key, msgspec.msgpack.encode(op))

    def delete(self, txn: Transaction, scope: str, op_id: str | None) -> None:
        for table in TABLES:
            txn.delete_all(table, _prefix(scope, op_id))

    def read(self, scope: str, op_id: str | None, seen: dict[str, int]) -> dict[str, bytes]:
        """Each op's packed samples after the first `seen[op_id]`, which it brings up to date."""
        found = {}
        with self.environment.read() as txn:
            for key, op in self._ops(txn, scope, op_id):
                start = max(seen.get(op.op_id, 0), op.first_block * _BLOCK_SAMPLES)
                if start < op.samples:
                    found[op.op_id] = self._samples_from(txn, key, start)
                seen[op.op_id] = op.samples
        return found

    def latest(self, scope: str, op_id: str | None, since_ms: int) -> list[Stat]:
        with self.environment.read() as txn:
            return [
                Stat.from_row(op.op_id, _ROW.unpack(self._samples_from(txn, key, op.samples - 1)))
                for key, op in self._ops(txn, scope, op_id)
                if op.last_ms >= since_ms
            ]

    def _ops(self, txn: Transaction, scope: str, op_id: str | None) -> Iterator[tuple[bytes, OpStats]]:
        for key, row in txn.rows("stat_ops", _prefix(scope, op_id)):
            yield key, _decode_op(row)

    def _samples_from(self, txn: Transaction, key: bytes, start: int) -> bytes:
        block, skip = divmod(start, _BLOCK_SAMPLES)
        blocks = txn.rows("stats", key, keys.numbered(key, block))
        return b"".join(packed for _, packed in blocks)[skip * SAMPLE_BYTES :]


def decode_all(txn: Transaction) -> None:
    for _, packed in txn.rows("stats"):
        list(_ROW.iter_unpack(packed))
    for _, row in txn.rows("stat_ops"):
        _decode_op(row)


def _prefix(scope: str, op_id: str | None) -> bytes:
    scope_key = keys.scope_key(scope)
    return scope_key if op_id is None else keys.op_key(scope_key, op_id)
