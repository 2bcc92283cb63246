"""A GGUF file. It is refused by name, or all that is said of it fits in the file and can be sent as JSON."""

import struct

import msgspec
import orjson

from slotwise.errors import InvalidInput
from slotwise.runners.facts import facts_of
from slotwise.runners.models.header import read_header
from slotwise.runners.models.weights import Weights
from tests.fuzz.scratch import file_of

U8, U32, F32, STRING, ARRAY = 0, 4, 6, 8, 9
BOS = "tokenizer.ggml.bos_token_id"


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def array(kind, *items):
    return struct.pack("<IQ", kind, len(items)) + b"".join(items)


def gguf(tensors, *entries):
    head = b"GGUF" + struct.pack("<IQQ", 3, tensors, len(entries))
    head += b"".join(text(key) + struct.pack("<I", kind) + value for key, kind, value in entries)
    head += (text("output.weight") + struct.pack("<IQQIQ", 2, 4, 2, 0, 0)) * tensors
    return head + bytes(64 * tensors)


EXAMPLES = [
    gguf(
        1,
        ("general.architecture", STRING, text("llama")),
        ("general.alignment", U32, struct.pack("<I", 8)),
        ("llama.context_length", ARRAY, array(U8, b"\1", b"\2")),
        ("llama.rope.freq_base", F32, struct.pack("<f", 1e4)),
        ("nested", ARRAY, array(ARRAY, array(STRING, text("é")))),
    ),
    gguf(0, (BOS, U8, b"\1"), ("tokenizer.ggml.tokens", ARRAY, array(STRING, text("a"), text("<s>")))),
    gguf(0, (BOS, U8, b"\1"), ("tokenizer.ggml.tokens", ARRAY, array(U8, *[b"\0"] * 1025))),
]


def check(data):
    with file_of(data) as path:
        try:
            header = read_header(path)
        except InvalidInput as refusal:
            assert refusal.code == "bad_model" and str(path) in refusal.message
            return
        header.token_text(BOS).encode()
    weights = Weights((header,))
    assert all(0 <= tensor.size_bytes <= len(data) for tensor in header.tensors)
    assert weights.trained_context >= 0
    orjson.dumps(msgspec.to_builtins(facts_of(weights)))
    with file_of(data + b"more") as path:
        longer = read_header(path)
    assert repr((longer.metadata, longer.tensors)) == repr((header.metadata, header.tensors))
    assert longer.digest != header.digest
