import pytest

from tests.support.fake_runner import FakeRunner
from tests.support.models import tiny_gguf
from tests.support.server import Server


@pytest.fixture(scope="session")
def job_server(tmp_path_factory):
    """A server with the resource `gpu0` and the fake model `m`, each of one slot. `.fake` is the runner."""
    folder = tmp_path_factory.mktemp("jobs")
    fake = FakeRunner(folder)
    config = f"""{fake.config()}
[models.m]
source = "{tiny_gguf(folder / "m.gguf")}"
parallel = 1
policy = {{aging_interval_ms = 3600000}}
[resources.gpu0]
capacity = 1
[jobs]
stop_grace = 0.5
env = {{SITE = "configured"}}
"""
    with Server(folder, config) as server:
        server.fake = fake
        yield server
    assert "Traceback" not in server.log
