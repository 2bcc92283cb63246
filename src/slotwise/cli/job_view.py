"""Follows a job from a terminal: its output as it comes and, below that, a live table of its ops."""

import asyncio
import re
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from itertools import groupby
from typing import Any, Final, Self

import aiohttp
import click
import orjson
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from slotwise.cli.options import printable
from slotwise.client.transport import AsyncTransport
from slotwise.errors import InvalidInput, Unavailable, from_wire

ROWS: Final = 12
REFRESH_S: Final = 0.1
RECONNECT_S: Final = 60.0
"""How long a server may be away, as in a restart, before following gives up."""

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_ENDED: Final = {"success": "green", "failed": "red", "stopped": "yellow", "skipped": "yellow"}
_ORDER: Final = ("running", "starting", "restarting", "stopping", "failed", "waiting", "pending", "init")


def print_logs(page: dict[str, Any], *, labelled: bool) -> None:
    """What an op wrote to its standard output goes to ours, and all else to standard error."""
    if page["missed"]:
        click.echo(f"({page['missed']} entries are no longer kept)", err=True)
    for is_stdout, entries in groupby(page["logs"], lambda entry: entry["stream"] == "stdout"):
        click.echo("\n".join(_line(entry, labelled) for entry in entries), err=not is_stdout)


def _line(entry: dict[str, Any], labelled: bool) -> str:
    label = f"{printable(entry['op_id'])} | " if labelled else ""
    kind = "" if entry["type"] == "container" else f"{entry['type']}: "
    text = printable(_COLOURS.sub("", entry["message"]), multiline=True)
    return label + kind + text.replace("\n", f"\n{label}")


class JobView:
    """Without a terminal, it prints a line for each op that starts or ends."""

    def __init__(self, job: dict[str, Any], *, quiet: bool) -> None:
        self.quiet = quiet
        self._job_id = job["job_id"]
        self._ops = {op["id"]: {"status": "init", "group": op["group"], "attempt": 0} for op in job["ops"]}
        self._spinner = Spinner("dots")
        console = Console(stderr=True)
        is_live = sys.stderr.isatty() and not console.is_dumb_terminal and not quiet
        self._live = (
            Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
            if is_live
            else None
        )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        elif not self.quiet:
            click.echo(f"{self._job_id}: running", err=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.update(self._table())
            self._live.stop()

    def on_event(self, event: dict[str, Any]) -> None:
        if event["type"] != "op":
            return
        op, status = self._ops[event["op_id"]], event["status"]
        is_news = status != op["status"] and (status in _ENDED or status in ("running", "restarting"))
        if is_news and status == "running":
            op["started_at_ms"] = event["timestamp"]
        op |= event
        if is_news and not (self._live or self.quiet):
            click.echo(f"{printable(event['op_id'])}: {status}", err=True)

    def on_logs(self, page: dict[str, Any]) -> None:
        if self._live:
            self._live.update("", refresh=True)  # The table makes way, and comes back below.
        print_logs(page, labelled=len(self._ops) > 1)

    async def keep_fresh(self) -> None:
        while self._live:
            self._live.update(self._table(), refresh=True)
            await asyncio.sleep(REFRESH_S)

    def _table(self) -> Group:
        shown = list(self._ops)
        if len(shown) > ROWS:
            ranks = {status: rank for rank, status in enumerate(_ORDER)}
            shown = sorted(shown, key=lambda op_id: ranks.get(self._ops[op_id]["status"], len(ranks)))[:ROWS]
        table = Table.grid(padding=(0, 2))
        for op_id in shown:
            op = self._ops[op_id]
            status, colour = op["status"], _ENDED.get(op["status"], "")
            now_ms = op["timestamp"] if colour else time.time() * 1000
            took = f"{max(0, now_ms - op['started_at_ms']) / 1000:.1f} s" if "started_at_ms" in op else ""
            notes = [f"attempt {op['attempt']}" * (op["attempt"] > 1), op.get("error") if colour else ""]
            if status == "running" and not op["ready"]:
                notes.append("not ready")
            cells = [op_id, op["group"], status, took, ", ".join(filter(None, notes))]
            style = colour or ("dim" if status in _ORDER[-3:] else "")
            texts = (Text(printable(cell), style, no_wrap=True, overflow="ellipsis") for cell in cells)
            table.add_row(self._spinner if status in _ORDER[:4] else "", *texts)
        counts = Counter(op["status"] for op in self._ops.values())
        totals = ", ".join(f"{count} {status}" for status, count in counts.items())
        return Group(table, Text(f"{self._job_id}: {totals}", "bold"))


async def follow_job(transport: AsyncTransport, path: str, view: JobView) -> None:
    async def show_events() -> None:
        async for event in follow_events(transport, path):
            view.on_event(event)

    async def show_logs() -> None:
        async for page in follow_logs(transport, path, {}):
            view.on_logs(page)

    tasks = [
        asyncio.create_task(show()) for show in ([show_events] if view.quiet else [show_events, show_logs])
    ]
    refreshing = asyncio.create_task(view.keep_fresh())
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in (*tasks, refreshing):
            task.cancel()


async def follow_events(transport: AsyncTransport, path: str) -> AsyncIterator[dict[str, Any]]:
    after = 0
    while True:
        try:
            async with transport.session.get(
                f"{transport.url}{path}/events", params={"after": after}
            ) as reply:
                if reply.status != 200:
                    raise from_wire(orjson.loads(await reply.read())["error"])
                async for line in reply.content:
                    if line.startswith(b"data:"):
                        after = (event := orjson.loads(line[5:]))["seq"]
                        yield event
            return
        except (aiohttp.ClientError, Unavailable):
            await _until_back(transport, path)


async def follow_logs(
    transport: AsyncTransport, path: str, params: dict[str, str]
) -> AsyncIterator[dict[str, Any]]:
    while True:
        try:
            async for page in messages(transport, f"{path}/logs", params):
                params = {key: params[key] for key in params.keys() - {"tail"}} | {
                    "after": str(page["next_after"])
                }
                yield page
            return
        except Unavailable:
            await _until_back(transport, path)


async def messages(transport: AsyncTransport, path: str, params: dict[str, str]) -> AsyncIterator[Any]:
    """What one WebSocket says. Raises `Unavailable` if it breaks before the end."""
    try:
        async with transport.session.ws_connect(
            transport.url + path, params=params, max_msg_size=0
        ) as socket:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    yield orjson.loads(message.data)
            if socket.close_code == aiohttp.WSCloseCode.OK:
                return
    except aiohttp.WSServerHandshakeError as refusal:
        await transport.request("GET", path, params=params)  # Only a plain reply says why.
        raise InvalidInput(
            f"{transport.url} refuses WebSockets ({refusal.status}); check any proxy"
        ) from None
    except aiohttp.ClientError:
        pass
    raise Unavailable("the connection to the server broke")


async def _until_back(transport: AsyncTransport, path: str) -> None:
    deadline = time.monotonic() + RECONNECT_S
    while True:
        await asyncio.sleep(0.25)
        try:
            await transport.request("GET", f"{path}/stats", params={"end": "0"})
            return
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise Unavailable(f"lost the server; the job goes on when it is back: {error}") from None
