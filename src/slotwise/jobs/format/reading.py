"""Checks a document against the format's types. Unlike a decoder, it goes on after a problem.

What comes back is plain JSON that `msgspec.convert` accepts, with loose spellings (`"8080"`, `yes`) made
exact and with whatever was wrong left out.
"""

import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Final

from msgspec import inspect as kinds

from slotwise.documents import nearest
from slotwise.jobs.format.literals import LITERAL, REMOVE_IF_EMPTY, is_marker
from slotwise.jobs.format.problems import Path, Problem, show
from slotwise.jobs.format.source import TOO_DEEP, Unquoted
from slotwise.limits import NESTING
from slotwise.units import as_boolean, as_number

INVALID: Final[Any] = object()
COMPARED_NAMES: Final = 20_000
"""Looking for the nearest name is slow, so it is given up after about this many comparisons."""

_MISFIT: Final[Any] = object()
_SURROGATE = re.compile("[\ud800-\udfff]")
shape_of = cache(kinds.type_info)


def unwrap(shape: kinds.Type) -> kinds.Type:
    while isinstance(shape, kinds.Metadata):
        shape = shape.type
    return shape


def describe(shape: kinds.Type) -> str:
    match shape:
        case kinds.Metadata(type=inner, extra_json_schema=extra):
            return str((extra or {}).get("title") or describe(inner))
        case kinds.UnionType(types=options):
            return " or ".join(dict.fromkeys(describe(each) for each in options if each != kinds.NoneType()))
        case kinds.LiteralType(values=values):
            return "one of " + ", ".join(map(show, values))
        case kinds.IntType(ge=least, le=most):
            return f"a whole number from {least}" + (f" to {most}" if most else "")
        case kinds.FloatType(gt=None, ge=least):
            return f"a number from {least}"
        case kinds.FloatType(gt=least, le=most):
            return f"a number above {least} and up to {most}"
        case kinds.StrType(min_length=least):
            return "text that is not empty" if least else "text"
        case kinds.BoolType():
            return "true or false"
        case kinds.ListType():
            return "a list"
    return "an object"


def _is_null(value: Any) -> bool:
    return value is None or (type(value) is Unquoted and len(value) < 5 and value.meaning is None)


