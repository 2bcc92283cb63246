"""`slotwise pull`: through the server if one runs, which then serves the model at once; else here."""

import asyncio
from pathlib import Path
from typing import Any

import click
import msgspec

from slotwise import paths
from slotwise.cli.options import json_option, print_json, printable, server_options
from slotwise.client.transport import AsyncTransport
from slotwise.errors import Unavailable, from_wire
from slotwise.runners.progress import OnProgress, Progress, show_progress
from slotwise.runners.sources import require_repository


@click.command()
@click.argument("repository", metavar="REPO[:QUANT]")
@click.option("--refresh", is_flag=True, help="Ask Hugging Face for a newer version of a cached model.")
@server_options
@json_option
def command(
    repository: str, refresh: bool, url: str | None, token: str | None, data_dir: Path | None, as_json: bool
) -> None:
    """Download a model from Hugging Face, and serve it from now on.

    REPO holds GGUF files, or a Llama-architecture model as safetensors, which is converted to Q8_0.
    """
    require_repository(repository)
    data_dir = data_dir or paths.default_data_dir()

    async def pull(progress: OnProgress) -> dict[str, Any]:
        if url or (data_dir / "server.json").exists():
            async with AsyncTransport(url, token=token, data_dir=data_dir) as transport:
                if url or await _answers(transport):
                    return await _pull_through(transport, repository, refresh, progress)
        return await _pull_here(data_dir, repository, refresh, progress)

    with show_progress() as progress:
        pulled = asyncio.run(pull(progress))
    if as_json:
        print_json(pulled)
    else:
        click.echo(printable(f"Pulled {repository} as the model {pulled['model']}: {pulled['path']}"))


async def _answers(transport: AsyncTransport) -> bool:
    """A server that was killed leaves its address behind."""
    try:
        await transport.request("GET", "/health")
    except Unavailable:
        return False
    return True


async def _pull_through(
    transport: AsyncTransport, repository: str, refresh: bool, progress: OnProgress
) -> dict[str, Any]:
    import aiohttp

    await transport.request("GET", "/health")
    body = {"model": repository, "refresh": refresh}
    try:
        async with transport.session.post(f"{transport.url}/v1/models/pull", json=body) as response:
            async for line in response.content:
                step: dict[str, Any] = msgspec.json.decode(line)
                if "error" in step:
                    raise from_wire(step["error"])
                if step["status"] == "success":
                    return step
                progress(msgspec.convert(step, Progress))
    except (aiohttp.ClientError, msgspec.DecodeError):
        pass
    raise Unavailable(f"the server at {transport.url} broke off the pull; pulling again resumes it")


async def _pull_here(data_dir: Path, source: str, refresh: bool, progress: OnProgress) -> dict[str, Any]:
    from slotwise.runners.models.cache import fetch
    from slotwise.runners.records import record_pull

    repository = require_repository(source)
    weights = await fetch(repository, progress, refresh=refresh)
    await record_pull(data_dir, str(repository))
    return {"status": "success", "model": repository.model_name, "path": str(weights.path)}
