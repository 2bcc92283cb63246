"""Admission, resources, policy and status."""

import functools
from typing import Any

from aiohttp import web

from slotwise import limits
from slotwise.admission.bodies import policy_body, resource_body
from slotwise.core.call import Call
from slotwise.server.access import caller_of
from slotwise.server.admission_calls import BODY_LIMITS, LOOKUP_PREFIX, PREFIX, lookup_body, number_or_text
from slotwise.server.parts import PARTS
from slotwise.server.replies import json_reply, query_int, read_json

# Any text at all, so that a bad id is refused as one, and not as an unknown route.
RESOURCE = "/v1/resources/{id:(?s:.+)}"

routes = web.RouteTableDef()


async def run(request: web.Request, op: str, body: dict[str, Any]) -> dict[str, Any]:
    return await request.app[PARTS].scheduler.desk.call(Call.of(op, caller_of(request), body))


async def command(op: str, request: web.Request) -> web.Response:
    return json_reply(await run(request, op, await read_json(request, BODY_LIMITS[op])))


for _op in BODY_LIMITS:
    routes.post(PREFIX + _op)(functools.partial(command, _op))


# An id may hold a slash, so the pattern has to leave `explain` to its own route.
@routes.get(LOOKUP_PREFIX + "{id:(?s:(?!.+/explain$).+)}", allow_head=False)
async def lookup(request: web.Request) -> web.Response:
    return json_reply(await run(request, "get", lookup_body(request.match_info["id"], request.query)))


@routes.get("/v1/status")
async def status(request: web.Request) -> web.Response:
    return json_reply(await run(request, "status", {"limit": number_or_text(request.query.get("limit"))}))


@routes.get("/v1/resources")
async def list_resources(request: web.Request) -> web.Response:
    limit = query_int(request, "limit", limits.RESOURCES, lowest=1, highest=limits.RESOURCES)
    after, everything = request.query.get("after", ""), await run(request, "list_resources", {})
    rest = [resource for resource in everything["resources"] if resource["resource_id"] > after]
    more = {"next": rest[limit - 1]["resource_id"]} if len(rest) > limit else {}
    return json_reply({"resources": rest[:limit], **more})


@routes.post(RESOURCE + "/preempt")
async def preempt(request: web.Request) -> web.Response:
    return json_reply(await run(request, "preempt", {"resource_id": request.match_info["id"]}))


@routes.get(RESOURCE)
async def get_resource(request: web.Request) -> web.Response:
    return json_reply(await run(request, "get_resource", {"resource_id": request.match_info["id"]}))


@routes.put(RESOURCE)
async def put_resource(request: web.Request) -> web.Response:
    body = resource_body(request.match_info["id"], await read_json(request))
    return json_reply(await run(request, "put_resource", body))


@routes.delete(RESOURCE)
async def delete_resource(request: web.Request) -> web.Response:
    return json_reply(await run(request, "delete_resource", {"resource_id": request.match_info["id"]}))


@routes.put("/v1/policy")
async def set_policy(request: web.Request) -> web.Response:
    body = policy_body(await read_json(request), replace=request.query.get("merge") != "true")
    return json_reply(await run(request, "set_policy", body))
