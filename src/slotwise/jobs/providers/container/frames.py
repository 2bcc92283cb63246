"""The engine's multiplexed output: frames of a stream number, three zeros, a big-endian size, and data."""

import struct
from collections.abc import Iterator
from typing import Final

from slotwise.jobs.providers.base import Stream

_HEADER: Final = struct.Struct(">B3xI")
# 0 is stdin, echoed; 3 carries the engine's own errors.
_STREAMS: Final[tuple[Stream, ...]] = ("stdout", "stdout", "stderr", "stderr")


class FrameParser:
    """Passes data on as it arrives, so that a frame of any size needs no buffer."""

    def __init__(self) -> None:
        self._header = b""
        self._stream: Stream = "stdout"
        self._remaining_bytes = 0

    def feed(self, chunk: bytes) -> Iterator[tuple[Stream, bytes]]:
        at = 0
        while at < len(chunk):
            if self._remaining_bytes:
                data = chunk[at : at + self._remaining_bytes]
                self._remaining_bytes -= len(data)
                yield self._stream, data
            else:
                data = chunk[at : at + _HEADER.size - len(self._header)]
                self._add_to_header(data)
            at += len(data)

    def _add_to_header(self, data: bytes) -> None:
        self._header += data
        if len(self._header) == _HEADER.size:
            number, self._remaining_bytes = _HEADER.unpack(self._header)
            if number >= len(_STREAMS):
                raise ValueError(f"{self._header!r} is not the header of a frame")
            self._stream, self._header = _STREAMS[number], b""
