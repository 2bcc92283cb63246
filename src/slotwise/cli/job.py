"""`slotwise job`."""

import asyncio
import functools
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import click
import orjson

from slotwise.cli.job_server import Target, connect
from slotwise.cli.options import json_option, print_json, print_table, printable, server_options
from slotwise.errors import InvalidInput
from slotwise.units import format_size

if TYPE_CHECKING:
    from slotwise.client.transport import AsyncTransport
    from slotwise.jobs.validation import Validated

INTERRUPTED = 130
STAT_HEADINGS = ("TIME", "OP", "CPU", "MEMORY", "READ", "WRITTEN", "RECEIVED", "SENT")

file_argument = click.argument("file", type=click.Path(allow_dash=True))
job_argument = click.argument("job_id", metavar="JOB")
op_option = click.option("--op", metavar="ID", help="Only this op.")
group_option = click.option("--group", metavar="NAME", help="Only this group.")


def on_server(run: Callable[..., Coroutine[Any, Any, int | None]]) -> Callable[..., None]:
    """Runs an async command, which gets a `target` for the shared options and returns the exit code."""

    @functools.wraps(run)
    def command(url: str | None, token: str | None, data_dir: Path | None, **rest: Any) -> None:
        import uvloop

        click.get_current_context().exit(uvloop.run(run(Target(url, token, data_dir), **rest)) or 0)

    return server_options(command)


@click.group()
def command() -> None:
    """Validate, run and follow jobs. FILE is JSON or YAML, or - for standard input."""


@command.command()
@file_argument
@json_option
def validate(file: str, as_json: bool) -> None:
    """Check a definition and show its plan. Needs no server."""
    from slotwise.jobs.problems import InvalidDefinition

    try:
        checked = _load(file, warn=not as_json)
    except InvalidDefinition as error:
        if not as_json:
            raise
        found = {"problems": error.problems, "warnings": error.warnings}
        print_json({"valid": False} | {key: [each.to_wire() for each in found[key]] for key in found})
        raise click.exceptions.Exit(2) from None
    plan = checked.plan
    if as_json:
        groups = [{"group": group.name, "ops": group.ops} for group in plan.groups]
        warnings = [warning.to_wire() for warning in checked.warnings]
        print_json(
            {"valid": True, "problems": [], "warnings": warnings, "groups": groups, "needs": plan.needs}
        )
        return
    click.echo(f"{printable(file)} is valid.")
    rows = (
        (group.name, op_id, plan.ops[op_id].type, ", ".join(map(" ".join, plan.needs[op_id].items())) or None)
        for group in plan.groups
        for op_id in group.ops
    )
    print_table(("GROUP", "OP", "TYPE", "WAITS FOR"), rows)


@command.command()
def schema() -> None:
    """Print the JSON Schema of a definition, for an editor."""
    from slotwise.jobs.schema import job_schema

    print_json(job_schema())


@command.command()
@file_argument
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    envvar="SLOTWISE_CONFIG",
    metavar="FILE",
    help="For the embedded server, if none is running.",
)
@click.option("--model", "models", multiple=True, metavar="MODEL", help="For the embedded server to serve.")
@json_option
@on_server
async def run(target: Target, file: str, config: Path | None, models: tuple[str, ...], as_json: bool) -> int:
    """Run a job to its end, on the running server or else on an embedded one.

    The exit code is 0 if the job succeeds and 1 if it fails. Ctrl-C stops the job.
    """
    from slotwise.cli.job_view import JobView, follow_job

    checked = _load(file)
    async with connect(target, embed="run", config_file=config, models=models) as transport:
        loop, interrupted = asyncio.get_running_loop(), asyncio.Event()

        def interrupt() -> None:
            interrupted.set()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second one does not wait for the grace period.

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            loop.add_signal_handler(number, interrupt)
        job = await _submit(transport, file, checked)

        async def stop_when_interrupted() -> None:
            await interrupted.wait()
            await transport.request("POST", f"{_path(job['job_id'])}/stop")

        stopper = asyncio.create_task(stop_when_interrupted())
        try:
            with JobView(job, quiet=as_json) as view:
                await follow_job(transport, _path(job["job_id"]), view)
        except OSError:  # The pipe or the terminal has gone, and with it whoever wanted the job.
            interrupted.set()
            await stopper
            raise
        finally:
            stopper.cancel()
        job = await transport.request("GET", _path(job["job_id"]))
    print_json(job) if as_json else click.echo(_headline(job), err=True)
    return INTERRUPTED if interrupted.is_set() else int(job["status"] != "success")


@command.command()
@file_argument
@click.option("--idempotency-key", metavar="KEY", help="Submitting again with this key starts no second job.")
@json_option
@on_server
async def submit(target: Target, file: str, idempotency_key: str | None, as_json: bool) -> None:
    """Start a job on the running server, and print its id."""
    checked = _load(file)
    async with connect(target, lasting=True) as transport:
        job = await _submit(transport, file, checked, idempotency_key)
    print_json(job) if as_json else click.echo(job["job_id"])


