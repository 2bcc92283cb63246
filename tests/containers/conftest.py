import pytest

from tests.containers.origin import Origin
from tests.support.podman import Podman


@pytest.fixture(scope="session")
def podman():
    with Podman() as service:
        yield service


@pytest.fixture
async def origin(monkeypatch, tmp_path):
    async with Origin() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("SLOTWISE_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
