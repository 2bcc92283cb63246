"""Every target on its examples and on seeded mutations of them. `make fuzz` goes much further."""

import random

import pytest

from tests.fuzz import catalogue


def mutated(examples, rng):
    data = bytearray(rng.choice(examples))
    for _ in range(rng.randint(1, 4)):
        at, donor = rng.randint(0, len(data)), rng.choice(examples)
        piece = rng.choice((rng.randbytes(1), donor[rng.randrange(len(donor)) :][: rng.randrange(20)]))
        data[at : at + rng.choice((0, len(piece), rng.randrange(8)))] = piece
    return bytes(data)


@pytest.mark.parametrize("count", [20, pytest.param(1_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", catalogue.NAMES)
def test_a_parser_keeps_its_promises(name, count):
    target, rng = catalogue.load(name), random.Random(count)
    for data in [b"", *target.EXAMPLES, *(mutated(target.EXAMPLES, rng) for _ in range(count))]:
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"The input was {data!r}")
            raise
