"""Names a process so that neither a reused pid nor a reboot can be taken for it."""

import functools
import os
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    host: str
    """The boot and the PID namespace within which `pid` means something."""
    pid: int
    start_ticks: int


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def start_ticks(pid: int) -> int:
    # The command's name comes before the other fields, and may hold spaces and brackets.
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])


def this_process() -> Process:
    return _process(os.getpid())


@functools.cache
def _process(pid: int) -> Process:
    return Process(f"{boot_id()}:{Path('/proc/self/ns/pid').stat().st_ino}", pid, start_ticks(pid))
