"""What this machine has, as far as this process may use it."""

import contextlib
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    index: int
    uuid: str
    name: str
    total_memory_bytes: int
    free_memory_bytes: int


class SystemInfo(msgspec.Struct, frozen=True, kw_only=True):
    total_memory: int
    """In bytes, as is `free_memory`. Both respect the cgroup's limit."""
    free_memory: int
    cpu_count: int
    platform: str
    arch: str
    gpus: tuple[Gpu, ...] = ()


def read_system() -> SystemInfo:
    memory = psutil.virtual_memory()
    total_bytes, free_bytes = memory.total, memory.available
    for limit_bytes, used_bytes in cgroup_memory():
        total_bytes = min(total_bytes, limit_bytes)
        free_bytes = min(free_bytes, max(limit_bytes - used_bytes, 0))
    return SystemInfo(
        total_memory=total_bytes,
        free_memory=free_bytes,
        cpu_count=usable_cpus(),
        platform=sys.platform,
        arch=platform.machine(),
        gpus=read_gpus(),
    )


def usable_cpus() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def default_threads() -> int | None:
    """None unless a quota or affinity applies: a runner counts the host's cores, and its threads spin."""
    usable = usable_cpus()
    return usable if usable < (psutil.cpu_count(logical=False) or usable) else None


def cgroup_memory() -> Iterator[tuple[int, int]]:
    """The limit and the use, less the file cache that can be dropped, of each cgroup that limits us."""
    for folder in _cgroups("memory"):
        if limit := _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            used = _numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes")
            words = _words(folder / "memory.stat")
            counters = dict(zip(words[::2], words[1::2], strict=False))
            cached = int(counters.get("total_inactive_file") or counters.get("inactive_file") or 0)
            yield limit[0], max(sum(used) - cached, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, in either version of the hierarchy."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(path: Path) -> list[int]:
    """Leaves out `max` and `-1`, which both mean no limit."""
    return [int(word) for word in _words(path) if word.isdecimal()]


def read_gpus() -> tuple[Gpu, ...]:
    """The NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` leaves us. Without a driver there are none."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    gpus = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            # A device that has fallen off the bus, or shares the host's memory, cannot say what it has.
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                gpus.append(
                    Gpu(
                        index=index,
                        uuid=pynvml.nvmlDeviceGetUUID(handle),
                        name=pynvml.nvmlDeviceGetName(handle),
                        total_memory_bytes=memory.total,
                        free_memory_bytes=memory.free,
                    )
                )
    except pynvml.NVMLError:
        return ()
    finally:
        pynvml.nvmlShutdown()
    return visible_gpus(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible_gpus(gpus: list[Gpu], selection: str | None) -> tuple[Gpu, ...]:
    """As CUDA reads the variable: indexes or UUID prefixes, up to the first entry that names no device."""
    if selection is None:
        return tuple(gpus)
    chosen: list[Gpu] = []
    for entry in map(str.strip, selection.split(",")):
        named = [
            g for g in gpus if entry == str(g.index) or (entry[:4] == "GPU-" and g.uuid.startswith(entry))
        ]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return tuple(chosen)
