"""An op's output. A ring keeps the newest lines within its size, counts the others, and invents nothing."""

from slotwise.core.log_ring import LogRing, split_lines
from tests.fuzz.reads import reads_of

CAPACITY_BYTES, ALL = 1024, 10**9
EXAMPLES = [b"one\ntwo\r\n\r10%\r50%\r\r\nend", "€".encode() * 200 + b"\n\xff\0\n", b"a line\n" * 200]


def lines_of(records):
    lines = [line for *_, text in records for line in split_lines(text, 0, ALL)]
    assert len(lines) == sum(entries for *_, entries, _ in records)
    return lines


def through_ring(reads, drained):
    ring, records = LogRing(CAPACITY_BYTES), []
    for order, data in enumerate(reads):
        ring.feed(0, data, order // 4 * 300, order)
        assert ring.allocated_bytes <= CAPACITY_BYTES
        if drained:
            records += ring.take()[1]
    ring.finish(len(reads) * 300, len(reads))
    dropped, last = ring.take()
    return dropped, records + last


def check(data):
    _, every = through_ring(reads_of(data), drained=True)
    lines = lines_of(every)
    for reads in (reads_of(data), [data]):
        dropped, newest = through_ring(reads, drained=False)
        kept = lines_of(newest)
        # Which frames of a progress bar are kept depends on when they came.
        if b"\r" not in data or len(reads) > 1:
            assert kept == lines[dropped:]
    if b"\r" not in data:
        assert b"".join(text for *_, text in every).replace(b"\n", b"") == data.replace(b"\n", b"")

    shown = [line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in data.split(b"\n")]
    assert split_lines(data + b"\nunfinished", 1, 5) == shown[1:6]

    ring = LogRing(CAPACITY_BYTES)
    ring.add(2, data, 0, 0)
    [(*_, message)] = ring.take()[1]
    assert message == data or (len(data) > CAPACITY_BYTES // 4 and data.startswith(message[:-3]))
