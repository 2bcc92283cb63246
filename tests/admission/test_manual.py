"""docs/admission.md: its tables match the code."""

from msgspec.structs import asdict

from slotwise.admission.types import RequestOptions
from tests.support.programs import ROOT

DOCS = ROOT / "docs"
PAGE = (DOCS / "admission.md").read_text()


def test_the_policy_defaults_are_right_and_every_request_option_is_named(scheduler):
    for key, default in asdict(scheduler.list_resources()[0].policy).items():
        assert f"| `{key}` | {default:,} |" in PAGE
    calls = (DOCS / "api.md").read_text() + (DOCS / "python.md").read_text()
    for key in RequestOptions.__annotations__:
        assert f"`{key}" in calls
