"""The filesystems under the data and the cache, and the ledger."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import psutil

from slotwise import limits, paths
from slotwise.cli.checkup.finding import Finding, Status
from slotwise.ledger.directory import DAMAGED_EXIT
from slotwise.units import format_size

FULL_BYTES: Final = 16 * limits.MIB
LOW_BYTES: Final = limits.GIB
VERIFY_TIMEOUT_S: Final = 60

# LMDB needs locks and a coherent shared mapping, which these do not promise.
_NETWORK: Final = frozenset(
    ["nfs", "nfs4", "cifs", "smb3", "9p", "virtiofs", "vboxsf", "ceph", "lustre", "gpfs", "beegfs", "afs"]
)
_VOLATILE: Final = frozenset(["tmpfs", "ramfs"])
_ELSEWHERE: Final = "Choose a directory on a local disk with --data-dir."


def check_data_dir(data_dir: Path) -> Iterator[Finding]:
    def finding(status: Status, summary: str, remedy: str | None = None) -> Finding:
        return Finding("data directory", status, f"{data_dir} {summary}", remedy)

    place = _nearest_existing(data_dir)
    if problem := _why_unusable(place):
        yield finding("failed", f"cannot be written: {problem}.", "Fix that, or choose another --data-dir.")
        return
    kind, free_bytes, found = _filesystem_of(place), shutil.disk_usage(place).free, []
    if kind in _NETWORK:
        found.append(
            finding(
                "failed", f"is on a network filesystem ({kind}), where the ledger can be damaged.", _ELSEWHERE
            )
        )
    elif kind.startswith("fuse."):
        found.append(
            finding(
                "warning", f"is on {kind}, which may not lock or map files as the ledger needs.", _ELSEWHERE
            )
        )
    elif kind in _VOLATILE:
        found.append(
            finding("warning", f"is in memory ({kind}): a reboot loses grants and jobs.", _ELSEWHERE)
        )
    if free_bytes < LOW_BYTES:
        remedy = "Free some space, or shorten `retention` under [jobs]. A full disk refuses every change."
        status: Status = "failed" if free_bytes < FULL_BYTES else "warning"
        found.append(finding(status, f"has only {format_size(free_bytes)} free.", remedy))
    token = data_dir / "admin.token"
    if token.exists() and token.stat().st_mode & 0o044 and data_dir.stat().st_mode & 0o011:
        found.append(finding("warning", "lets other users read admin.token.", f"Run `chmod 600 {token}`."))
    being = "is" if data_dir.exists() else "will be"
    yield from found or [finding("ok", f"{being} on {kind}, with {format_size(free_bytes)} free.")]


def check_cache_dir() -> Iterator[Finding]:
    cache = paths.cache_dir()
    place, remedy = (
        _nearest_existing(cache),
        "To download models and llama.cpp, set SLOTWISE_CACHE_DIR to a roomy disk.",
    )
    if problem := _why_unusable(place):
        yield Finding("cache", "warning", f"{cache} cannot be written: {problem}.", remedy)
    elif (free_bytes := shutil.disk_usage(place).free) < LOW_BYTES:
        yield Finding("cache", "warning", f"{cache} has only {format_size(free_bytes)} free.", remedy)
    else:
        yield Finding("cache", "ok", f"{cache} has {format_size(free_bytes)} free.")


def check_ledger(data_dir: Path) -> Iterator[Finding]:
    """Another process reads it, since a damaged page can crash its reader."""
    ledger = data_dir / "ledger"
    data = ledger / "data.mdb"
    if not data.exists() or not (size_bytes := data.stat().st_size):
        yield Finding("ledger", "ok", "There is none yet; the first start makes it.")
        return
    command = [sys.executable, "-P", "-m", "slotwise.ledger.verify", str(ledger)]
    try:
        verdict = subprocess.run(
            command, capture_output=True, text=True, timeout=VERIFY_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        summary = f"{ledger} could not be read within {VERIFY_TIMEOUT_S} s."
        yield Finding(
            "ledger", "failed", summary, "Resume or end the paused process that holds its write lock."
        )
        return
    said = verdict.stdout.strip() or f"reading {ledger} crashed"
    if verdict.returncode == 0:
        yield Finding("ledger", "ok", f"Every entry is sound ({format_size(size_bytes)}).")
    elif verdict.returncode == DAMAGED_EXIT or verdict.returncode < 0:
        remedy = f"Stop the server. Restore {ledger}, or move it aside to start with empty queues."
        yield Finding("ledger", "failed", f"{said}.", remedy)
    else:
        yield Finding("ledger", "failed", f"{said}.", "Run as the user, and with the version, that wrote it.")


def _nearest_existing(path: Path) -> Path:
    path = path.resolve()
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110 (it never raises)


def _why_unusable(place: Path) -> str | None:
    if not place.is_dir():
        return f"{place} is not a directory"
    return None if os.access(place, os.W_OK | os.X_OK) else f"{place} is read-only to this user"


def _filesystem_of(place: Path) -> str:
    # Of two mounts on one point, the later hides the earlier.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[each] for each in (place, *place.parents) if each in kinds), "an unknown filesystem")
