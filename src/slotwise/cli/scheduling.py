"""How a command reaches the scheduler: through a server if there is one, or else through the ledger itself."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slotwise.cli.options import Command, server_options
from slotwise.errors import Unavailable
from slotwise.paths import default_data_dir

if TYPE_CHECKING:
    from slotwise.admission.api import Admission


def connect(url: str | None, token: str | None, data_dir: Path | None) -> "Admission":
    from slotwise.admission import Scheduler
    from slotwise.client.admission import Client

    folder = data_dir or default_data_dir()
    client = Client(url, token=token, data_dir=data_dir)
    if url is not None or not (folder / "ledger").is_dir():
        return client
    try:
        if (folder / "server.json").exists():
            client.transport.request("GET", "/health")
            return client
    except Unavailable:
        client.close()
    return Scheduler(folder)


def admission_options(command: Command) -> Command:
    """Adds the options that name a server, and passes one `admission` in their place."""

    @functools.wraps(command)
    def connected(*args: Any, url: str | None, token: str | None, data_dir: Path | None, **rest: Any) -> Any:
        with connect(url, token, data_dir) as admission:
            return command(*args, admission=admission, **rest)

    return server_options(connected)
