"""Reads safetensors with numpy alone, which has no bfloat16 of its own."""

import math
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from slotwise import limits
from slotwise.errors import InvalidInput
from slotwise.units import format_size

MAX_DIMENSIONS = 4  # As many as llama.cpp has.

_STORED_AS: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True, slots=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, first_row: int, rows: int) -> NDArray[np.float32]:
        kind, width = _STORED_AS[self.dtype], math.prod(self.shape[1:])
        rows = min(rows, self.shape[0] - first_row)
        raw = np.fromfile(
            self.path, kind, rows * width, offset=self.offset + first_row * width * kind.itemsize
        )
        # A bfloat16 is the upper half of a float32.
        values = (
            (raw.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else raw.astype(np.float32)
        )
        return values.reshape(rows, *self.shape[1:])


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    size_bytes = path.stat().st_size
    try:
        start, entries = _read_header(path, size_bytes)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path.name} is corrupt: {error}", code="bad_model") from None
    for name, entry in entries.items():
        if entry.dtype not in _STORED_AS:
            raise InvalidInput(
                f"{path.name} stores {name} as {entry.dtype}, and Slotwise converts F32, F16 and BF16: "
                "name a GGUF repository of this model",
                code="unsupported_model",
            )
        if not 1 <= len(entry.shape) <= MAX_DIMENSIONS or min(entry.shape) < 1:
            raise InvalidInput(
                f"{path.name} gives {name} a shape that no weights have: {reprlib.repr(entry.shape)}",
                code="unsupported_model",
            )
        begin, end = entry.data_offsets
        expected_bytes = math.prod(entry.shape) * _STORED_AS[entry.dtype].itemsize
        if begin < 0 or end - begin != expected_bytes or start + end > size_bytes:
            raise InvalidInput(f"{path.name} is truncated or corrupt at {name}", code="bad_model")
    return {
        name: StoredTensor(path, e.dtype, e.shape, start + e.data_offsets[0]) for name, e in entries.items()
    }


def _read_header(path: Path, size_bytes: int) -> tuple[int, dict[str, _Entry]]:
    """Where the weights start, and what they are."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > limits.SAFETENSORS_HEADER_BYTES:
            raise ValueError(
                f"its header is over the limit of {format_size(limits.SAFETENSORS_HEADER_BYTES)}"
            )
        if 8 + length > size_bytes:
            raise ValueError("its header is longer than the file")
        raw = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    raw.pop("__metadata__", None)
    return 8 + length, {name: msgspec.json.decode(entry, type=_Entry) for name, entry in raw.items()}
