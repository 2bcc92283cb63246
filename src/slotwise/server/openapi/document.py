"""The OpenAPI 3.1 document, from the operations and the access table."""

import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import Annotated, Any, Final

import msgspec
import orjson

from slotwise import __version__
from slotwise.server import gate
from slotwise.server.access import NEEDS
from slotwise.server.gate import Need
from slotwise.server.openapi import admission, grants, inference, jobs, mesh, runners, server
from slotwise.server.openapi.commands import Id
from slotwise.server.openapi.errors import refusal_at
from slotwise.server.openapi.operation import JSON, Operation

Json = dict[str, Any]

OPERATIONS_BY_TAG: Final = {
    "Admission": admission.OPERATIONS,
    "OpenAI": inference.OPENAI,
    "Anthropic": inference.ANTHROPIC,
    "Ollama": inference.OLLAMA,
    "Runners": runners.OPERATIONS,
    "Jobs": jobs.OPERATIONS,
    "Mesh": mesh.OPERATIONS,
    "Grants": grants.OPERATIONS,
    "Server": server.OPERATIONS,
}

_SCHEMAS: Final = "#/components/schemas/"
_PLACEHOLDER: Final = re.compile(r"{(\w*)}")
_SECURITY_SCHEMES: Final = {
    "bearer": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT", "description": "A grant."},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key", "description": "The same grant."},
}


class Schemas:
    """Hands out schemas that `fill` completes: msgspec must see all types at once to name them apart."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Any, Json]] = []
        self._given: Json = {}

    def of(self, kind: Any) -> Json:
        if isinstance(kind, dict):
            return self._adopt(kind)
        schema: Json = {}
        self._wanted.append((kind, schema))
        return schema

    def fill(self) -> Json:
        """Returns the named schemas, to which the others refer."""
        kinds = [kind for kind, _ in self._wanted]
        schemas, named = msgspec.json.schema_components(kinds, ref_template=_SCHEMAS + "{name}")
        for (_, blank), schema in zip(self._wanted, schemas, strict=True):
            blank.update(schema)
        return named | self._given

    def _adopt(self, standalone: Json) -> Json:
        schema: Json = orjson.loads(orjson.dumps(standalone).replace(b"#/$defs/", _SCHEMAS.encode()))
        name = schema["title"].title().replace(" ", "")
        del schema["$schema"]
        self._given |= schema.pop("$defs") | {name: schema}
        return {"$ref": _SCHEMAS + name}


def document() -> Json:
    schemas = Schemas()
    paths: dict[str, Json] = {}
    for tag, operations in OPERATIONS_BY_TAG.items():
        for operation in operations:
            method, path = operation.route.split()
            paths.setdefault(path, {})[method.lower()] = {
                "tags": [tag],
                **_describe(operation, path, schemas),
            }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Slotwise",
            "summary": "Admission control for local inference",
            "version": __version__,
        },
        "tags": [{"name": tag} for tag in OPERATIONS_BY_TAG],
        "paths": paths,
        "components": {"schemas": schemas.fill(), "securitySchemes": _SECURITY_SCHEMES},
    }


def _describe(operation: Operation, path: str, schemas: Schemas) -> Json:
    need = NEEDS[_PLACEHOLDER.sub("{}", operation.route)]
    grants: list[Json] = [] if need is gate.PUBLIC else [{scheme: []} for scheme in _SECURITY_SCHEMES]
    described = {
        "operationId": operation.name,
        "summary": operation.summary,
        "description": _in_words(need),
        "security": grants + [{}] * need.open_locally,
        "parameters": list(_parameters(operation, path, schemas)),
        "responses": _responses(operation, path, schemas),
    }
    if operation.takes is not None:
        content = {JSON: {"schema": schemas.of(operation.takes)}}
        described["requestBody"] = {"required": not operation.body_is_optional, "content": content}
    return described


def _parameters(operation: Operation, path: str, schemas: Schemas) -> Iterator[Json]:
    for name in _PLACEHOLDER.findall(path):
        kind = Id if name.endswith("_id") else Annotated[str, msgspec.Meta(min_length=1)]
        yield {"name": name, "in": "path", "required": True, "schema": schemas.of(kind)}
    for place, kinds in (("query", operation.query), ("header", operation.headers)):
        for name, kind in kinds.items():
            yield {"name": name, "in": place, "schema": schemas.of(kind)}


def _responses(operation: Operation, path: str, schemas: Schemas) -> Json:
    content: Json = {JSON: {"schema": schemas.of(operation.gives)}} if operation.gives is not None else {}
    content |= {media_type: {} for media_type in operation.media}
    responses: Json = {}
    if operation.websocket:
        responses["101"] = {"description": f"A WebSocket. {operation.websocket}"}
    if content:
        responses[str(operation.status)] = {
            "description": HTTPStatus(operation.status).phrase,
            "content": content,
        }
    refusal = {JSON: {"schema": schemas.of(refusal_at(path))}}
    return responses | {
        "4XX": {"description": "The call was refused, and changed nothing.", "content": refusal},
        "5XX": {"description": "The server, its disk or a runner failed.", "content": refusal},
    }


def _in_words(need: Need) -> str:
    if need is gate.PUBLIC:
        return "Needs no grant."
    capabilities = " or ".join(f"`{capability}`" for capability in need.capabilities)
    return "".join(
        [
            f"Needs a grant with {capabilities}" if capabilities else "Needs a grant",
            " in the tenant `default`" * need.operator,
            ", not limited to some resources" * need.unscoped,
            ", unless the server is bound to loopback without `require_auth`" * need.open_locally,
            ".",
        ]
    )