class Reader:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.defers = False
        """While set, what has a literal in it passes for any type. It is checked again at launch."""

    def report(self, path: Path, message: str) -> Any:
        self.problems.append(Problem(path, message))
        return INVALID

    def suggest(self, name: str, known: Any) -> str:
        near = nearest(name, known) if len(self.problems) * len(known) < COMPARED_NAMES else None
        return f"; did you mean {show(near)}?" if near else ""

    def suggest_key(self, key: str, record: type) -> str:
        return self.suggest(key, _fields_of(record)[0])

    def read(self, shape: kinds.Type, value: Any, path: Path) -> Any:
        if self.defers and self._is_deferred(shape, value):
            return self.anything(value, path)
        read = self._fit(shape, value, path)
        if read is not _MISFIT:
            return read
        choices = unwrap(shape)
        if isinstance(choices, kinds.StrType) and isinstance(value, list | dict):
            return self.report(path, f"expected text, not {show(value)}; if it is text, put it in quotes")
        named = isinstance(choices, kinds.LiteralType) and isinstance(value, str)
        hint = self.suggest(value, choices.values) if named else ""  # type: ignore[attr-defined]
        return self.report(path, f"expected {describe(shape)}, not {show(value)}{hint}")

    def anything(self, value: Any, path: Path) -> Any:
        if len(path) > NESTING:
            return self.report(path[:4], TOO_DEEP)
        if isinstance(value, dict):
            return self._mapping(kinds.DictType(kinds.StrType(), kinds.AnyType()), value, path)
        if isinstance(value, list | tuple):
            return self._list(kinds.ListType(kinds.AnyType()), value, path)
        plain = value.meaning if isinstance(value, Unquoted) else value
        if isinstance(plain, str):
            return self._text(kinds.StrType(), plain, path)
        if plain is None or (isinstance(plain, int | float) and abs(plain) < 2**63):
            return plain
        return self.report(path, f"{show(value)} is not a value that JSON can hold")

    def _is_deferred(self, shape: kinds.Type, value: Any) -> bool:
        if isinstance(value, str):
            return value == REMOVE_IF_EMPTY or ("%%" in value and LITERAL.search(value) is not None)
        if isinstance(value, list):
            return REMOVE_IF_EMPTY in value and not isinstance(unwrap(shape), kinds.AnyType | kinds.UnionType)
        return is_marker(value) and not isinstance(unwrap(shape), kinds.DictType | kinds.AnyType)

    def _fit(self, shape: kinds.Type, value: Any, path: Path) -> Any:
        while type(shape) is kinds.Metadata:
            if shape.extra:  # Marks a field that the caller reads by itself.
                return value if isinstance(value, shape.extra["read_later"]) else _MISFIT
            shape = shape.type
        return self._READERS[type(shape)](self, shape, value, path)

    def _text(self, shape: kinds.StrType, value: Any, path: Path) -> Any:
        if isinstance(value, bool):
            value = str(value).lower()
        elif isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        elif not isinstance(value, str | int | float):
            return _MISFIT
        text = str(value)
        if not text.isascii() and _SURROGATE.search(text):
            return self.report(path, "has half of a surrogate pair, which is not text")
        if shape.max_length and len(text.encode()) > shape.max_length:
            return self.report(path, f"is longer than the limit of {shape.max_length} bytes")
        if (shape.min_length and not text) or (shape.pattern and not re.search(shape.pattern, text)):
            return _MISFIT
        return text

    def _number(self, shape: Any, value: Any, path: Path) -> Any:
        value = as_number(value.meaning if isinstance(value, Unquoted) else value)
        if (
            value is None
            or abs(value) >= 2**53
            or (isinstance(shape, kinds.IntType) and type(value) is float)
        ):
            return _MISFIT
        too_low = (shape.ge is not None and value < shape.ge) or (shape.gt is not None and value <= shape.gt)
        return _MISFIT if too_low or (shape.le is not None and value > shape.le) else value

    def _boolean(self, shape: kinds.BoolType, value: Any, path: Path) -> Any:
        return _MISFIT if (boolean := as_boolean(value)) is None else boolean

    def _choice(self, shape: kinds.LiteralType, value: Any, path: Path) -> Any:
        # A YAML 1.1 tool that rewrites `restart_policy: no` leaves `false`.
        spelled = "no" if value is False else value.strip().lower() if isinstance(value, str) else None
        return next((choice for choice in shape.values if str(choice).lower() == spelled), _MISFIT)

    def _list(self, shape: kinds.ListType, value: Any, path: Path) -> Any:
        if not isinstance(value, list | tuple):
            return _MISFIT
        items = (self.read(shape.item_type, item, (*path, index)) for index, item in enumerate(value))
        return [item for item in items if item is not INVALID]

    def _mapping(self, shape: kinds.DictType, value: Any, path: Path) -> Any:
        if not isinstance(value, dict):
            return _MISFIT
        read = {}
        takes_text = isinstance(unwrap(shape.value_type), kinds.StrType)
        for key, item in value.items():
            place = (*path, str(key))
            if self.defers and is_marker({key: item}):
                name, item = key, self.anything(item, place)
            else:
                name = self.read(shape.key_type, key, place)
                item = self.read(shape.value_type, "" if item is None and takes_text else item, place)
            if name is not INVALID and item is not INVALID:
                read[name] = item
        return read

    def _record(self, shape: kinds.StructType, value: Any, path: Path) -> Any:
        if not isinstance(value, dict):
            return _MISFIT
        fields, required = _fields_of(shape.cls)
        read = {shape.tag_field: shape.tag} if shape.tag_field else {}
        for key, item in value.items():
            place = (*path, str(key))
            if key in fields:
                if _is_null(item):
                    continue
                item = self.read(fields[key], item, place)
            elif key == shape.tag_field:
                continue
            elif shape.forbid_unknown_fields:
                item = self.report(place, "is an unknown key" + self.suggest_key(str(key), shape.cls))
            else:
                item = self.anything(item, place)
            if item is not INVALID:
                read[str(key)] = item
        for key in required:
            if _is_null(value.get(key)):
                self.report((*path, key), "is required")
        return read

    def _whole_record(self, shape: kinds.StructType, value: Any, path: Path) -> Any:
        read = self._record(shape, value, path)
        return read if read is _MISFIT or all(key in read for key in _fields_of(shape.cls)[1]) else INVALID

    def partial(self, cls: type, value: Any, path: Path) -> dict[str, Any]:
        """The good fields of a record, even if a required one is not among them."""
        shape = shape_of(cls)
        assert isinstance(shape, kinds.StructType)
        read = self._record(shape, value, path)
        if read is _MISFIT:
            self.report(path, f"expected an object, not {show(value)}")
            return {}
        return dict(read)

    def _union(self, shape: kinds.UnionType, value: Any, path: Path) -> Any:
        options = [unwrap(option) for option in shape.types]
        tagged = {
            str(each.tag).lower(): each for each in options if isinstance(each, kinds.StructType) and each.tag
        }
        if tagged and isinstance(value, dict):
            if (chosen := tagged.get(str(value.get("type")).lower())) is not None:
                return self._fit(chosen, value, path)
            tags = ", ".join(show(each.tag) for each in tagged.values())
            return self.report((*path, "type"), f"expected one of {tags}, not {show(value.get('type'))}")
        for option in options:
            if (read := self._fit(option, value, path)) is not _MISFIT:
                return read
        return _MISFIT

    _READERS: ClassVar[dict[type, Callable[["Reader", Any, Any, Path], Any]]] = {
        kinds.AnyType: lambda self, shape, value, path: self.anything(value, path),
        kinds.NoneType: lambda self, shape, value, path: _MISFIT,
        kinds.StrType: _text,
        kinds.IntType: _number,
        kinds.FloatType: _number,
        kinds.BoolType: _boolean,
        kinds.LiteralType: _choice,
        kinds.ListType: _list,
        kinds.DictType: _mapping,
        kinds.StructType: _whole_record,
        kinds.UnionType: _union,
    }


@cache
def _fields_of(cls: type) -> tuple[dict[str, kinds.Type], list[str]]:
    shape = shape_of(cls)
    assert isinstance(shape, kinds.StructType)
    required = [field.encode_name for field in shape.fields if field.required]
    return {field.encode_name: field.type for field in shape.fields}, required
