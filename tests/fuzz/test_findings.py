"""Inputs that the targets' properties once failed on. The ledger's are in `test_record_findings.py`."""

import array
import struct
import tracemalloc

import pytest

from slotwise.core.stat_ring import thin
from slotwise.errors import InvalidInput, RunnerError
from slotwise.gateway import events
from slotwise.jobs.format.literals import Expander
from slotwise.runners.models.header import read_header
from slotwise.runners.models.safetensors import list_tensors
from tests.fuzz.scratch import file_of
from tests.fuzz.targets import gguf_header, runner_reply, shell_quoting


def test_times_at_both_ends_of_their_range_are_thinned_without_overflow():
    assert thin(array.array("q", [-(2**63), 2**63 - 1, -(2**63)]), 1_000) == [0, 1]


def test_a_tiny_gguf_file_that_claims_a_long_name_takes_no_memory():
    tracemalloc.start()
    try:
        with (
            file_of(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 200 << 20)) as path,
            pytest.raises(InvalidInput, match="ends inside its header"),
        ):
            read_header(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_long_vocabulary_of_numbers_is_not_read_as_strings():
    tokens = gguf_header.array(gguf_header.U8, *[b"\xff"] * 1025)
    entries = (gguf_header.BOS, gguf_header.U8, b"\1"), ("tokenizer.ggml.tokens", gguf_header.ARRAY, tokens)
    with file_of(gguf_header.gguf(0, *entries)) as path:
        assert read_header(path).token_text(gguf_header.BOS) == ""


def tensor(shape, size_bytes):
    return f'{{"w":{{"dtype":"F16","shape":{shape},"data_offsets":[0,{size_bytes}]}}}}'.encode()


SAFETENSORS = {
    "two negative dimensions": (tensor([-1, -1], 2), "shape"),
    "a negative size": (tensor([-1], -2), "shape"),
    "no dimension": (tensor([], 2), "shape"),
    "endless empty rows": (tensor([0, 10**20], 0), "shape"),
    "more dimensions than numpy has": (tensor([1] * 70, 2), "shape"),
    "deep nesting": (b'{"a":' + b"[" * 3_000, "corrupt"),
}


@pytest.mark.parametrize("case", SAFETENSORS)
def test_a_safetensors_header_that_cannot_be_used_is_refused(case):
    header, reason = SAFETENSORS[case]
    with (
        file_of(struct.pack("<Q", len(header)) + header + bytes(8)) as path,
        pytest.raises(InvalidInput, match=reason),
    ):
        list_tensors(path)


@pytest.mark.parametrize(
    "key",
    ["NaN", "1e999", r'"\ud800"', "[" * 600 + "]" * 600],
    ids=["not a number", "infinite", "half a surrogate pair", "deep nesting"],
)
def test_a_result_that_could_not_be_sent_on_is_not_json(key):
    with pytest.raises(InvalidInput, match="needs JSON"):
        Expander(lambda _: [f'{{"key":{key},"value":1}}']).value({"__pairs__": "%%item%%"})


def test_an_event_too_deep_to_write_again_is_the_runners_fault():
    with pytest.raises(RunnerError, match="cannot be passed on"):
        events.encode(events.decode(b'{"a":' + b"[" * 300 + b"]" * 300 + b"}"))


async def test_a_long_chunk_extension_is_read_however_it_is_cut():
    reads = [runner_reply.CHUNKED + b"1;" + b"x" * 2_000, b"\r\na\r\n0\r\n\r\n"]
    assert await runner_reply.received(reads) == ((200, "", b"a"), True)


SCRIPTS = {
    "a shell on a here-document in backticks": "printf %s \"`sh <<'END'\nprintf %s @\nEND\n`\"",
    "a shell on a here-document, with a dash": "sh - <<'END'\nprintf %s @\nEND",
    "with a long option": "bash --norc <<'END'\nprintf %s @\nEND",
    "with arguments": "sh -s a <<'END'\nprintf %s @\nEND",
    "with a redirection": "sh 2>&1 <<'END'\nprintf %s @\nEND",
    "with a quoted name": "'sh' <<'END'\nprintf %s @\nEND",
    "in the middle of a pipeline": "cat <<'END' | sh | cat\nprintf %s @\nEND",
    "a hash after an escaped space": 'printf %s \\ #"<@>"',
    "an escaped dollar in backticks": 'printf %s "`printf %s "\\$(printf %s @)"`"',
    "backticks in backticks": 'printf %s "`printf %s "\\`sh -c \'printf %s @\'\\`"`"',
}


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("case", SCRIPTS)
def test_a_result_stays_text(case, shell):
    expected = shell_quoting.run(shell, SCRIPTS[case].replace("@", shell_quoting.WORD), {})[0]
    assert shell_quoting.WORD in expected
    printed = shell_quoting.run_filled(shell, SCRIPTS[case])
    assert printed == (expected.replace(shell_quoting.WORD, shell_quoting.TEXT), b"")
