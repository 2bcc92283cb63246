import pytest

from slotwise.telemetry.service import Telemetry


@pytest.fixture
def telemetry(tmp_path):
    with Telemetry(tmp_path) as opened:
        yield opened


@pytest.fixture
def small(tmp_path):
    """Rings that a few dozen lines overflow."""
    with Telemetry(tmp_path, log_bytes=2048, stat_bytes=2048) as opened:
        yield opened
