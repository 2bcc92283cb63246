"""Workers and pools in LMDB. Writes leave the loop, and those that wait together share a commit."""

import asyncio
import logging
from pathlib import Path
from typing import Final, Literal, TypeVar

import msgspec

from slotwise.errors import StorageError
from slotwise.ledger.environment import Environment
from slotwise.ledger.tables import Layout, Transaction
from slotwise.ledger.writers import to_writer
from slotwise.mesh.records import Worker, WorkerPool

RETRY_S: Final = 1.0

Table = Literal["workers", "pools"]
R = TypeVar("R", bound=msgspec.Struct)

logger = logging.getLogger(__name__)


class MeshStore:
    def __init__(self, data_dir: Path) -> None:
        self._environment = Environment.open(data_dir, LAYOUT)
        self._pending: dict[tuple[Table, str], bytes | None] = {}
        self._waiting: list[asyncio.Future[None]] = []
        self._writer: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._failing = False

    def load(self, table: Table, kind: type[R]) -> list[R]:
        with self._environment.read() as txn:
            return _load(txn, table, kind)

    def save(self, table: Table, key: str, record: msgspec.Struct | None) -> None:
        """Writes the record as it is now, or removes it, in the background and until that succeeds."""
        self._pending[table, key] = None if record is None else msgspec.json.encode(record)
        self._start()

    async def write(self, table: Table, key: str, record: msgspec.Struct | None) -> None:
        """Returns once it is on disk. After an error or a cancellation, `save` what should be there."""
        self.save(table, key, record)
        self._waiting.append(written := asyncio.get_running_loop().create_future())
        await written

    async def close(self) -> None:
        self._start()
        if self._writer is not None:
            await self._writer
        if self._retry is not None:
            self._retry.cancel()
        self._environment.close()

    def _start(self) -> None:
        if self._writer is None and self._pending:
            self._writer = asyncio.create_task(self._write_pending())

    async def _write_pending(self) -> None:
        failure = None
        while self._waiting or (self._pending and failure is None):
            batch, waiting, failure = self._pending, self._waiting, None
            self._pending, self._waiting = {}, []
            try:
                await to_writer(LAYOUT, self._commit, batch)
            except StorageError as error:
                failure, self._pending = error, batch | self._pending
                if not self._failing:
                    logger.warning("Cannot store workers and pools, and will keep trying: %s", error)
            self._failing = failure is not None
            for written in waiting:
                if not written.done():
                    written.set_exception(failure) if failure else written.set_result(None)
        self._writer = None
        if self._retry is not None:
            self._retry.cancel()
        if self._pending:
            self._retry = asyncio.get_running_loop().call_later(RETRY_S, self._start)

    def _commit(self, batch: dict[tuple[Table, str], bytes | None]) -> None:
        with self._environment.write() as txn:
            for (table, key), value in batch.items():
                if value is None:
                    txn.delete(table, key.encode())
                elif txn.get(table, key.encode()) != value:  # A commit that dirties no page is not flushed.
                    txn.put(table, key.encode(), value)


def _load(txn: Transaction, table: Table, kind: type[R]) -> list[R]:
    return [msgspec.json.decode(value, type=kind) for _, value in txn.rows(table)]


def _decode_all(txn: Transaction) -> None:
    _load(txn, "workers", Worker)
    _load(txn, "pools", WorkerPool)


LAYOUT: Final = Layout("mesh", 1, ("workers", "pools"), _decode_all)
