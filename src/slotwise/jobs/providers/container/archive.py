"""A folder as a tar stream, which is how the Engine API takes files."""

import asyncio
import tarfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Final

from slotwise.limits import MIB

_CHUNK_BYTES: Final = 1 * MIB


async def tar_stream(folder: Path) -> AsyncIterator[bytes]:
    """Everything in it is writable by all, since the image may run as any user."""
    pieces = _pieces(folder)
    while piece := await asyncio.to_thread(next, pieces, b""):
        yield piece


def _pieces(folder: Path) -> Iterator[bytes]:
    for path in [folder, *sorted(folder.rglob("*"))]:
        member, status = tarfile.TarInfo(str(path.relative_to(folder))), path.stat()
        member.mtime = int(status.st_mtime)
        if path.is_dir():
            member.type, member.mode = tarfile.DIRTYPE, 0o777
            yield member.tobuf()
            continue
        member.size, member.mode = status.st_size, 0o777
        yield member.tobuf()
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
        if padding := -member.size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
