"""How a command reaches the scheduler: through a server if there is one, or else through its ledger."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slotwise.cli.local_server import is_served
from slotwise.cli.options import Command, server_options
from slotwise.errors import Unavailable
from slotwise.paths import ADDRESS_FILE, ADMIN_TOKEN_FILE, default_data_dir

if TYPE_CHECKING:
    from slotwise.admission.api import Admission


def connect(url: str | None, token: str | None, data_dir: Path | None) -> "Admission":
    from slotwise.admission.scheduler import Scheduler
    from slotwise.client.admission import Client

    folder = data_dir or default_data_dir()
    readable = {
        name for name in ("ledger", ADDRESS_FILE, ADMIN_TOKEN_FILE) if os.access(folder / name, os.R_OK)
    }
    if url is None and data_dir is not None and not readable:
        # Whatever answers at the default address would be some other directory's server.
        raise Unavailable(
            f"{folder} holds no ledger that can be read; run `slotwise serve` there, or pass --url"
        )
    if url is not None or "ledger" not in readable or is_served(folder):
        return Client(url, token=token, data_dir=data_dir)
    return Scheduler(folder)


def admission_options(command: Command) -> Command:
    """Adds the options that name a server, and passes one `admission` in their place."""

    @functools.wraps(command)
    def connected(*args: Any, url: str | None, token: str | None, data_dir: Path | None, **rest: Any) -> Any:
        with connect(url, token, data_dir) as admission:
            return command(*args, admission=admission, **rest)

    return server_options(connected)
