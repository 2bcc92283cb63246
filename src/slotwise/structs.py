"""Turns a caller's values into structs, and puts msgspec's refusals into words that name the remedy."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

import msgspec
from msgspec import inspect

from slotwise.documents import nearest
from slotwise.errors import InvalidInput

T = TypeVar("T")

_PLACE: Final = re.compile(r" - at (`key` in )?`\$([^`]*)`\Z")
_FIELD: Final = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)
_KINDS: Final = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}


def convert(value: object, kind: type[T], dec_hook: Callable[[type, Any], Any] | None = None) -> T:
    try:
        return msgspec.convert(value, kind, dec_hook=dec_hook)
    except msgspec.ValidationError as error:
        raise _refusal(error, kind) from None


def in_words(error: msgspec.ValidationError) -> str:
    """What is wrong, without where."""
    problem = _PLACE.sub("", str(error))
    if not problem.startswith("Expected"):
        return problem
    problem = re.sub(r", got `[^`]*`| \| null", "", "e" + problem[1:])
    return re.sub(
        "`([^`]*)`", lambda kinds: " or ".join(_KINDS.get(k, k) for k in kinds[1].split(" | ")), problem
    )


def _refusal(error: msgspec.ValidationError, kind: type) -> InvalidInput:
    place, problem = _PLACE.search(str(error)), in_words(error)
    path = place[2].removeprefix(".") if place else ""
    shapes = list(_shapes_at(inspect.type_info(kind), re.findall(r"\[[^\]]*\]|\w+", path)))
    if field := _FIELD.fullmatch(problem):
        name = f"{path}.{field[2][:80]}".removeprefix(".")
        if field[1] == "missing required":
            return InvalidInput(f"{name} is required", code="missing_field")
        known = [each.encode_name for shape in shapes for each in getattr(shape, "fields", ())]
        remedy = (
            f"did you mean {close}?" if (close := nearest(field[2], known)) else f"use {', '.join(known)}"
        )
        return InvalidInput(f"there is no field {name!r}; {remedy}", code="unknown_field")
    if problem.startswith("Invalid enum"):
        choices = [str(choice) for shape in shapes for choice in getattr(shape, "values", ())]
        problem = f"{problem.removeprefix('Invalid enum value ')[:80]} is not one of {', '.join(choices)}"
    path = f"a key of {path}" if place and place[1] else path
    return InvalidInput(f"{path}: {problem}" if path else problem, code="invalid_field")


def _shapes_at(shape: inspect.Type, steps: list[str]) -> Iterator[inspect.Type]:
    """Every type that the value at the end of `steps` may have."""
    match shape:
        case inspect.Metadata():
            yield from _shapes_at(shape.type, steps)
        case inspect.UnionType():
            for member in shape.types:
                yield from _shapes_at(member, steps)
        case _ if not steps:
            yield shape
        case inspect.StructType():
            for field in shape.fields:
                if field.encode_name == steps[0]:
                    yield from _shapes_at(field.type, steps[1:])
        case inspect.CollectionType():
            yield from _shapes_at(shape.item_type, steps[1:])
        case inspect.DictType():
            yield from _shapes_at(shape.value_type, steps[1:])
