"""Programs that some tests need, from `.cache/*/bin` or from `PATH`."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(reason):
    """Skips the test, or fails it in CI, which has to have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(name):
    found = next(ROOT.glob(f".cache/*/bin/{name}"), None) or shutil.which(name)
    return str(found) if found else missing(f"needs {name}; .ci/run shows how to install it")
