"""`GET /health`: answered without touching the disk or any lock."""

import os

from aiohttp import web

from slotwise import __version__
from slotwise.server.replies import json_reply

routes = web.RouteTableDef()


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    return json_reply({"status": "ok", "version": __version__, "pid": os.getpid()})
