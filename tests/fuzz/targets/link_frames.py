"""A message of a worker's link. It is whole frames that encode to the same bytes, or a protocol error."""

from slotwise.mesh.link.frames import PAYLOAD_BYTES, Kind, ProtocolError, cost, decode, encode

EXAMPLES = [b"".join(encode(kind, 3, b"\0\0\1\0"[: kind % 5]) for kind in Kind)]


def check(data):
    frames, refused = [], False
    try:
        frames.extend(decode(data))
    except ProtocolError:
        refused = True
    taken = b"".join(encode(*frame) for frame in frames)
    assert data.startswith(taken) and refused == (taken != data)
    assert sum(cost(frame.payload) for frame in frames) == len(taken)
    assert list(decode(encode(Kind.LAST, 1, data[:PAYLOAD_BYTES]))) == [(Kind.LAST, 1, data[:PAYLOAD_BYTES])]
