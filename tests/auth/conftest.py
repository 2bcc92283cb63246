import time

import pytest

from slotwise.auth.authority import Authority


class Clock:
    def __init__(self):
        self.now = time.time()

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def authority(tmp_path, clock):
    with Authority(tmp_path, clock=clock) as authority:
        yield authority


@pytest.fixture
def other(tmp_path, clock, authority):
    """A second Authority on the same directory. Like another process's, it shares only what is stored."""
    with Authority(tmp_path, clock=clock) as other:
        yield other
