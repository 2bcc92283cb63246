"""What a process tree uses."""

import os
from dataclasses import dataclass
from pathlib import Path

from slotwise.processes.tree import Process

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True, slots=True)
class TreeStats:
    """CPU and disk figures are totals so far, and include the children that members have waited for."""

    processes: int
    cpu_seconds: float
    memory_bytes: int
    disk_read_bytes: int | None
    disk_write_bytes: int | None


def measure(members: list[Process]) -> TreeStats:
    disk = [counters for member in members if (counters := _disk_counters(member.pid))]
    return TreeStats(
        processes=len(members),
        cpu_seconds=sum(member.cpu_ticks for member in members) / _TICKS_PER_SECOND,
        memory_bytes=sum(member.resident_pages for member in members) * _PAGE_BYTES,
        disk_read_bytes=sum(read for read, _ in disk) if disk else None,
        disk_write_bytes=sum(written for _, written in disk) if disk else None,
    )


def _disk_counters(pid: int) -> tuple[int, int] | None:
    try:
        counters = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
        return int(counters["read_bytes"]), int(counters["write_bytes"])
    except (OSError, KeyError):
        return None
