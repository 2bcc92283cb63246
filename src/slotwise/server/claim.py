"""One server per data directory, and `server.json`, through which client commands find it."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import orjson

from slotwise.auth.admin_token import write_private
from slotwise.errors import Conflict, StorageError
from slotwise.server.sockets import BACKLOG, Sockets

ADDRESS_FILE: Final = "server.json"
LEADER_SOCKET: Final = "leader.sock"


@contextmanager
def claimed(data_dir: Path) -> Iterator[None]:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (data_dir / "server.lock").open("ab")
    except OSError as error:
        raise StorageError(
            f"cannot use {data_dir} as the data directory: {error.strerror}; choose another --data-dir"
        ) from None
    with lock:
        try:
            # This kind of lock ends with the process, even if children that it forked live a little longer.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Conflict(
                f"another server{_described(data_dir)} is already using {data_dir}; "
                "stop it, or choose another --data-dir",
                code="data_dir_in_use",
            ) from None
        (data_dir / ADDRESS_FILE).unlink(missing_ok=True)
        try:
            yield
        finally:
            (data_dir / ADDRESS_FILE).unlink(missing_ok=True)


@contextmanager
def leader_socket(data_dir: Path) -> Iterator[socket.socket]:
    """Listens in a claimed directory, at an address that holds for this process and those that it forks."""
    # A socket's path must fit 107 bytes, and the directory's own may not.
    folder = os.open(data_dir, os.O_PATH)
    path = Path(f"/proc/self/fd/{folder}/{LEADER_SOCKET}")
    try:
        path.unlink(missing_ok=True)
        try:
            sock = socket.create_server(str(path), family=socket.AF_UNIX, backlog=BACKLOG)
        except OSError as error:
            raise StorageError(f"cannot create {data_dir / LEADER_SOCKET} for the workers: {error}") from None
        with sock:
            yield sock
    finally:
        path.unlink(missing_ok=True)
        os.close(folder)


def publish_address(data_dir: Path, sockets: Sockets) -> None:
    address = {"url": sockets.local_url, "listen_url": sockets.listen_url, "pid": os.getpid()}
    write_private(data_dir / ADDRESS_FILE, orjson.dumps(address, option=orjson.OPT_APPEND_NEWLINE))


def _described(data_dir: Path) -> str:
    try:
        address = orjson.loads((data_dir / ADDRESS_FILE).read_bytes())
        return f" (pid {address['pid']}, at {address['listen_url']})"
    except (OSError, ValueError, KeyError):
        return ""