@command.command("list")
@click.option("--status", type=click.Choice(["running", "success", "failed"]))
@click.option("--limit", type=click.IntRange(min=1), default=100, show_default=True)
@json_option
@on_server
async def list_jobs(target: Target, status: str | None, limit: int, as_json: bool) -> None:
    """List jobs, newest first."""
    jobs: list[dict[str, Any]] = []
    after = ""
    async with connect(target, embed="read") as transport:
        while after is not None and len(jobs) < limit:
            params = _given(status=status, after=after, limit=min(limit - len(jobs), 1_000))
            page = await transport.request("GET", "/v1/jobs", params=params)
            jobs, after = jobs + page["jobs"], page["next"]
    if as_json:
        print_json({"jobs": jobs, "next": after})
        return
    rows = (
        (
            job["job_id"],
            _status(job),
            job["op_count"],
            job["current_group"],
            _time(job["created_at_ms"]),
            _took(job),
        )
        for job in jobs
    )
    print_table(("JOB", "STATUS", "OPS", "GROUP", "SUBMITTED", "TOOK"), rows)


@command.command()
@job_argument
@json_option
@on_server
async def show(target: Target, job_id: str, as_json: bool) -> None:
    """Show a job's ops and their results."""
    async with connect(target, embed="read") as transport:
        job = await transport.request("GET", _path(job_id))
    if as_json:
        print_json(job)
        return
    click.echo(_headline(job))
    _print_ops(job["ops"])
    for op in job["ops"]:
        for name, values in (op["results"] or {}).items():
            click.echo(printable(f"{op['id']}.{name} = {orjson.dumps(values).decode()}"))


