"""The dashboard's files, and the link in the banner."""

import time
from types import SimpleNamespace

import pytest

from slotwise.auth import Authority
from slotwise.server.banner import _dashboard_link
from tests.dashboard.scenes import dashboard_link


def test_the_files_are_open_to_all_under_a_strict_policy(server):
    for path, kind in (("/", "text/html"), ("/dashboard/main.js", "text/javascript")):
        reply = server.request("GET", path, token=None)
        assert (reply.status, reply.headers.get_content_type()) == (200, kind)
        policy = reply.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
        assert server.request("GET", path, headers={"If-None-Match": reply.headers["ETag"]}).status == 304
    assert server.request("HEAD", "/", token=None).status == 200
    for name in ("nothing.js", "..%2Fbanner.py"):
        assert server.request("GET", f"/dashboard/{name}", token=None).status == 404


def test_the_link_has_a_short_lived_grant_of_its_own(server):
    address, _, token = dashboard_link(server.log).partition("#grant=")
    assert address == f"{server.url}/" and server.token not in server.log
    with Authority(server.data_dir) as authority:
        grant = authority.verify(token)
    assert grant.operator and not grant.root and grant.expires_at_ms <= (time.time() + 3_600) * 1000


@pytest.mark.parametrize(
    ("requires_grant", "is_terminal", "signs_in"),
    [(True, False, False), (True, True, True), (False, False, True), (False, True, True)],
)
def test_a_server_that_requires_grants_prints_one_only_to_a_terminal(
    tmp_path, monkeypatch, requires_grant, is_terminal, signs_in
):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    with Authority(tmp_path) as authority:
        parts = SimpleNamespace(authority=authority, gate=SimpleNamespace(requires_grant=requires_grant))
        link = _dashboard_link(parts, SimpleNamespace(listen_url="http://0.0.0.0:8470"))
        address, _, token = link.partition("#grant=")
        assert address == "http://localhost:8470/"
        assert bool(token) == signs_in == bool(authority.list()["grants"])
