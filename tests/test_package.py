import ast
import importlib
from pathlib import Path

import slotwise


def test_the_stub_declares_exactly_what_the_package_exports():
    stub = ast.parse(Path(slotwise.__file__).with_suffix(".pyi").read_text())
    homes = {
        name.name: line.module
        for line in stub.body
        if isinstance(line, ast.ImportFrom)
        for name in line.names
    }
    assert sorted(homes) == slotwise.__all__
    for name, home in homes.items():
        assert getattr(slotwise, name) is getattr(importlib.import_module(home), name)