@command.command()
@job_argument
@op_option
@group_option
@click.option(
    "--type", "kind", type=click.Choice(["container", "info", "error"]), help="Only this type of entry."
)
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Only the last N entries.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@json_option
@on_server
async def logs(
    target: Target,
    job_id: str,
    op: str | None,
    group: str | None,
    kind: str | None,
    tail: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    """Print a job's logs. With --follow, --json prints one entry a line."""
    from slotwise.cli.job_view import follow_logs, print_logs

    path, params = _path(job_id), _given(op=op, group=group, type=kind, tail=tail)
    entries = []
    async with connect(target, embed=None if follow else "read") as transport:
        if follow:
            # Following waits out a server that goes away, but not one that was never there.
            await transport.request("GET", f"{path}/stats", params={"end": "0"})
            async for page in follow_logs(transport, path, params):
                _print_lines(page["logs"]) if as_json else print_logs(page, labelled=op is None)
            return
        page = {"has_more": True}
        while page["has_more"]:
            page = await transport.request("GET", f"{path}/logs", params=params)
            entries.extend(page["logs"]) if as_json else print_logs(page, labelled=op is None)
            params = _given(op=op, group=group, type=kind, after=page["next_after"])
    if as_json:
        print_json({"logs": entries})


@command.command()
@job_argument
@op_option
@click.option(
    "--interval", metavar="TIME", help='Show samples this far apart, such as "10s", not only the latest.'
)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@json_option
@on_server
async def stats(
    target: Target, job_id: str, op: str | None, interval: str | None, follow: bool, as_json: bool
) -> None:
    """Show what a job's ops use. With --follow, --json prints one sample a line."""
    from slotwise.cli.job_view import messages
    from slotwise.units import parse_duration

    path = f"{_path(job_id)}/stats"
    params = _given(op=op, interval_ms=interval and round(parse_duration(interval) * 1000))
    async with connect(target, embed=None if follow else "read") as transport:
        if follow:
            if not as_json:
                job = await transport.request("GET", _path(job_id))
                op_width = max(len(printable(each["id"])) for each in job["ops"])
                click.echo(_stat_line(STAT_HEADINGS, op_width))
            async for batch in messages(transport, path, params):
                if as_json:
                    _print_lines(batch["stats"])
                else:
                    click.echo("\n".join(_stat_line(_stat_cells(stat), op_width) for stat in batch["stats"]))
            return
        latest = {} if interval or as_json else {"latest_since": "0"}
        found = await transport.request("GET", path, params=params | latest)
    print_json(found) if as_json else print_table(STAT_HEADINGS, map(_stat_cells, found["stats"]))


@command.command()
@job_argument
@op_option
@group_option
@json_option
@on_server
async def stop(target: Target, job_id: str, op: str | None, group: str | None, as_json: bool) -> None:
    """Stop a job, a group or an op, and wait until it has stopped."""
    async with connect(target) as transport:
        _print_outcome(await transport.request("POST", f"{_path(job_id, op, group)}/stop"), as_json)


@command.command()
@job_argument
@op_option
@group_option
@json_option
@on_server
async def restart(target: Target, job_id: str, op: str | None, group: str | None, as_json: bool) -> None:
    """Restart an op, or else the active group."""
    async with connect(target) as transport:
        if op is None and group is None:
            group = (await transport.request("GET", _path(job_id)))["current_group"]
            if group is None:
                raise InvalidInput("the job has no active group; name the op to run again with --op")
        _print_outcome(await transport.request("POST", f"{_path(job_id, op, group)}/restart"), as_json)


@command.command()
@job_argument
@json_option
@on_server
async def delete(target: Target, job_id: str, as_json: bool) -> None:
    """Stop a job if it runs, and remove it with its logs and stats."""
    async with connect(target, embed="read") as transport:
        job = await transport.request("DELETE", _path(job_id))
    print_json(job) if as_json else click.echo(f"Deleted {job['job_id']}.")


def _load(file: str, warn: bool = True) -> "Validated":
    from slotwise.jobs import validation
    from slotwise.jobs.source import parse
    from slotwise.limits import JOB_DEFINITION_BYTES

    if file == "-":
        source = parse(sys.stdin.buffer.read(JOB_DEFINITION_BYTES + 1), "standard input")
    else:
        source = validation.read_file(file)
    checked = validation.validate(source)
    for warning in checked.warnings if warn else ():
        click.echo(f"Warning: {printable(warning)}", err=True)
    return checked


async def _submit(
    transport: "AsyncTransport", file: str, checked: "Validated", key: str | None = None
) -> Any:
    # The file's folder means something only to a server on this machine.
    local = urlsplit(transport.url).hostname in ("127.0.0.1", "localhost", "::1")
    params = {"base_dir": str(Path(file).absolute().parent)} if local else {}
    headers = {"Idempotency-Key": quote(key, safe="/:")} if key else {}
    return await transport.request("POST", "/v1/jobs", json=checked.document, params=params, headers=headers)


def _path(job_id: str, op: str | None = None, group: str | None = None) -> str:
    if op is not None and group is not None:
        raise InvalidInput("give --op or --group, not both")
    steps = [job_id, *(["ops", op] if op is not None else ["groups", group] if group is not None else [])]
    if {"", ".", ".."} & {*steps}:
        raise InvalidInput("the job, op or group must be named")
    return "/v1/jobs/" + "/".join(quote(step, safe="", errors="replace") for step in steps)


def _given(**params: object) -> dict[str, str]:
    return {name: str(value) for name, value in params.items() if value is not None}


def _status(item: dict[str, Any]) -> str:
    status, reason = item["status"], item["stop_reason"]
    return f"{status}" if reason in (None, status) else f"{status} ({reason})"


def _time(at_ms: int) -> str:
    return f"{datetime.fromtimestamp(at_ms / 1000):%Y-%m-%d %H:%M:%S}"


def _took(item: dict[str, Any]) -> str | None:
    started_ms, ended_ms = item["started_at_ms"], item["ended_at_ms"]
    return None if started_ms is None or ended_ms is None else f"{(ended_ms - started_ms) / 1000:.1f} s"


def _headline(job: dict[str, Any]) -> str:
    took, error = _took(job), job["error"]
    return printable(
        f"{job['job_id']}: {_status(job)}{f' after {took}' if took else ''}{f': {error}' if error else ''}"
    )


def _print_ops(ops: list[dict[str, Any]]) -> None:
    rows = (
        (
            op["id"],
            op["group"],
            _status(op),
            op["attempt"],
            op["exit_code"],
            _took(op),
            op["error"] or " ".join(op["endpoints"].values()),
        )
        for op in ops
    )
    print_table(("OP", "GROUP", "STATUS", "ATTEMPT", "EXIT", "TOOK", "NOTE"), rows)


def _print_outcome(reply: dict[str, Any], as_json: bool) -> None:
    print_json(reply) if as_json else _print_ops(reply.get("ops", [reply]))


def _print_lines(items: list[Any]) -> None:
    click.echo(b"".join(orjson.dumps(item, option=orjson.OPT_APPEND_NEWLINE) for item in items), nl=False)


def _stat_cells(stat: dict[str, Any]) -> list[str]:
    sizes = stat["memory"]["memory_usage"], *stat["disk"].values(), *stat["network"].values()
    cpu = stat["cpu"]["cpu_percent"]
    shown = ("-" if size is None else format_size(size) for size in sizes)
    return [_time(stat["timestamp"]), stat["op_id"], "-" if cpu is None else f"{cpu:.0f}%", *shown]


def _stat_line(cells: Sequence[str], op_width: int) -> str:
    """The columns have fixed widths, since the later rows are not known yet."""
    widths = (len(_time(0)), max(op_width, len("OP")), len("1600%"), *[len("1023.9 MiB")] * 5)
    return "  ".join(map(str.ljust, map(printable, cells), widths)).rstrip()
