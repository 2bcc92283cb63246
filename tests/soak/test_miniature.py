"""The soak as `make soak` runs it, at small sizes."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.server import environment, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture
def folder():
    """Not `tmp_path`, under which a runner's socket would have too long a name."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextlib.contextmanager
def soak(folder, *arguments):
    command = [sys.executable, "-m", "tests.soak", "--seed", "1", *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=environment(TMPDIR=folder), **output
    ) as run:
        try:
            yield run
        finally:
            run.kill()


def processes_under(folder):
    """Whatever the soak starts has its temporary folder in there."""
    everyone = psutil.process_iter(["environ"])
    return [
        each for each in everyone if (each.info["environ"] or {}).get("TMPDIR", "").startswith(str(folder))
    ]


def test_every_part_passes_and_leaves_nothing(folder):
    # The heap and the pools are still warming up in so short a run.
    lenient = "--growth-mib", "20", "--growth-count", "20"
    with soak(folder, "--kills", "8", "--pauses", "3", "--seconds", "12", *lenient) as run:
        output = run.communicate()[0]
    assert run.returncode == 0, output
    assert re.findall(r"(\w+): passed", output) == ["kills", "fencing", "flat"]
    assert re.search(r"SIGKILLs +8\n", output)
    assert not any(folder.iterdir())
    eventually(lambda: not processes_under(folder))


def test_a_part_that_runs_out_of_time_fails(folder):
    with soak(folder, "fencing", "--timeout", "0.5") as run:
        assert "did not end within --timeout" in run.communicate()[0]
    assert run.returncode == 1
    eventually(lambda: not processes_under(folder))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_soak_not_even_a_stopped_one(folder, number):
    def has_a_stopped_holder():
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(each.status() == psutil.STATUS_STOPPED for each in processes_under(folder))

    with soak(folder, "fencing") as run:
        eventually(has_a_stopped_holder, 120)
        run.send_signal(number)
        eventually(lambda: not processes_under(folder))
