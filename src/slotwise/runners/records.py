"""Two short lists that a data directory keeps about its models."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec

from slotwise.errors import StorageError
from slotwise.runners.files import locked, write_whole

VERSION = 1


class Records(msgspec.Struct, frozen=True):
    version: int = VERSION
    pulled: tuple[str, ...] = ()
    """Repositories to serve beside the configured models."""
    resources: tuple[str, ...] = ()
    """What was registered with the scheduler, to delete it when its model is no longer configured."""


def read_records(data_dir: Path) -> Records:
    path = data_dir / "models.json"
    try:
        records = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=Records)
    except FileNotFoundError:
        return Records()
    except (OSError, msgspec.DecodeError) as error:
        raise StorageError(f"cannot read {path}: {error}. Delete it and pull the models again") from None
    if records.version > VERSION:
        raise StorageError(f"{path} has format {records.version}, written by a newer Slotwise: upgrade")
    return records


async def update_records(data_dir: Path, change: Callable[[Records], Records]) -> None:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        async with locked(data_dir / "models.lock"):
            before = read_records(data_dir)
            if (after := change(before)) != before:
                text = msgspec.json.format(msgspec.json.encode(after)) + b"\n"
                await asyncio.to_thread(write_whole, data_dir / "models.json", text)
    except OSError as error:
        raise StorageError(f"cannot write {data_dir / 'models.json'}: {error.strerror}") from error


async def record_pull(data_dir: Path, source: str) -> None:
    def add(records: Records) -> Records:
        known = source.lower() in map(str.lower, records.pulled)
        return records if known else msgspec.structs.replace(records, pulled=(*records.pulled, source))

    await update_records(data_dir, add)
