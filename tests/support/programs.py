"""Programs that some tests need, from `.cache/*/bin` or from `PATH`."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def require(name):
    found = next(ROOT.glob(f".cache/*/bin/{name}"), None) or shutil.which(name)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return str(found)
