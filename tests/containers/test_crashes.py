"""SIGKILL, again and again, of a server that runs processes and containers."""

import random
import time
from functools import partial

import pytest

from tests.support.jobs import Remote, by_id, job, op, processes_in
from tests.support.podman import IMAGE
from tests.support.server import Server, eventually

KILLS_PER_JOB = 5
STAGES = ["init", "pending", "waiting", "starting", "running", "stopping"]
# A kill comes soon after an op has left these statuses behind: as it starts, runs or has ended.
MOMENTS = [(id, STAGES[:count]) for id in ("second", "client", "report") for count in (3, 4, 6)]
# At each beat an attempt writes how many came before its first. With two alive, the numbers fall again.
BEAT = """
    f=beats-$SLOTWISE_OP_ID; touch $f; before=$(wc -l < $f)
    for _ in $(seq {beats}); do echo $before >> $f; sleep 0.02; done"""


def mixed_job(folder):
    def beating(make, id, beats=10, then="echo $$-$before", **rest):
        return make(id, f"{BEAT.format(beats=beats)}; {then}", results={"said": ".+"}, **rest)

    folder.mkdir()
    volumes = [{"name": "shared", "dest": "/shared"}]
    host = partial(op, work_dir=str(folder))
    container = partial(op, type="container/run", image=IMAGE, volumes=volumes, work_dir="/shared")
    started = [{"id": id, "condition": "started"} for id in ("daemon", "service")]
    return job(
        op("volume", type="container/create-volume", name="shared", group=None),
        beating(host, "first", group="one"),
        beating(container, "second", then="echo %%ops.first.results.said%%", group="one"),
        host("daemon", f"setsid sh -c '{BEAT.format(beats=9_999)}' & wait", stop_after_dependents=True),
        beating(container, "service", beats=9_999, stop_after_dependents=True),
        beating(host, "client", beats=40, then="echo %%ops.second.results.said%%", depends_on=started),
        container("report", "for f in beats-*; do echo $(cat $f); done", results={"beats": ".+"}, group="z"),
    )


def survive_kills(server, podman, folder, seed):
    chance = random.Random(seed)
    remote, stood = Remote(server, mixed_job(folder)), {}

    def once_past(op_id, statuses):
        return eventually(lambda: (ops := by_id(remote.get()))[op_id]["status"] not in statuses and ops, 180)

    for op_id, statuses in sorted(chance.sample(MOMENTS, KILLS_PER_JOB), key=MOMENTS.index):
        ops = once_past(op_id, statuses)
        stood = {id: each for id, each in ops.items() if each["status"] == "success"} | stood
        time.sleep(chance.uniform(0, 0.3))  # Looking at a job commits it, so the kill must come later.
        server.kill()
        server.start()
    ops = by_id(remote.ended(timeout_s=180))
    assert {each["status"] for each in ops.values()} == {"success"}, (seed, ops)
    assert {id: ops[id] for id in stood} == stood, seed
    assert ops["client"]["results"] == ops["second"]["results"] == ops["first"]["results"], seed
    records = [*ops["report"]["results"]["beats"], *(path.read_text() for path in folder.iterdir())]
    assert len(records) >= 3
    for record in records:
        numbers = list(map(int, record.split()))
        assert numbers == sorted(numbers), seed
    assert (podman.leftovers(), processes_in(folder.parent)) == ([], []), seed


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_no_op_is_doubled_results_stand_and_nothing_is_left(podman, tmp_path):
    with Server(tmp_path / "server", f"{podman.config}stop_grace = 0\n") as server:
        survive_kills(server, podman, tmp_path / "job", seed=0)
    assert "Traceback" not in server.log
