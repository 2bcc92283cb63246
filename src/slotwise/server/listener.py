"""Accepts connections on a socket, and gives each to the lane or straight to aiohttp."""

import asyncio
import functools
import socket
import ssl

from aiohttp import web

from slotwise.server.calls import stopping_error
from slotwise.server.connection import Connection
from slotwise.server.gate import Gate
from slotwise.server.lane import Lane
from slotwise.server.parts import Parts
from slotwise.server.sockets import BACKLOG

_stoppers: set[asyncio.Task[None]] = set()


async def _stop_in_time(lane: Lane, parts: Parts) -> None:
    await parts.stopping.wait()
    lane.stop(stopping_error())


async def accept(
    sock: socket.socket, runner: web.AppRunner, parts: Parts, gate: Gate, tls: ssl.SSLContext | None = None
) -> asyncio.Server:
    """A job's own listener serves model calls only, and the lane keeps no access log: neither gets one."""
    assert runner.server is not None
    loop = asyncio.get_running_loop()
    access_log = parts.config.server.access_log
    http = functools.partial(Connection, runner.server, access_log=access_log)
    if gate is not parts.gate or access_log:
        return await loop.create_server(http, sock=sock, backlog=BACKLOG, ssl=tls)
    lane = Lane(http, parts.scheduler.desk, gate)
    if hasattr(parts, "mesh"):  # Only the leader has it, and only then is its module loaded.
        from slotwise.server.routes.mesh import plain_heartbeat

        lane.heartbeat = functools.partial(plain_heartbeat, parts)
    stopper = loop.create_task(_stop_in_time(lane, parts))
    _stoppers.add(stopper)
    stopper.add_done_callback(_stoppers.discard)
    return await loop.create_server(lane, sock=sock, backlog=BACKLOG, ssl=tls)
