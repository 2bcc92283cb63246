"""Where Slotwise keeps things unless it is told otherwise."""

import os
from pathlib import Path

import platformdirs


def default_data_dir() -> Path:
    """State that must not be lost: the ledger, grants, jobs and logs."""
    return Path(os.environ.get("SLOTWISE_DATA_DIR") or platformdirs.user_data_dir("slotwise")).expanduser()


def cache_dir() -> Path:
    """Whatever can be fetched again: llama.cpp, models and the resources of jobs."""
    return Path(os.environ.get("SLOTWISE_CACHE_DIR") or platformdirs.user_cache_dir("slotwise")).expanduser()
