"""Where Slotwise keeps things unless it is told otherwise."""

import json
import os
from pathlib import Path
from typing import Any, Final

import platformdirs

# In the data directory, beside the stores.
ADDRESS_FILE: Final = "server.json"
SERVER_LOCK_FILE: Final = "server.lock"
ADMIN_TOKEN_FILE: Final = "admin.token"
MODELS_FILE: Final = "models.json"


def default_data_dir() -> Path:
    """State that must not be lost: the ledger, grants, jobs and logs."""
    return Path(os.environ.get("SLOTWISE_DATA_DIR") or platformdirs.user_data_dir("slotwise")).expanduser()


def cache_dir() -> Path:
    """Whatever can be fetched again: llama.cpp, models and the resources of jobs."""
    return Path(os.environ.get("SLOTWISE_CACHE_DIR") or platformdirs.user_cache_dir("slotwise")).expanduser()


def recorded_address(data_dir: Path) -> dict[str, Any]:
    """The `url`, `listen_url` and `pid` of the directory's server. Empty if none has left them."""
    try:
        return dict(json.loads((data_dir / ADDRESS_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
