"""The log's entries in LMDB. A key is an entry's position, and a value is the entry and its CRC-32."""

import struct
import zlib
from pathlib import Path
from typing import Any

from slotwise.core.machine import Machine
from slotwise.ledger.datafile import Damaged
from slotwise.ledger.tables import Layout, Transaction

_KEY, _CHECKSUM = struct.Struct(">Q"), struct.Struct("<I")

TABLE = "log"
# The log may exceed twice the live state by this much before any of it is written again.
SLACK_BYTES = 4 << 20
# Dead entries are kept this long, so that a process which is a little behind need not reload.
KEPT_BYTES = 1 << 20
# They are deleted a batch at a time: most commits then delete none, and none deletes enough to pause.
TRIM_EVERY_BYTES = 128 << 10
TRIM_AT_MOST = 4_096


def _checksum(position: int, entry: bytes | memoryview) -> bytes:
    return _CHECKSUM.pack(zlib.crc32(entry, position & 0xFFFF_FFFF))


class Entries:
    """Every method takes one of LMDB's own transactions, begun on the log's table."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._trimmed_to = 0

    def load(self, txn: Any, machine: Machine) -> None:
        """Replays the whole log into a machine that holds nothing."""
        cursor = txn.cursor()
        if cursor.first():
            first = _KEY.unpack(cursor.key())[0]
            if (needed_from := self._replay(cursor, machine, first)) < first:
                raise Damaged(self._path, f"the entries from {needed_from} to {first} are missing")
        try:
            machine.finish_loading()
        except (ValueError, TypeError, LookupError, OverflowError) as cause:
            raise Damaged(self._path, str(cause)) from cause

    def bytes_behind(self, txn: Any, machine: Machine) -> int | None:
        """None if what the machine needs next has been deleted, so that it has to load again."""
        cursor = txn.cursor()
        if not cursor.last():
            return 0 if machine.position == 0 else None
        end: int = _KEY.unpack(cursor.key())[0] + len(cursor.value()) - _CHECKSUM.size
        if end == machine.position or cursor.set_key(_KEY.pack(machine.position)):
            return end - machine.position
        return None

    def catch_up(self, txn: Any, machine: Machine) -> None:
        cursor = txn.cursor()
        cursor.set_key(_KEY.pack(machine.position))
        self._replay(cursor, machine, machine.position)

    def _replay(self, cursor: Any, machine: Machine, position: int) -> int:
        needed_from = position
        for key, value in cursor:
            entry = value[: -_CHECKSUM.size]
            if key != _KEY.pack(position):
                raise Damaged(self._path, f"the entry at {position} is missing")
            if not entry or value[-_CHECKSUM.size :] != _checksum(position, entry):
                raise Damaged(self._path, f"the entry at {position} fails its checksum")
            try:
                needed_from = machine.replay(position, entry)
            except (ValueError, TypeError, LookupError, OverflowError) as cause:
                raise Damaged(self._path, f"the entry at {position} is malformed: {cause}") from cause
            position += len(entry)
        return needed_from

    def append(self, txn: Any, position: int, entry: bytes, needed_from: int) -> None:
        if not txn.put(_KEY.pack(position), entry + _checksum(position, entry), append=True):
            raise Damaged(self._path, f"there is an entry past its end at {position}")
        trim_to = min(needed_from, position - KEPT_BYTES)
        if trim_to - self._trimmed_to >= TRIM_EVERY_BYTES:
            self._trim(txn, trim_to)

    def _trim(self, txn: Any, trim_to: int) -> None:
        cursor = txn.cursor()
        cursor.first()
        for _ in range(TRIM_AT_MOST):
            self._trimmed_to = _KEY.unpack(cursor.key())[0]
            if self._trimmed_to >= trim_to:
                break
            cursor.delete()


def _replayed(txn: Transaction) -> Machine:
    machine = Machine(0, "", 0, 0, str, SLACK_BYTES)
    Entries(txn.path).load(txn.raw, machine)
    return machine


def _start_over(restored: Transaction, replaced: Transaction | None) -> str | None:
    machine = _replayed(restored)
    position = machine.position
    entry = machine.start_over(None if replaced is None else _replayed(replaced))
    Entries(restored.path).append(restored.raw, position, entry, machine.needed_from)
    if replaced is None:
        return (
            "There was no sound ledger to read the last fencing token from. Tokens will not repeat as long "
            "as this machine's clock is later than the last one."
        )
    return None


LAYOUT = Layout("ledger", 1, (TABLE,), _replayed, _start_over, sealed=False)
