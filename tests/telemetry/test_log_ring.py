import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.core.log_ring import LogRing, split_lines

STDOUT, STDERR, INFO = 0, 1, 2


def lines_of(records):
    lines = [line for *_, text in records for line in split_lines(text, 0, 10**9)]
    assert len(lines) == sum(entries for *_, entries, _ in records)
    return lines


def through_ring(*chunks, capacity_bytes=1 << 20, step_ms=0):
    ring = LogRing(capacity_bytes)
    for order, chunk in enumerate(chunks):
        ring.feed(STDOUT, chunk, order * step_ms, order)
    ring.finish(len(chunks) * step_ms, len(chunks))
    dropped, records = ring.take()
    assert dropped == 0
    return lines_of(records)


@pytest.mark.parametrize(
    ("chunks", "lines"),
    [
        ([b"a\n\nb\n"], ["a", "", "b"]),
        ([b"he", b"", b"llo\nwor", b"ld"], ["hello", "world"]),
        ([b"a\r\nb\r", b"\nc\r\r", b"\n\r\n"], ["a", "b", "c", ""]),
        ([b"caf\xc3", b"\xa9\n"], ["café"]),
        ([b"\xff\x00ok\xc3\n"], ["\ufffd\x00ok\ufffd"]),
        (["a\u2028b\x0cc\n".encode()], ["a\u2028b\x0cc"]),
        ([b"\r10%\r50%\r100%\ndone\n"], ["100%", "done"]),
        ([b"last\r"], ["last"]),
        ([b"a\n\r"], ["a"]),
    ],
)
def test_output_becomes_lines(chunks, lines):
    assert through_ring(*chunks) == lines


def test_a_progress_bar_gives_a_frame_a_second_and_its_last():
    frames = [b"\r%d%%" % percent for percent in range(31)]
    assert through_ring(*frames, b"\n", step_ms=100) == ["0%", "10%", "20%", "30%"]


def test_a_progress_bar_longer_than_any_line_is_not_cut_into_pieces():
    frames = b"".join(b"\r%d of 100000" % done for done in range(100_001))
    assert through_ring(frames + b"\n")[1:] == ["100000 of 100000"]


@pytest.mark.parametrize("chunk_bytes", [1000, 65536, 10**6])
def test_an_overlong_line_is_cut_between_characters_and_loses_nothing(chunk_bytes):
    line = "€" * 50_000
    output = f"{line}\nnext\n".encode()
    *pieces, last = through_ring(
        *(output[at : at + chunk_bytes] for at in range(0, len(output), chunk_bytes))
    )
    assert [len(piece.encode()) for piece in pieces] == [65535, 65535, 18930]
    assert ("".join(pieces), last) == (line, "next")


def test_a_line_of_exactly_the_limit_stays_whole():
    assert through_ring(b"x" * 65536, b"\n") == ["x" * 65536]


def test_streams_have_their_own_unfinished_lines():
    ring = LogRing(4096)
    for order, (stream, chunk) in enumerate([(STDOUT, b"o"), (STDERR, b"err\n"), (STDOUT, b"ut\n")]):
        ring.feed(stream, chunk, 0, order)
    assert [(source, text) for _, _, source, _, text in ring.take()[1]] == [(1, b"err\n"), (0, b"out\n")]


def test_an_overlong_message_is_cut_short():
    ring = LogRing(1024)
    ring.add(INFO, ("é" * 500).encode(), 0, 0)
    assert ring.take()[1][0][-1].decode() == "é" * 126 + "..."


def test_memory_follows_use_up_to_the_capacity():
    ring = LogRing(1 << 20)
    assert ring.allocated_bytes == 0
    ring.feed(STDOUT, b"hello\n", 0, 0)
    assert ring.allocated_bytes <= 256
    for order in range(100):
        ring.feed(STDOUT, b"1234567\n" * 8192, order, order)
    assert ring.allocated_bytes == 1 << 20
    ring.take()
    assert (ring.allocated_bytes, len(ring)) == (0, 0)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    lines=st.lists(st.text("aé€", max_size=80), max_size=80),
    cuts=st.lists(st.tuples(st.integers(1, 700), st.integers(0, 1)), min_size=1, max_size=8),
    capacity_bytes=st.integers(1024, 3000),
)
def test_however_output_is_cut_the_ring_holds_its_newest_lines(lines, cuts, capacity_bytes):
    output = "".join(line + "\n" for line in lines).encode()
    ring, now_ms, order = LogRing(capacity_bytes), 0, 0
    while output:
        size, elapsed_ms = cuts[order % len(cuts)]
        now_ms, order = now_ms + elapsed_ms, order + 1
        ring.feed(STDOUT, output[:size], now_ms, order)
        output = output[size:]
    assert ring.allocated_bytes <= capacity_bytes
    dropped, records = ring.take()
    assert lines_of(records) == lines[dropped:]
    assert records or not lines
