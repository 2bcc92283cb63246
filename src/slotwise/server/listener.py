"""Accepts connections on a socket and gives each to a protocol."""

import asyncio
import socket
import ssl
from collections.abc import Callable

from aiohttp import web

from slotwise.server.gate import Gate
from slotwise.server.parts import Parts
from slotwise.server.sockets import BACKLOG


def protocol_factory(http: web.Server, parts: Parts, gate: Gate) -> Callable[[], asyncio.BaseProtocol]:
    """What meets a new connection. Whatever stands in front of `http` must decide access with `gate`."""
    return http


async def accept(
    sock: socket.socket, runner: web.AppRunner, parts: Parts, gate: Gate, tls: ssl.SSLContext | None = None
) -> asyncio.Server:
    assert runner.server is not None
    factory = protocol_factory(runner.server, parts, gate)
    return await asyncio.get_running_loop().create_server(factory, sock=sock, backlog=BACKLOG, ssl=tls)
