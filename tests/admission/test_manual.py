"""docs/admission.md: its examples run, and its tables match the code."""

import re
from pathlib import Path

import pytest
from msgspec.structs import asdict

from slotwise.admission.types import RequestOptions, ResourceSettings

PAGE = (Path(__file__).parents[2] / "docs" / "admission.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in example
    exec(example, {})


def test_every_key_is_documented_and_the_policy_defaults_are_right(scheduler):
    for key, default in asdict(scheduler.list_resources()[0].policy).items():
        assert f"| `{key}` | {default:,} |" in PAGE
    for key in (*ResourceSettings.__struct_fields__, *RequestOptions.__annotations__):
        assert f"`{key}`" in PAGE
