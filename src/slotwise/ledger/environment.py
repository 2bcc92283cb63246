"""One LMDB environment, opened once per process however many users it has, and safe across `fork`."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import lmdb

from slotwise.errors import StorageError

# Only address space: without `writemap` the file grows as it is written.
MAP_BYTES = 256 << 30
_FORMAT_KEY = b"format"
_CORRUPTION = (lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError)
_COPY_LIVE_PAGES = (
    "import lmdb, sys; lmdb.open(sys.argv[1], readonly=True, lib_version=0).copyfd(1, compact=True)"
)


def _live_pages_are_readable(path: Path) -> bool:
    """Reading a page that is missing is a SIGBUS, so another process tries."""
    command = [sys.executable, "-P", "-c", _COPY_LIVE_PAGES, str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as reader:
        # Not to /dev/null, which would take the pages without reading them.
        while reader.stdout and reader.stdout.read(1 << 20):
            pass
    return reader.returncode == 0


class Environment:
    """Named tables in a folder, under a format version.

    `with environment.write() as txn: txn.put(key, value, db=environment.tables["jobs"])` is one commit. It
    may wait for another process and for the disk, so an event loop leaves it to a thread.
    """

    _open: ClassVar[dict[Path, "Environment"]] = {}
    _registry_lock: ClassVar[threading.RLock] = threading.RLock()

    @classmethod
    def open(cls, path: Path, *, version: int, tables: Sequence[str], sync: bool = True) -> Self:
        """Opens or creates the environment. Pair each call with one `close`."""
        path = path.resolve()
        with cls._registry_lock:
            environment = cls._open.get(path)
            if not isinstance(environment, cls):
                environment = cls._open[path] = cls(path, version, tables, sync)
            environment._users += 1
            return environment

    def __init__(self, path: Path, version: int, tables: Sequence[str], sync: bool) -> None:
        self.path = path
        self.tables: dict[str, Any] = {}
        self.writing = threading.RLock()
        """Held during a write transaction, so that `fork` never copies one."""
        self._version, self._table_names, self._sync = version, ("meta", *tables), sync
        self._users = 0
        self._env: lmdb.Environment | None = self._connect()

    @property
    def env(self) -> lmdb.Environment:
        if self._env is None:
            with self._registry_lock:
                if self._users == 0:
                    raise StorageError(f"{self.path} is closed", code="closed")
                self._env = self._env or self._connect()
        return self._env

    @contextmanager
    def read(self, *, buffers: bool = False, table: str | None = None) -> Iterator[Any]:
        env: Any = self.env  # Its stubs take only a literal for `buffers`.
        with self._storage_errors("read"), env.begin(self.tables.get(table or ""), buffers=buffers) as txn:
            yield txn

    @contextmanager
    def write(self, *, buffers: bool = False) -> Iterator[Any]:
        env: Any = self.env
        with self.writing, self._storage_errors("write"), env.begin(write=True, buffers=buffers) as txn:
            yield txn

    def close(self) -> None:
        with self._registry_lock:
            self._users -= 1
            if self._users == 0:
                del self._open[self.path]
                self._disconnect()

    def failure(self, action: str, cause: Exception) -> StorageError:
        if isinstance(cause, _CORRUPTION):
            return StorageError(f"{self.path} is damaged ({cause}); restore it from a backup", code="damaged")
        hint = "; check that its disk has room and is writable" if action == "write" else ""
        return StorageError(f"cannot {action} {self.path}: {cause}{hint}")

    @contextmanager
    def _storage_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except lmdb.Error as cause:
            raise self.failure(action, cause) from cause

    def _connect(self) -> lmdb.Environment:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            env = lmdb.open(
                str(self.path),
                map_size=MAP_BYTES,
                max_dbs=len(self._table_names),
                max_readers=1024,
                sync=self._sync,
                mode=0o600,
                lib_version=0,
            )
        except (OSError, lmdb.Error) as cause:
            raise self.failure("open", cause) from cause
        try:
            with self._storage_errors("open"):
                self._check_length(env)
                env.reader_check()  # A killed reader would pin its pages for ever.
                self._check_version(env)
                self.tables = {name: env.open_db(name.encode()) for name in self._table_names}
        except BaseException:
            env.close()
            raise
        return env

    def _check_length(self, env: lmdb.Environment) -> None:
        """LMDB opens a truncated file, and then the first reader dies of SIGBUS.

        A sound file can be short too: pages that one commit both took and freed are never written.
        """
        data = self.path / "data.mdb"
        needed = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
        if (size := data.stat().st_size) < needed and not _live_pages_are_readable(self.path):
            raise StorageError(
                f"{data} is truncated: it has {size} of {needed} bytes; restore it from a backup",
                code="damaged",
            )

    def _check_version(self, env: lmdb.Environment) -> None:
        meta = env.open_db(b"meta")
        with env.begin(write=True, db=meta) as txn:
            txn.put(_FORMAT_KEY, b"%d" % self._version, overwrite=False)
            found = bytes(txn.get(_FORMAT_KEY) or b"").decode(errors="replace")
        if found != str(self._version):
            raise StorageError(
                f"{self.path} has format {found}, and this Slotwise reads format {self._version}; "
                "upgrade Slotwise",
                code="unknown_format",
            )

    def _disconnect(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None

    @classmethod
    def _before_fork(cls) -> None:
        cls._registry_lock.acquire()
        for environment in cls._open.values():
            environment.writing.acquire()

    @classmethod
    def _after_fork_in_parent(cls) -> None:
        for environment in cls._open.values():
            environment.writing.release()
        cls._registry_lock.release()

    @classmethod
    def _after_fork_in_child(cls) -> None:
        cls._registry_lock = threading.RLock()
        for environment in cls._open.values():
            environment.writing = threading.RLock()
            environment._disconnect()


os.register_at_fork(
    before=Environment._before_fork,
    after_in_parent=Environment._after_fork_in_parent,
    after_in_child=Environment._after_fork_in_child,
)
