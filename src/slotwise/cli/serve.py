"""`slotwise serve`."""

import logging
from pathlib import Path
from typing import Any

import click

from slotwise.cli.options import printable


class LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # A message can quote what a client sent. Indenting keeps it from passing for a line of its own.
        return printable(super().format(record), multiline=True).replace("\n", "\n    ")


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--config",
    "file",
    type=click.Path(path_type=Path),
    envvar="SLOTWISE_CONFIG",
    show_envvar=True,
    metavar="FILE",
    help="A TOML file. SIGHUP reads it again.",
)
@click.option("--data-dir", metavar="DIR", help="Where the ledger, grants, jobs and logs are kept.")
@click.option("--host", metavar="HOST", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", metavar="PORT", help="The port; 0 takes any free one.  [default: 8470]")
@click.option("--durability", metavar="disk|process", help="Whether admission flushes before it answers.")
@click.option("--workers", metavar="N", help="Processes that share the port and the ledger.  [default: 1]")
@click.option(
    "--from-ollama",
    is_flag=False,
    flag_value="",
    default=None,
    metavar="[DIR]",
    help="Also serve the models in Ollama's store, in place.",
)
@click.pass_context
def command(
    context: click.Context,
    /,
    models: tuple[str, ...],
    file: Path | None,
    from_ollama: str | None,
    **flags: Any,
) -> None:
    """Run the server.

    MODEL is a GGUF file, a folder of them, or a Hugging Face repository. With none, the server needs no
    runner and no network.
    """
    from slotwise.config import Sources
    from slotwise.server.process import serve

    handler = logging.StreamHandler()
    handler.setFormatter(LogFormat("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger().addHandler(handler)
    logging.getLogger("slotwise").setLevel(logging.INFO)

    given = {name: value for name, value in flags.items() if value is not None}
    sources = Sources(file=file, flags=given, models=models, from_ollama=from_ollama)
    context.exit(serve(sources, lambda banner: click.echo(printable(banner, multiline=True))))
