import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.events import new_counts
from tests.simulation.world import simulate


def test_every_invariant_holds_through_every_kind_of_event():
    events = new_counts()
    list(simulate(seed=0, steps=5_000, processes=4, events=events))
    assert [event for event, count in events.items() if count == 0] == []


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2, 8])
def test_a_seed_gives_the_same_run_in_any_interpreter(processes):
    def counts(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--seed=100", "--steps=10000"]
        run = subprocess.run(
            [*command, f"--processes={processes}"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stderr
        return [line for line in run.stdout.splitlines() if "CPU seconds" not in line]

    assert counts("1") == counts("2")
