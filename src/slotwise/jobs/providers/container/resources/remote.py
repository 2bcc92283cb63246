"""HTTP for resources. It sends the credentials that the job gave, and never any of this machine's."""

import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Final, Self

import aiohttp
from yarl import URL

from slotwise import limits
from slotwise.errors import Unavailable
from slotwise.limits import MIB

CONNECT_TIMEOUT_S: Final = 30
SILENCE_TIMEOUT_S: Final = 60

_HINTS: Final = {401: "; check the credentials", 403: "; check the credentials", 404: "; check the name"}

Authorize = Callable[[str, URL], Mapping[str, str]]
"""Gives the headers for a method and a URL. It is asked for each request, since a signature expires."""


class FetchError(Unavailable):
    code = "resource_failed"


class Refused(FetchError):
    """The server has answered, and asking again would change nothing."""

    def __init__(self, reply: aiohttp.ClientResponse, url: URL) -> None:
        super().__init__(f"{url.with_query(None)} answered HTTP {reply.status}{_HINTS.get(reply.status, '')}")
        self.headers = reply.headers


class Unreachable(FetchError):
    """The network or the server has failed, perhaps only for now."""


def anonymous(method: str, url: URL) -> Mapping[str, str]:
    return {}


@dataclass(frozen=True, kw_only=True)
class RemoteFile:
    path: str
    """Where it goes below the mount point. It comes from a server, so the cache checks it."""
    url: URL
    version: str
    """Changes when the content does."""
    size_bytes: int | None = None
    sha256: str | None = None
    authorize: Authorize = anonymous
    reader: str = ""
    """The credentials that fetch it. A file is cached apart for each, as a listing may be open to all."""


class Remote:
    def __init__(self) -> None:
        # `trust_env` stays off: it would send the passwords in ~/.netrc.
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=SILENCE_TIMEOUT_S),
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=1 * MIB,
            requote_redirect_url=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self, method: str, url: URL, authorize: Authorize, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Follows redirects, and drops `Authorization` at one to another origin."""
        headers = {**(headers or {}), **authorize(method, url)}
        try:
            async with self._session.request(method, url, headers=headers, proxy=_proxy_for(url)) as reply:
                if reply.status >= 500 or reply.status == 429:
                    raise Unreachable(f"{url.with_query(None)} answered HTTP {reply.status}")
                if reply.status >= 300:
                    raise Refused(reply, url)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"{url.with_query(None)}: {str(error) or 'timed out'}") from error

    async def read(self, url: URL, authorize: Authorize, headers: Mapping[str, str] | None = None) -> bytes:
        body = bytearray()
        async with self.open("GET", url, authorize, headers) as reply:
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > limits.LISTING_BYTES:
                    raise FetchError(
                        f"the listing at {url.with_query(None)} is over {limits.LISTING_BYTES} bytes"
                    )
        return bytes(body)


def _proxy_for(url: URL) -> str | None:
    return (
        None if urllib.request.proxy_bypass(url.host or "") else urllib.request.getproxies().get(url.scheme)
    )
