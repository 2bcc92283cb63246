"""Cuts a stream into reads. The cuts follow from its bytes, so an input fails the same way each time."""

import random


def reads_of(data, longest=40):
    rng, reads, at = random.Random(data), [], 0
    while at < len(data):
        size = rng.randint(1, rng.choice((2, longest)))
        reads.append(data[at : at + size])
        at += size
    return reads
