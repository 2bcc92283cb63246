"""A container engine's output. Each byte goes to its frame's stream, however the frames are cut."""

from slotwise.jobs.providers.container.frames import FrameParser
from tests.fuzz.reads import reads_of

EXAMPLES = [b"\1\0\0\0\0\0\0\3ab\n\2\0\0\0\0\0\0\0\3\0\0\0\0\0\0\2no\0\0\0\0\0\0\1\0cut"]


def spelled(data):
    found = []
    while len(data) >= 8:
        if data[0] > 3:
            return [*found, "refused"]
        end = 8 + int.from_bytes(data[4:8])
        found += [("stdout" if data[0] < 2 else "stderr", byte) for byte in data[8:end]]
        data = data[end:]
    return found


def check(data):
    for reads in ([data], reads_of(data)):
        parser, found = FrameParser(), []
        try:
            for chunk in reads:
                for stream, piece in parser.feed(chunk):
                    found += [(stream, byte) for byte in piece]
        except ValueError:
            found.append("refused")
        assert found == spelled(data)
