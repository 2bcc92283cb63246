"""`GET /openapi.json`."""

import asyncio
import functools

import orjson
from aiohttp import web

routes = web.RouteTableDef()


@functools.cache
def _encoded() -> bytes:
    from slotwise.server.openapi.document import document  # Its hundreds of types would slow every start.

    return orjson.dumps(document())


@routes.get("/openapi.json")
async def openapi(request: web.Request) -> web.Response:
    return web.Response(body=await asyncio.to_thread(_encoded), content_type="application/json")
