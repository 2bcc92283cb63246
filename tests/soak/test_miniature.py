"""The soak as `make soak` runs it, at small sizes."""

import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.programs import ROOT
from tests.support.server import environment, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

# Whatever the soak starts inherits this limit, which binds real-time threads alone, and is known by it.
MARK = resource.RLIMIT_RTTIME, (10**12 + os.getpid(),) * 2


@pytest.fixture
def folder():
    """Not `tmp_path`, under which a runner's socket would have too long a name."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextlib.contextmanager
def soak(folder, *arguments):
    command = [sys.executable, "-m", "tests.soak", "--seed", "1", *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    place = {"cwd": ROOT, "env": environment(TMPDIR=folder)}
    with subprocess.Popen(command, preexec_fn=lambda: resource.setrlimit(*MARK), **place, **output) as run:
        try:
            yield run
        finally:
            run.kill()


def states():
    """Those of the soak's live processes."""
    found = set()
    for each in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if each.rlimit(MARK[0]) == MARK[1]:
                found.add(each.status())
    return found - {psutil.STATUS_ZOMBIE}


def test_every_part_passes_and_leaves_nothing(folder):
    # The heap and the pools are still warming up in so short a run.
    lenient = "--growth-mib", "20", "--growth-count", "20"
    with soak(folder, "--kills", "8", "--pauses", "3", "--seconds", "12", *lenient) as run:
        output = run.communicate()[0]
    assert run.returncode == 0, output
    assert re.findall(r"(\w+): passed", output) == ["kills", "fencing", "flat"]
    assert re.search(r"SIGKILLs +8\n", output)
    assert not any(folder.iterdir())
    eventually(lambda: not states())


def test_a_part_that_runs_out_of_time_fails(folder):
    with soak(folder, "fencing", "--timeout", "0.5") as run:
        assert "did not end within --timeout" in run.communicate()[0]
    assert run.returncode == 1
    eventually(lambda: not states())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_soak_not_even_a_stopped_one(folder, number):
    with soak(folder, "fencing") as run:
        eventually(lambda: psutil.STATUS_STOPPED in states(), 120)
        run.send_signal(number)
        eventually(lambda: not states())
