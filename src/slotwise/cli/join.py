"""`slotwise worker join`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from slotwise.errors import InvalidInput

if TYPE_CHECKING:
    from slotwise.mesh.settings import WorkerSettings

FOLDER = "worker"
"""Within the data directory, which a server on the same machine may share."""


@click.command("join")
@click.argument("url", required=False, envvar="SLOTWISE_URL", metavar="URL")
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--token", envvar="SLOTWISE_TOKEN", show_envvar=True, help="A grant for a worker.")
@click.option("--join-secret", help="The server's join secret.  [env var: SLOTWISE_JOIN_SECRET]")
@click.option(
    "--config",
    "file",
    type=click.Path(path_type=Path),
    envvar="SLOTWISE_CONFIG",
    show_envvar=True,
    metavar="FILE",
    help="A TOML file with [worker], [runners], [models.NAME] and [jobs].",
)
@click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Certificates to trust for an https URL.  [env var: SLOTWISE_CA_FILE]",
)
@click.option("--name", help="The worker's name.  [default: the host's name]")
@click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="A label, for placements.")
@click.option("--host-processes", is_flag=True, help="Run process/run ops, if the grant allows them too.")
@click.option("--data-dir", metavar="DIR", help="Where the worker keeps its grant and its jobs' folders.")
@click.option(
    "--health-port",
    type=click.IntRange(1, 65_535),
    metavar="PORT",
    help="Serve /health and /ready for probes.",
)
@click.option("--check", is_flag=True, help="Only say whether the worker of this data directory is joined.")
def command(
    url: str | None,
    models: tuple[str, ...],
    token: str | None,
    join_secret: str | None,
    file: Path | None,
    ca_file: Path | None,
    name: str | None,
    labels: tuple[str, ...],
    host_processes: bool,
    data_dir: str | None,
    health_port: int | None,
    check: bool,
) -> None:
    """Lend this machine's models and ops to the server at URL.

    MODEL is a GGUF file, a folder of them, or a Hugging Face repository.
    """
    import msgspec

    from slotwise.agent.standing import Standing
    from slotwise.config import Sources, load

    config = load(Sources(file=file, flags={"data_dir": data_dir} if data_dir else {}, models=models))
    folder = config.data_dir / FOLDER
    if check:
        joined = Standing(folder).is_joined
        click.echo("joined" if joined else "not joined")
        raise click.exceptions.Exit(0 if joined else 1)
    if url is None:
        raise click.UsageError("Missing argument 'URL': the server's address, such as http://gpu-1:8470.")
    config = msgspec.structs.replace(config, worker=_with_flags(config.worker, name, labels, host_processes))

    import uvloop

    from slotwise.agent.process import Joining, work
    from slotwise.cli.server_log import ServerLog

    joining = Joining(
        url=url,
        ca_file=ca_file,
        config=config,
        folder=folder,
        token=_checked_token(token),
        join_secret=(join_secret or "").strip() or config.mesh.join_secret,
        health_port=health_port,
    )
    ServerLog().configure(config.server)
    uvloop.run(work(joining))


def _checked_token(token: str | None) -> str | None:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("the token holds characters that no grant has; copy it again")
    return token or None


def _with_flags(
    settings: "WorkerSettings", name: str | None, labels: tuple[str, ...], host_processes: bool
) -> "WorkerSettings":
    import msgspec

    for label in labels:
        if not label.partition("=")[0] or "=" not in label:
            raise InvalidInput(f"--label {label!r} is not KEY=VALUE")
    fields = msgspec.structs.asdict(settings) | {
        "name": settings.name if name is None else name,
        "labels": settings.labels | dict(label.split("=", 1) for label in labels),
        "host_processes": settings.host_processes or host_processes,
    }
    try:
        return msgspec.convert(fields, type(settings))
    except msgspec.ValidationError as error:
        raise InvalidInput(f"--name or --label is not a usable name: {error}") from None
