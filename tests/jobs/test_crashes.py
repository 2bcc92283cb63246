"""A server that is killed, or stopped, in the middle of a job."""

import os
from collections import Counter

import pytest

from tests.support.jobs import Remote, by_id, job, op, processes_in, statuses
from tests.support.server import Server, eventually

# No one outside can time a kill to a state that lasts a millisecond. So the server imports this as it starts:
# it holds a job still after a chosen step of its engine, while the ops that it has launched run on.
HOLD_STILL = """
from pathlib import Path
from slotwise.jobs.running.driver import Driver

hear = Driver.hear

def hear_until_held(driver, *command):
    meta = driver.plan.definition.meta
    if meta["steps_left"]:
        hear(driver, *command)
        meta["steps_left"] -= 1
        with Path(meta["folder"], "steps").open("a") as file:
            file.write(".")

Driver.hear = hear_until_held
"""


def three_groups(folder, steps):
    def logged(id, cmd="true", **rest):
        return op(id, f"echo {id} >> runs; {cmd}", work_dir=str(folder), **rest)

    folder.mkdir()
    # A second copy of the service would find the lock taken, and fail.
    service = "exec 9> lock; flock -n 9 || exit 1; setsid sleep 600 & touch up; wait"
    return job(
        logged("a", "echo $$", results={"pid": ".+"}, group="one"),
        logged("b", "echo %%ops.a.results.pid%%", results={"pid": ".+"}, group="one"),
        logged("service", service, group="two", stop_after_dependents=True),
        logged(
            "client",
            "until [ -e up ]; do sleep 0.01; done",
            group="two",
            depends_on=[{"id": "service", "condition": "started"}],
        ),
        logged("flaky", "[ $SLOTWISE_ATTEMPT -gt 1 ]", group="three", retries=1),
        meta={"steps_left": steps, "folder": str(folder)},
    )


def steps_taken(folder):
    return (folder / "steps").stat().st_size if (folder / "steps").exists() else 0


def runs(folder):
    return Counter((folder / "runs").read_text().split() if (folder / "runs").exists() else ())


@pytest.mark.slow
def test_sigkill_at_each_state_change_of_a_job(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOLD_STILL)
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with Server(tmp_path / "server", env={"PYTHONPATH": search_path}) as server:
        assert Remote(server, three_groups(tmp_path / "whole", 1_000)).ended()["status"] == "success"
        folders = {steps: tmp_path / f"after-{steps}" for steps in range(steps_taken(tmp_path / "whole") + 1)}
        assert len(folders) > 12
        jobs = {steps: Remote(server, three_groups(folder, steps)) for steps, folder in folders.items()}
        eventually(lambda: all(steps_taken(folder) == steps for steps, folder in folders.items()))
        before = {steps: by_id(remote.get()) for steps, remote in jobs.items()}
        assert processes_in(tmp_path)
        server.kill()
        runs_before = {steps: runs(folder) for steps, folder in folders.items()}
        server.env = {}
        server.start()

        seen = {each["status"] for ops in before.values() for each in ops.values()}
        assert seen == {
            "init",
            "pending",
            "waiting",
            "starting",
            "running",
            "stopping",
            "restarting",
            "success",
        }
        for steps, remote in jobs.items():
            after, ran = by_id(remote.ended()), runs(folders[steps])
            assert {each["status"] for each in after.values()} == {"success"}, (steps, after)
            assert after["b"]["results"] == after["a"]["results"]
            for op_id, earlier in before[steps].items():
                if earlier["status"] == "success":
                    assert (after[op_id], ran[op_id]) == (earlier, runs_before[steps][op_id]), steps
                assert ran[op_id] <= after[op_id]["attempt"]
        assert not processes_in(tmp_path)


@pytest.mark.slow
def test_after_a_clean_stop_the_job_goes_on_with_its_logs(tmp_path):
    definition = job(
        op("a", "echo once"),
        op("b", "echo $SLOTWISE_ATTEMPT; [ $SLOTWISE_ATTEMPT = 2 ] || sleep 600", group="z"),
    )
    with Server(tmp_path) as server:
        remote = Remote(server, definition)
        eventually(lambda: remote.output("b"))
        assert server.stop() == 0
        assert not processes_in(tmp_path)
        server.start()
        assert statuses(remote.ended()) == {"a": "success", "b": "success"}
        assert (remote.output("a"), remote.output("b")) == (["once"], ["1", "2"])
        assert "Traceback" not in server.log
