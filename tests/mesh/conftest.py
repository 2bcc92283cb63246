import pytest
import uvloop

from slotwise.auth.authority import Authority
from tests.mesh.rig import CONFIG, Mesh, Tenant
from tests.support.server import Server


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def mesh(tmp_path):
    with Authority(tmp_path) as authority:
        async with Mesh(tmp_path, authority) as mesh:
            yield mesh


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("mesh"), CONFIG) as server:
        yield server


@pytest.fixture
def tenant(server):
    """A tenant of its own on the shared server."""
    return Tenant(server)
