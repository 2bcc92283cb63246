"""The headers that let an allowed page read replies. The gate has already refused every other page."""

from typing import Final

from aiohttp import hdrs, web

from slotwise.server.gate import Gate

_EXPOSED: Final = "X-Request-Id, X-Slotwise-Request-Id, X-Slotwise-Queue-Ms, Retry-After"


def is_preflight(request: web.Request) -> bool:
    return request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers


def preflight_reply(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, HEAD, POST, PUT, DELETE",
        "Access-Control-Allow-Headers": request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "*"),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def share(gate: Gate, request: web.Request, response: web.StreamResponse) -> None:
    if (origin := request.headers.get(hdrs.ORIGIN)) is not None and gate.allows_origin(origin):
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED
        response.headers[hdrs.VARY] = "Origin"
