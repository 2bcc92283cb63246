"""The pytest plugin of `make sanitize`, which must not pass by testing the ordinary build."""

import subprocess
import sys
from pathlib import Path

import pytest

from slotwise.core import machine
from tests.support.server import environment


def pytest_sessionstart():
    locate = [sys.executable, "-c", "from slotwise.core import machine; print(machine.__file__, end='')"]
    in_child = subprocess.check_output(locate, env=environment(), text=True)
    for path in (machine.__file__, in_child):
        code = Path(path).read_bytes()
        if b"__asan_init" not in code or b"__ubsan_handle_add_overflow_abort" not in code:
            raise pytest.UsageError(f"{path} is not built with both sanitizers")
