import json

import pytest
from click.testing import CliRunner

from slotwise.cli.main import slotwise


@pytest.fixture
def grant(tmp_path):
    unset = dict.fromkeys(("SLOTWISE_URL", "SLOTWISE_TOKEN"))
    return lambda *args: CliRunner().invoke(
        slotwise, ["grant", *args, "--data-dir", str(tmp_path)], env=unset
    )


def test_grants_are_managed_on_a_directory_with_no_server(grant, authority, clock, tmp_path):
    flags = (
        "--subject agent:indexer --capability inference,admission --resource team --max-priority -5 --ttl 1h"
    )
    token = grant("issue", *flags.split()).stdout.strip()
    issued = authority.verify(token)
    assert (str(issued.subject), issued.capabilities) == ("agent:indexer", ("inference", "admission"))
    assert (issued.resources, issued.max_priority) == (("team",), -5)
    assert issued.expires_at_ms - issued.issued_at_ms == 3_600_000

    assert json.loads(grant("rotate", "--json").stdout)["key_id"] != issued.key_id
    assert authority.verify((tmp_path / "admin.token").read_text().strip()).operator
    assert grant("revoke", issued.grant_id).exit_code == 0
    row = grant("list").stdout.splitlines()[1].split()
    assert (row[0], row[-1]) == (issued.grant_id, "revoked")


def test_mistakes_get_a_message_and_an_exit_code(grant, tmp_path):
    for args, code, message in [
        (["list"], 2, "holds no grants"),
        (["issue", "--subject", "a", "--ttl", "soon"], 2, "not a duration"),
        (["issue", "--subject", "a", "--capability", "admn"], 2, "did you mean 'admin'"),
    ]:
        result = grant(*args)
        assert (result.exit_code, message in result.stderr) == (code, True), result.stderr
    assert not list(tmp_path.iterdir())
    grant("issue", "--subject", "a")
    result = grant("revoke", "g-\x1b[2J")
    assert result.exit_code == 1 and "no grant" in result.stderr and "\x1b" not in result.stderr
