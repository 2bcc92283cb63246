"""A target is a module of `targets/` with `check(data)`, which raises at a defect, and some `EXAMPLES`."""

import importlib
from pathlib import Path

NAMES = sorted(path.stem for path in (Path(__file__).parent / "targets").glob("*.py"))


def load(name):
    return importlib.import_module(f"tests.fuzz.targets.{name}")
