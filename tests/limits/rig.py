"""Ties each test here to the limit that it tries. `test_coverage.py` fails for a limit that has none."""

import re

import pytest

from slotwise import limits
from slotwise.units import format_size
from tests.support.server import Server

LISTS = {"jobs": "jobs", "grants": "grants", "workers": "workers", "worker-pools": "pools"}


def tries(name):
    """Passes the limit's value to the test as `limit`."""
    return pytest.mark.parametrize("limit", [pytest.param(getattr(limits, name), id=name)])


def tries_each(arguments, rows):
    """The same for a table whose rows start with a limit's name."""
    cases = [pytest.param(getattr(limits, name), *rest, id=name) for name, *rest in rows]
    return pytest.mark.parametrize(f"limit, {arguments}", cases)


def names(limit, message):
    spellings = "|".join(map(re.escape, (f"{limit:.15g}", format_size(limit))))
    return re.search(rf"(?<![\d.])({spellings})(?!\d)", message)


def scaled_server(folder, config="", **scaled):
    """For a limit whose real size would take too long to reach."""
    code = f"from slotwise import limits\nvars(limits).update({scaled!r})\n"
    (folder / "sitecustomize.py").write_text(code)
    return Server(folder, config, env={"PYTHONPATH": folder})


def get(server, path):
    reply = server.request("GET", path)
    assert reply.status == 200, reply.body
    return reply.json


def holdings(server):
    """What a refused call must leave as it was."""
    totals = get(server, "/v1/status?limit=0")["aggregate"]
    counts = [len(get(server, f"/v1/{path}?limit=1000")[key]) for path, key in LISTS.items()]
    return get(server, "/v1/resources"), totals["admitted_count"], totals["queue_depth"], counts


def nested(depth):
    return {"in": nested(depth - 1)} if depth else 1
