"""Packed samples. A ring keeps the newest exactly, and thinning them is right for any times at all."""

import array
import struct

from slotwise.core.stat_ring import SAMPLE_BYTES, StatRing, thin

SAMPLE, KEPT = struct.Struct("=q8d"), 3
EXAMPLES = [b"".join(SAMPLE.pack(at * 700, *range(8)) for at in range(6))]


def check(data):
    data = data[: len(data) // SAMPLE_BYTES * SAMPLE_BYTES]
    ring = StatRing(KEPT * SAMPLE_BYTES + 1)
    for timestamp_ms, *measures in SAMPLE.iter_unpack(data):
        ring.add(timestamp_ms, tuple(measures))
    assert ring.take() == data[-KEPT * SAMPLE_BYTES :] and len(ring) == 0

    times, kept = array.array("q", data)[:: SAMPLE_BYTES // 8], []
    for index, time_ms in enumerate(times):
        if not kept or time_ms - times[kept[-1]] >= 1_000:
            kept.append(index)
    assert thin(times, 1_000) == kept
