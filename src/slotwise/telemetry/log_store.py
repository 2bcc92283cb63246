"""Logs in LMDB.

| Table        | Key             | Value                                                      |
|--------------|-----------------|------------------------------------------------------------|
| `logs`       | scope, last seq | a record: its header and text. A scan is the merged order. |
| `log_index`  | op, last seq    | the record's size. Its oldest rows are what is evicted.    |
| `log_ops`    | op              | `OpLog`                                                    |
| `log_scopes` | scope           | `ScopeLog`                                                 |

Entries get their `seq` here, under the write lock, so a number is never seen twice: not after a crash, and
not when several processes write to one scope.
"""

import struct
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import msgspec

from slotwise.ledger.environment import Environment
from slotwise.telemetry import keys
from slotwise.telemetry.writer import Written

TABLES: Final = ("logs", "log_index", "log_ops", "log_scopes")

_HEADER: Final = struct.Struct(f"<{keys.OP_BYTES}sqqqIB")
_SIZE: Final = struct.Struct("<I")
# Two keys, the header and LMDB's own bookkeeping: without it, short lines would far outgrow their bound.
_RECORD_OVERHEAD_BYTES: Final = 128


class ScopeLog(msgspec.Struct, array_like=True):
    name: str
    last_seq: int = 0
    last_ms: int = 0


class OpLog(msgspec.Struct, array_like=True):
    op_id: str
    group: str | None
    entries: int = 0
    """All that the op ever wrote, evicted or not."""
    last_seq: int = 0
    stored_bytes: int = 0


class Record(NamedTuple):
    last_seq: int
    text: memoryview
    op_digest: bytes
    timestamp_ms: int
    op_entries_before: int
    op_seq_before: int
    entries: int
    source: int


_encode = msgspec.msgpack.Encoder().encode
_decode_scope = msgspec.msgpack.Decoder(ScopeLog).decode
_decode_op = msgspec.msgpack.Decoder(OpLog).decode


class LogStore:
    def __init__(self, environment: Environment, capacity_bytes: int) -> None:
        self.environment = environment
        self._capacity_bytes = capacity_bytes

    def append(self, txn: Any, scope: str, writes: list[Written]) -> None:
        tables, scope_key = self.environment.tables, keys.scope_key(scope)
        row = txn.get(scope_key, db=tables["log_scopes"])
        scope_log = _decode_scope(row) if row else ScopeLog(scope)
        ops: dict[bytes, OpLog] = {}
        merged = []
        for written in writes:
            key = keys.op_key(scope_key, written.op_id)
            op = ops[key] = ops.get(key) or self.op(txn, key) or OpLog(written.op_id, written.group)
            op.group = written.group
            for position, (order, *record) in enumerate(written.records):
                merged.append((order, position, key, 0 if position else written.dropped, record))
        merged.sort()

        for _, _, key, dropped, record in merged:
            if dropped:
                # What is stored is older than what the writer's ring dropped, and a ring has no holes.
                self._evict(txn, key, ops[key], down_to_bytes=0)
                _count(scope_log, ops[key], dropped)
            self._put(txn, key, scope_log, ops[key], record)
        for key, op in ops.items():
            self._evict(txn, key, op, down_to_bytes=self._capacity_bytes)
            txn.put(key, _encode(op), db=tables["log_ops"])
        txn.put(scope_key, _encode(scope_log), db=tables["log_scopes"])

    def delete(self, txn: Any, scope: str, op_id: str | None) -> None:
        tables, scope_key = self.environment.tables, keys.scope_key(scope)
        if op_id is None:
            for table in TABLES:
                keys.delete_all(txn, tables[table], scope_key)
        elif op := self.op(txn, key := keys.op_key(scope_key, op_id)):
            self._evict(txn, key, op, down_to_bytes=0)
            txn.delete(key, db=tables["log_ops"])

    def op(self, txn: Any, key: bytes) -> OpLog | None:
        row = txn.get(key, db=self.environment.tables["log_ops"])
        return _decode_op(row) if row else None

    def ops(self, txn: Any, scope_key: bytes) -> list[OpLog]:
        return [_decode_op(row) for _, row in keys.scan(txn, self.environment.tables["log_ops"], scope_key)]

    def records(self, txn: Any, prefix: bytes, after: int) -> Iterator[Record]:
        """The records of a scope or an op that have entries later than `after`, oldest first."""
        return self._resolve(txn, prefix, keys.scan(txn, self._table_for(prefix), prefix, after + 1))

    def newest_records(self, txn: Any, prefix: bytes) -> Iterator[Record]:
        return self._resolve(txn, prefix, keys.scan_backwards(txn, self._table_for(prefix), prefix))

    def _table_for(self, prefix: bytes) -> Any:
        return self.environment.tables["logs" if len(prefix) == keys.SCOPE_BYTES else "log_index"]

    def _resolve(self, txn: Any, prefix: bytes, rows: Iterator[tuple[Any, Any]]) -> Iterator[Record]:
        for key, value in rows:
            last_seq = keys.number_of(key)
            if len(prefix) > keys.SCOPE_BYTES:
                value = txn.get(_record_key(prefix, last_seq), db=self.environment.tables["logs"])
            yield Record(last_seq, memoryview(value)[_HEADER.size :], *_HEADER.unpack_from(value))

    def _put(self, txn: Any, key: bytes, scope_log: ScopeLog, op: OpLog, record: list[Any]) -> None:
        timestamp_ms, source, entries, text = record
        # Order of `seq` stays order of time when the clock steps back.
        scope_log.last_ms = max(scope_log.last_ms, timestamp_ms)
        header = _HEADER.pack(
            key[keys.SCOPE_BYTES :], scope_log.last_ms, op.entries, op.last_seq, entries, source
        )
        _count(scope_log, op, entries)
        size_bytes = len(text) + _RECORD_OVERHEAD_BYTES
        op.stored_bytes += size_bytes
        tables = self.environment.tables
        txn.put(_record_key(key, op.last_seq), header + text, db=tables["logs"])
        txn.put(keys.numbered(key, op.last_seq), _SIZE.pack(size_bytes), db=tables["log_index"])

    def _evict(self, txn: Any, key: bytes, op: OpLog, *, down_to_bytes: int) -> None:
        if op.stored_bytes <= down_to_bytes:
            return
        tables = self.environment.tables
        oldest = txn.cursor(tables["log_index"])
        oldest.set_range(key)
        while op.stored_bytes > down_to_bytes:
            op.stored_bytes -= _SIZE.unpack(oldest.value())[0]
            txn.delete(_record_key(key, keys.number_of(oldest.key())), db=tables["logs"])
            oldest.delete()


def _count(scope_log: ScopeLog, op: OpLog, entries: int) -> None:
    scope_log.last_seq += entries
    op.entries += entries
    op.last_seq = scope_log.last_seq


def _record_key(op_key: bytes, last_seq: int) -> bytes:
    return keys.numbered(op_key[: keys.SCOPE_BYTES], last_seq)
