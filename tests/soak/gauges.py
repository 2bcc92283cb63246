"""What a process holds on to, and whether that stays flat.

Work in progress makes a gauge jump, but only what is never given back raises its floor. So the floor of the
last quarter of a run is compared with that of the second. The first is for warming up and filling histories.
"""

from typing import NamedTuple

import psutil

from slotwise.limits import MIB


class Sample(NamedTuple):
    anonymous_mib: float
    mapped_mib: float
    """The rest of resident memory: code, and pages of LMDB files, which the kernel can drop."""
    descriptors: int
    threads: int
    children: int

    @classmethod
    def of(cls, pid):
        process = psutil.Process(pid)
        memory = process.memory_info()
        counts = process.num_fds(), process.num_threads(), len(process.children())
        return cls((memory.rss - memory.shared) / MIB, memory.shared / MIB, *counts)


def floors(samples):
    """Of the second quarter, and of the last."""
    quarter = max(1, len(samples) // 4)
    windows = samples[quarter : 2 * quarter], samples[-quarter:]
    return [Sample(*map(min, zip(*window, strict=True))) for window in windows]


def leaks(samples, growth_mib, growth_count):
    """The gauges whose floor rose by more than it may.

    A heap or a pool may still settle by a little. A leak adds to it with every act of some kind, and even the
    rarest kind comes some two hundred times between the floors of a ten-minute run.
    """
    allowed = {"anonymous_mib": growth_mib} | dict.fromkeys(
        ("descriptors", "threads", "children"), growth_count
    )
    early, late = floors(samples)
    return [name for name, most in allowed.items() if getattr(late, name) - getattr(early, name) > most]
