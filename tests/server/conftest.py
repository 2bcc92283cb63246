import pytest
import uvloop

from tests.support.server import Server


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """A server that needs a grant for everything, shared by the tests that leave it as they found it."""
    config = "[server]\nrequire_auth = true\naccess_log = true\n[resources.gpu0]\ncapacity = 1"
    with Server(tmp_path_factory.mktemp("guarded"), config) as server:
        yield server
