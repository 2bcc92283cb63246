"""Grants and signing keys in LMDB, shared by every process on the data directory."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import msgspec

from slotwise import limits
from slotwise.auth.grant import Grant
from slotwise.auth.tokens import Key
from slotwise.errors import QueueFull
from slotwise.ledger.environment import Environment

SWEEP_BATCH: Final = 256

_ISSUER, _GENERATION = b"issuer", b"generation"


class Record(msgspec.Struct, frozen=True):
    grant: Grant
    revoked_at_ms: int | None = None
    previous: Grant | None = None
    """The grant as it was before its last renewal."""


class GrantStore:
    def __init__(self, data_dir: Path) -> None:
        self._environment = Environment.open(
            data_dir / "grants", version=1, tables=("grants", "expiry", "keys")
        )
        try:
            self.issuer = self._initialise()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._environment.close()

    def generation(self) -> bytes:
        """Changes whenever a grant that was good may have stopped being so."""
        with self._environment.read() as txn:
            return bytes(txn.get(_GENERATION, db=self._table("meta")))

    def keys(self) -> dict[str, Key]:
        with self._environment.read() as txn:
            return {key.key_id: key for key in self._keys(txn)}

    def get(self, grant_id: str) -> Record | None:
        with self._environment.read() as txn:
            return self._get(txn, grant_id)

    def page(self, after: str, limit: int, wanted: Callable[[Grant], bool]) -> list[Record]:
        """Records in the order of their ids, which is the order of issue."""
        records: list[Record] = []
        with self._environment.read() as txn, txn.cursor(db=self._table("grants")) as cursor:
            if cursor.set_range(after.encode() + b"\0"):
                for value in cursor.iternext(keys=False):
                    if wanted((record := msgspec.msgpack.decode(value, type=Record)).grant):
                        records.append(record)
                        if len(records) == limit:
                            break
        return records

    def add(self, grant: Grant) -> None:
        with self._environment.write() as txn:
            self._sweep(txn, grant.issued_at_ms)
            if grant.ancestors and txn.stat(self._table("grants"))["entries"] >= limits.STORED_GRANTS:
                raise QueueFull(
                    f"the limit of {limits.STORED_GRANTS} unexpired grants is reached; issue shorter ones",
                    code="too_many_grants",
                )
            self._put(txn, Record(grant))
            txn.put(_expiry_key(grant), b"", db=self._table("expiry"))

    def renew(self, old: Grant, new: Grant) -> Record | None:
        """The record afterwards. It is left as it is if it was revoked, or renewed by someone else first."""
        with self._environment.write() as txn:
            record = self._get(txn, old.grant_id)
            if record is not None and record.revoked_at_ms is None and record.grant.revision == old.revision:
                self._put(txn, record := Record(new, previous=old))
                txn.delete(_expiry_key(old), db=self._table("expiry"))
                txn.put(_expiry_key(new), b"", db=self._table("expiry"))
            return record

    def revoke(self, grant_id: str, now_ms: int) -> Record | None:
        with self._environment.write() as txn:
            record = self._get(txn, grant_id)
            if record is not None and record.revoked_at_ms is None:
                self._put(txn, record := msgspec.structs.replace(record, revoked_at_ms=now_ms))
                self._new_generation(txn)
            return record

    def rotate(self, accepted_until_ms: int | None) -> Key:
        with self._environment.write() as txn:
            for old in self._keys(txn):
                ends = [end for end in (old.accepted_until_ms, accepted_until_ms) if end is not None]
                until_ms = min(ends, default=None)
                self._put_key(txn, msgspec.structs.replace(old, private=None, accepted_until_ms=until_ms))
            self._put_key(txn, key := Key.generate())
            self._new_generation(txn)
            return key

    def sweep(self, now_ms: int) -> int:
        """Removes expired records, in commits short enough to keep no other writer waiting."""
        total, removed = 0, SWEEP_BATCH
        while removed == SWEEP_BATCH:
            with self._environment.write() as txn:
                removed = self._sweep(txn, now_ms)
            total += removed
        return total

    def _sweep(self, txn: Any, now_ms: int) -> int:
        # No grant outlives its parent, so a revoked parent's record is never missed by a live child.
        removed = 0
        with txn.cursor(db=self._table("expiry")) as cursor:
            while removed < SWEEP_BATCH and cursor.first() and int.from_bytes(cursor.key()[:8]) <= now_ms:
                txn.delete(cursor.key()[8:], db=self._table("grants"))
                cursor.delete()
                removed += 1
        return removed

    def _initialise(self) -> str:
        meta = self._table("meta")
        with self._environment.read() as txn:
            if issuer := txn.get(_ISSUER, db=meta):
                return bytes(issuer).decode()
        with self._environment.write() as txn:
            if txn.put(_ISSUER, f"slotwise:{secrets.token_hex(6)}".encode(), overwrite=False, db=meta):
                self._put_key(txn, Key.generate())
                self._new_generation(txn)
            return bytes(txn.get(_ISSUER, db=meta)).decode()

    def _get(self, txn: Any, grant_id: str) -> Record | None:
        if not (grant_id.isascii() and 0 < len(grant_id) <= 64):
            return None
        value = txn.get(grant_id.encode(), db=self._table("grants"))
        return None if value is None else msgspec.msgpack.decode(value, type=Record)

    def _put(self, txn: Any, record: Record) -> None:
        txn.put(record.grant.grant_id.encode(), msgspec.msgpack.encode(record), db=self._table("grants"))

    def _keys(self, txn: Any) -> list[Key]:
        return [msgspec.msgpack.decode(value, type=Key) for _, value in txn.cursor(db=self._table("keys"))]

    def _put_key(self, txn: Any, key: Key) -> None:
        txn.put(key.key_id.encode(), msgspec.msgpack.encode(key), db=self._table("keys"))

    def _new_generation(self, txn: Any) -> None:
        txn.put(_GENERATION, secrets.token_bytes(8), db=self._table("meta"))

    def _table(self, name: str) -> Any:
        return self._environment.tables[name]


def _expiry_key(grant: Grant) -> bytes:
    return grant.expires_at_ms.to_bytes(8) + grant.grant_id.encode()
