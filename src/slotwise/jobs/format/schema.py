"""The JSON Schema of a definition, for editors. It comes from the same types as validation."""

import re
from typing import Any

from msgspec import inspect as kinds

from slotwise.jobs.format.definition import ARGS_OF, Definition
from slotwise.jobs.format.literals import PAIRS, REMOVE_IF_EMPTY, SPREAD
from slotwise.jobs.format.reading import shape_of
from slotwise.limits import JOB_OPS

Schema = dict[str, Any]

_DEFERRED: Schema = {
    "description": "Filled in just before launch.",
    "anyOf": [
        {"type": "string", "pattern": "%%.+%%"},
        {"const": REMOVE_IF_EMPTY},
        {"type": "object", "anyOf": [{"required": [SPREAD]}, {"required": [PAIRS]}]},
    ],
}


def job_schema() -> Schema:
    schema = _schema(shape_of(Definition), defers=False)
    ops = schema["properties"]["ops"]
    ops |= {"minItems": 1, "maxItems": JOB_OPS}
    ops["items"]["allOf"] = [
        {
            "if": {"properties": {"type": {"const": op_type}}, "required": ["type"]},
            "then": {"properties": {"args": {"$ref": f"#/$defs/{args.__name__}"}}},
        }
        for op_type, args in ARGS_OF.items()
    ]
    definitions = {args.__name__: _schema(shape_of(args), defers=True) for args in ARGS_OF.values()}
    del definitions["ContainerArgs"]["required"]  # The image may come from `global`.
    definitions["ProcessArgs"]["required"] = ["cmd"]
    definitions["ChatArgs"]["oneOf"] = [{"required": ["prompt"]}, {"required": ["messages"]}]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Slotwise job",
        **schema,
        "$defs": {**definitions, "Deferred": _DEFERRED},
    }


def _member(shape: kinds.Type, defers: bool) -> Schema:
    schema = _schema(shape, defers)
    if not defers or not schema:
        return schema
    notes = {"description": schema.pop("description")} if "description" in schema else {}
    return notes | {"anyOf": [schema, {"$ref": "#/$defs/Deferred"}]}


def _schema(shape: kinds.Type, defers: bool) -> Schema:
    match shape:
        case kinds.Metadata():
            return _schema(shape.type, defers) | (shape.extra_json_schema or {})
        case kinds.UnionType():
            return {"anyOf": [_schema(option, defers) for option in shape.types]}
        case kinds.LiteralType():
            return {"enum": list(shape.values)}
        case kinds.StrType():
            limits = _given(minLength=shape.min_length, maxLength=shape.max_length, pattern=shape.pattern)
            # Where any text will do, so will an unquoted number or `true`.
            loose = not shape.pattern or re.search(shape.pattern, "1")
            return {"type": ["string", "number", "boolean"] if loose else "string", **limits}
        case kinds.IntType() | kinds.FloatType():
            limits = _given(minimum=shape.ge, exclusiveMinimum=shape.gt, maximum=shape.le)
            return {"type": "integer" if isinstance(shape, kinds.IntType) else "number", **limits}
        case kinds.BoolType():
            return {"type": "boolean"}
        case kinds.NoneType():
            return {"type": "null"}
        case kinds.ListType():
            return {"type": "array", "items": _member(shape.item_type, defers)}
        case kinds.DictType():
            return {"type": "object", "additionalProperties": _member(shape.value_type, defers)}
        case kinds.StructType():
            properties = {field.encode_name: _member(field.type, defers) for field in shape.fields}
            required = [field.encode_name for field in shape.fields if field.required]
            if shape.tag_field:
                properties[shape.tag_field] = {"const": shape.tag}
                required.append(shape.tag_field)
            return {
                "type": "object",
                "properties": properties,
                "additionalProperties": not shape.forbid_unknown_fields,
                **_given(required=required or None, description=shape.cls.__doc__),
            }
    return {}


def _given(**members: Any) -> Schema:
    return {key: value for key, value in members.items() if value is not None}
