import ast
import importlib
import re
from pathlib import Path

import slotwise
from slotwise import limits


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


def test_the_page_of_limits_gives_every_limit_its_value():
    units = {"KiB": 1 << 10, "MiB": 1 << 20, "days": 86_400, "s": 1, "": 1}
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    listed = {
        name: float(number.replace(",", "")) * units[unit] * (1000 if name.endswith("_MS") else 1)
        for number, unit, name in re.findall(r"\| ([\d,.]+) ?(\w*) \| `(\w+)` \|", page)
    }
    not_limits = {"KIB", "MIB", "GIB", "DAY_MS", "WAIT_BUCKETS_MS"}
    assert listed == {
        name: getattr(limits, name) for name in dir(limits) if name.isupper() and name not in not_limits
    }
