"""The plain HTTP client, against every way to frame a body and to cut it into reads."""

import asyncio
import socket
from unittest.mock import Mock

import pytest

from slotwise.runners.backends.wire import Connection

OK = b"HTTP/1.1 200 OK\r\nContent-Type: Text/Plain; charset=utf-8\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


async def received(reply, size):
    connection = Connection()
    connection.connection_made(Mock())

    async def read():
        await connection.exchange(b"request")
        body = b""
        while data := await connection.read_some():
            body += data
        return connection.status, connection.content_type, body, connection.reusable

    reading = asyncio.create_task(read())
    for at in range(0, len(reply), size):
        await asyncio.sleep(0)
        connection.data_received(reply[at : at + size])
    await asyncio.sleep(0)
    connection.connection_lost(None)
    return await reading


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize(
    ("reply", "reusable"),
    [
        (CHUNKED + b"1\r\na\r\nA;x=y\r\nb\r\n0\r\n\r\ncd\r\n0\r\nLate: header\r\n\r\n", True),
        (b"HTTP/1.1 103 Early\r\n\r\n" + OK + b"content-length: 11\r\n\r\nab\r\n0\r\n\r\ncd", True),
        (OK + b"Connection: close\r\nContent-Length: 11\r\n\r\nab\r\n0\r\n\r\ncd", False),
        (OK + b"\r\nab\r\n0\r\n\r\ncd", False),
    ],
)
async def test_a_body_is_the_same_however_it_comes(reply, reusable, size):
    assert await received(reply, size) == (200, "text/plain", b"ab\r\n0\r\n\r\ncd", reusable)


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0\r\n\r\n",
        OK,
        OK + b"Content-Length: 5\r\n\r\nab",
        OK + b"Content-Length: -5\r\n\r\n",
        CHUNKED + b"2\r\nab\r\n",
        CHUNKED + b"zz\r\n",
        CHUNKED + b"-2\r\n",
    ],
)
async def test_a_broken_reply_is_a_connection_error(reply):
    with pytest.raises(ConnectionError):
        await received(reply, 1000)


async def test_a_reset_does_not_end_a_body_that_has_no_length():
    connection = Connection()
    connection.connection_made(Mock())
    connection.data_received(OK + b"\r\nab")
    await connection.exchange(b"request")
    connection.connection_lost(ConnectionResetError())
    assert await connection.read_some() == b"ab"
    with pytest.raises(ConnectionError):
        await connection.read_some()


async def test_a_peer_that_stops_sending_and_reads_nothing_is_not_waited_for():
    ours, theirs = socket.socketpair()
    with theirs:
        _, connection = await asyncio.get_running_loop().create_unix_connection(Connection, sock=ours)
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionError):
            await asyncio.wait_for(connection.exchange(b"x" * 2**22), 30)
        connection.close()
