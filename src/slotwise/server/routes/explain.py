"""Why a request waits. It is apart from admission because only the leader knows what its model is doing."""

from aiohttp import web

from slotwise.server.admission_calls import LOOKUP_PREFIX
from slotwise.server.replies import json_reply
from slotwise.server.routes.admission import run

routes = web.RouteTableDef()


@routes.get(LOOKUP_PREFIX + "{id:.+}/explain")
async def explain(request: web.Request) -> web.Response:
    return json_reply(await run(request, "explain", {"inference_request_id": request.match_info["id"]}))
