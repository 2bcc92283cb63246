from typing import Annotated, Literal

import msgspec
import pytest

from slotwise import InvalidInput
from slotwise.structs import convert


class Item(msgspec.Struct, forbid_unknown_fields=True):
    colour: Literal["red", "blue"] | int = "red"


class Order(msgspec.Struct, forbid_unknown_fields=True):
    count: Annotated[int, msgspec.Meta(le=5)]
    items: list[Item] | None = None
    notes: dict[Annotated[str, msgspec.Meta(max_length=2)], Item] = {}


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"count": 6}, "invalid_field", "count: expected a whole number <= 5"),
        ({"items": "a"}, "invalid_field", "items: expected a list"),
        ({"items": [{"colour": "x"}]}, "invalid_field", "items[0].colour: 'x' is not one of blue, red"),
        ({"notes": {"abc": {}}}, "invalid_field", "a key of notes: expected text of length <= 2"),
        (
            {"items": [{"color": 1}]},
            "unknown_field",
            "there is no field 'items[0].color'; did you mean colour?",
        ),
        ({"xyz": 1}, "unknown_field", "there is no field 'xyz'; use count, items, notes"),
        ({}, "missing_field", "count is required"),
    ],
)
def test_a_refusal_names_the_field_and_the_remedy(fields, code, message):
    with pytest.raises(InvalidInput) as refusal:
        convert(fields, Order)
    assert (refusal.value.code, refusal.value.message) == (code, message)
