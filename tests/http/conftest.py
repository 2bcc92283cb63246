import contextlib
import itertools
import socket

import pytest

import slotwise
from tests.http.blocking import KINDS, Site
from tests.support.server import Server

_serials = itertools.count()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared, so each test keeps to resources of its own."""
    with Server(tmp_path_factory.mktemp("shared"), args=["--durability", "process"]) as running:
        yield running
    assert "Traceback" not in running.log


@pytest.fixture
def name():
    """A resource's id, and a prefix for requests' ids, that no other test uses."""
    return f"gpu{next(_serials)}"


@pytest.fixture
def admin(server):
    with slotwise.Client(server.url, token=server.token) as client:
        yield client


@pytest.fixture
def gpu(admin, name):
    """A resource of the shared server, with one slot."""
    return admin.register_resource(name, capacity=1).resource_id


@pytest.fixture(params=KINDS)
def site(request, tmp_path):
    server = request.getfixturevalue("server") if "Client" in request.param else None
    with contextlib.closing(Site(request.param, server, tmp_path)) as opened:
        yield opened


@pytest.fixture
def dead_url():
    """An address of ours at which nothing listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{sock.getsockname()[1]}"
