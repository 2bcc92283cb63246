from types import SimpleNamespace

import pytest

from tests.support.fake_runner import FakeRunner
from tests.support.server import eventually
from tests.support.workers import Worker, capacity, mesh_server, model_table

MODELS = {"far": 'parallel = 1\naliases = ["distant"]', "both": "parallel = 1"}


@pytest.fixture(scope="session")
def _mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    fake, config = FakeRunner(folder), "[worker]\nmax_ops = 2\n[jobs]\nstop_grace = 0\n"
    with (
        mesh_server(folder, fake.config() + model_table(folder, "both"), join_secret="open sesame") as server,
        Worker(server, "a", MODELS | {"solo": "parallel = 2\nembeddings = true"}, config=config) as a,
        Worker(server, "b", MODELS, config=config) as b,
    ):
        a.joined(), b.joined()
        eventually(lambda: (capacity(server, "far"), capacity(server, "both")) == (2, 3))
        yield SimpleNamespace(server=server, a=a, b=b, fakes=[fake, a.fake, b.fake])
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def mesh(_mesh):
    """A server with the model `both`, and two workers, for the tests that leave them as they were."""
    for fake in _mesh.fakes:
        fake.hold()
        fake.forget()
    yield _mesh
    for fake in _mesh.fakes:
        fake.release()
    eventually(lambda: not (_mesh.a.record["claims"] or _mesh.b.record["claims"]))
