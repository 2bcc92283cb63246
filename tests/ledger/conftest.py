import shutil

import pytest

from slotwise import Scheduler
from tests.ledger.filling import fill
from tests.support.scheduling import put


@pytest.fixture
def store(tmp_path):
    """A closed ledger with `process` durability, in which r0 runs and r1 to r199 wait."""
    with Scheduler(tmp_path / "store", durability="process", owner_id="me") as scheduler:
        scheduler.register_resource("gpu", capacity=1)
        for number in range(200):
            put(scheduler, f"r{number}", base=-1_000 * number)
    return tmp_path / "store"


@pytest.fixture(scope="session")
def _filled(tmp_path_factory):
    fill(data_dir := tmp_path_factory.mktemp("filled"), 40)
    return data_dir


@pytest.fixture
def data_dir(_filled, tmp_path):
    return shutil.copytree(_filled, tmp_path / "data")
