"""`slotwise hold`, `status` and `explain`, with a server and with only a ledger."""

import contextlib
import json
import pty
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from slotwise import Scheduler, Unavailable
from slotwise.cli.local_server import is_served
from slotwise.cli.main import slotwise
from slotwise.client.address import locate
from tests.http.blocking import load, totals
from tests.support.processes import alive
from tests.support.server import SLOTWISE, Server, environment, eventually, run_cli

# Prints its own pid and that of an orphan, in another session, that ignores SIGTERM.
TREE = """echo $$ $(setsid sh -c 'trap "" TERM; echo $$; exec sleep 600 >&- 2>&-' &); exec sleep 600"""


@pytest.fixture(params=["server", "ledger"])
def place(request, tmp_path, name):
    if request.param == "server":
        data_dir, scheduler = request.getfixturevalue("server").data_dir, request.getfixturevalue("admin")
    else:
        data_dir, scheduler = tmp_path, Scheduler(tmp_path, durability="process")
    with scheduler:
        scheduler.register_resource(name, capacity=1)
        yield SimpleNamespace(data_dir=data_dir, scheduler=scheduler)


with_server = pytest.mark.parametrize("place", ["server"], indirect=True)
with_ledger = pytest.mark.parametrize("place", ["ledger"], indirect=True)


@pytest.fixture
def hold():
    with contextlib.ExitStack() as stack:

        def hold(place, *args, launcher=(), **options):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [*launcher, *SLOTWISE, "hold", "--data-dir", place.data_dir, *args]
            process = stack.enter_context(
                subprocess.Popen(command, env=environment(), text=True, **pipes | options)
            )
            stack.callback(process.kill)
            return process

        yield hold


def invoke(*args):
    """In this process, for what starts no command."""
    unset = dict.fromkeys(("SLOTWISE_URL", "SLOTWISE_TOKEN", "SLOTWISE_DATA_DIR"))
    return CliRunner(env=unset).invoke(slotwise, list(map(str, args)), catch_exceptions=False)


def tree_of(process):
    pids = process.stdout.readline().split()
    assert len(pids) == 2, process.stderr.read()
    return [psutil.Process(int(pid)) for pid in pids]


def are_gone(processes):
    return not any(alive(each.pid) for each in processes)


def test_hold_waits_aloud_and_gives_the_command_its_lease(place, name, hold):
    scheduler = place.scheduler
    scheduler.register_resource(name, capacity=2)
    blocker = scheduler.enqueue(name, agent="a").admitted
    script = (
        "echo $SLOTWISE_SLOT $SLOTWISE_SLOTS $SLOTWISE_FENCING_TOKEN $SLOTWISE_LEASE_ID $SLOTWISE_REQUEST_ID"
    )
    options = ["--agent", "trainer", "--priority", "interactive", "--slots", "2"]
    process = hold(
        place,
        name,
        *options,
        "--",
        "sh",
        "-c",
        f'{script}; read code; echo "$@"; exit $code',
        "sh",
        "--",
        "-h",
    )
    assert f"waiting for {name}, #1" in process.stderr.readline()
    scheduler.release(blocker)

    slot, slots, token, lease_id, request_id = process.stdout.readline().split()
    assert (slot, slots) == ("0", "0,1")
    assert scheduler.verify_lease(name, lease_id).lease.fencing_token == int(token)
    held = scheduler.explain(request_id).request
    assert (held.logical_agent_id, held.priority_class) == ("trainer", "interactive")
    assert process.communicate("7\n") == ("-- -h\n", "")
    assert (process.returncode, scheduler.admission_status(request_id).state) == (7, "FAILED")


@with_ledger
def test_hold_is_silent_and_leaves_nothing_running(place, name, hold):
    process = hold(place, name, "--", "sh", "-c", "sleep 600 & echo $$ $!; read go")
    tree = tree_of(process)
    assert (process.communicate("\n"), process.returncode) == (("", ""), 0)
    assert are_gone(tree)
    assert totals(place.scheduler, name).completed_count == 1


@with_server
def test_hold_passes_on_sigterm(place, name, hold):
    process = hold(place, name, "--", "sh", "-c", "echo up; exec sleep 600")
    process.stdout.readline()
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM
    assert load(place.scheduler, name) == (0, 0)


@with_ledger
def test_the_command_keeps_the_terminal_and_its_ctrl_c(place, name, hold):
    controller, terminal = pty.openpty()
    script = (
        "trap 'echo interrupted; exit 5' INT; read word </dev/tty; echo $word; while :; do sleep 0.02; done"
    )
    launcher = ["env", "--default-signal=INT", "setsid", "--ctty"]  # A shell has its `&` jobs ignore SIGINT.
    process = hold(place, name, "--", "sh", "-c", script, launcher=launcher, stdin=terminal)
    with open(controller, "wb", buffering=0) as keyboard, open(terminal):  # noqa: PTH123
        keyboard.write(b"typed\n")
        assert process.stdout.readline() == "typed\n"
        keyboard.write(b"\x03")
        assert (process.communicate(), process.returncode) == (("interrupted\n", ""), 5)


def test_nothing_outlives_a_killed_hold(place, name, hold):
    process = hold(place, name, "--", "sh", "-c", TREE)
    tree = tree_of(process)
    process.kill()
    eventually(lambda: are_gone(tree))
    eventually(lambda: load(place.scheduler, name) == (0, 0))


@with_server
def test_a_lost_lease_stops_the_whole_tree(place, name, hold):
    process = hold(place, name, "--", "sh", "-c", TREE)
    tree = tree_of(process)
    [holder] = [each for each in place.scheduler.status().queue if each.resource_id == name]
    place.scheduler.cancel(holder.inference_request_id)
    assert process.wait(30) == 1
    assert "lost (cancelled)" in process.stderr.read()
    assert are_gone(tree)


@with_ledger
def test_a_preemptible_command_may_save_its_work_before_the_slot_goes_on(place, name, hold):
    place.scheduler.register_resource(name, capacity=1, policy={"preempt_grace_ms": 60_000})
    script = "trap 'echo saving; read go; exit 0' TERM; echo up; read never"
    process = hold(place, name, "--preemptible", "--", "sh", "-c", script)
    process.stdout.readline()
    urgent = place.scheduler.enqueue(name, agent="chat", interactive=True).inference_request_id
    assert process.stdout.readline() == "saving\n"
    assert place.scheduler.admission_status(urgent).status == "queued"
    assert "preempted" in process.communicate("\n")[1]
    assert (process.returncode, totals(place.scheduler, name).interrupted_count) == (1, 1)
    assert place.scheduler.admission_status(urgent).status == "admitted"


def test_hold_refuses_without_running_anything(place, name, tmp_path):
    place.scheduler.enqueue(name, agent="a")
    touch = ["--", "touch", tmp_path / "ran"]
    for args, exit_code, words in [
        ([name, "--timeout", "0", *touch], 1, "queue_timeout"),
        (["nowhere", *touch], 1, "no resource 'nowhere'"),
        ([name, "--slots", "2", *touch], 2, "only 1"),
        ([name, "--timeout", "soon", *touch], 2, "not a duration"),
        ([name, "--priority", "high", *touch], 2, "interactive"),
        ([name, "--", "no-such-program"], 2, "no such program"),
        ([name, "true"], 2, "after `--`"),
        ([name, "--"], 2, "after `--`"),
        (touch, 2, "either a RESOURCE or --gpu"),
        ([name, "--gpu", *touch], 2, "either a RESOURCE or --gpu"),
        (["--gpu", "lots", *touch], 2, "not a size"),
        (["--gpu", "--preemptible", *touch], 2, "go with a RESOURCE"),
    ]:
        result = invoke("hold", "--data-dir", place.data_dir, *args)
        assert (result.exit_code, words in result.stderr) == (exit_code, True), (args, result.output)
    assert not (tmp_path / "ran").exists()
    assert load(place.scheduler, name) == (1, 0)


def test_hold_gpu_keeps_memory_until_the_command_or_the_server_ends(tmp_path, hold):
    with Server(tmp_path, '[runners]\nmemory_budget = "1GiB"', env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        first = hold(server, "--gpu", "768MiB", "--", "sh", "-c", "echo ${CUDA_VISIBLE_DEVICES+set}; read go")
        assert first.stdout.readline() == "set\n"
        second = hold(server, "--gpu", "--", "sh", "-c", "sleep 600 & echo $$ $!; wait")
        for args, words in [
            (["--gpu", "512MiB", "--timeout", "0"], "did not come free"),
            (["--gpu", "2GiB"], "2.0 GiB"),
            (["--gpu", "--token", server.grant("inference")["token"]], "admission"),
        ]:
            result = invoke("hold", "--data-dir", server.data_dir, *args, "--", "true")
            assert (result.exit_code > 0, words in result.stderr) == (True, True), result.output
        assert second.stderr.readline() == "slotwise: waiting for a whole GPU\n"
        assert (first.communicate("\n"), first.returncode) == (("", ""), 0)
        tree = tree_of(second)
    assert (second.wait(30), are_gone(tree)) == (1, True)
    assert "the server closed the connection" in second.stderr.read()


def test_status_and_explain(place, name):
    scheduler, where = place.scheduler, ["--data-dir", place.data_dir]
    scheduler.enqueue(name, agent="[bold]holder\u202e")
    scheduler.enqueue(name, agent="chat", interactive=True)
    scheduler.enqueue(name, agent="bulk", base=-3, inference_request_id=f"{name}/é 1")

    rows = [line.split() for line in invoke("status", *where).stdout.splitlines() if name in line.split()]
    assert rows[0][:4] == [name, "available", "1/1", "2"]
    assert [rows[1][2:6], rows[2][2:5]] == [
        ["[bold]holder\\u202e", "plain", "slot", "0"],
        ["chat", "interactive", "#1"],
    ]
    status = json.loads(invoke("status", "--json", "--limit", 1, *where).stdout)
    assert [each["position"] for each in status["queue"] if each["resource_id"] == name] == [None, 1]

    told = invoke("explain", f"{name}/é 1", *where).stdout
    assert all(words in told for words in ("1 of 1 slots are held", "base -3", "mostly for interactive"))
    assert json.loads(invoke("explain", f"{name}/é 1", "--json", *where).stdout)["ahead_count"] == 1
    unknown = invoke("explain", "nothing", *where)
    assert (unknown.exit_code, "no request 'nothing'" in unknown.stderr) == (1, True)


def test_where_there_is_no_server(tmp_path, dead_url):
    for args in (
        ["status"],
        ["explain", "x"],
        ["hold", "gpu", "--", "true"],
        ["hold", "--gpu", "--", "true"],
    ):
        result = invoke(args[0], "--url", dead_url, "--token", "", *args[1:])
        assert (result.exit_code, f"cannot reach the server at {dead_url}" in result.stderr) == (1, True)
    result = invoke("status", "--data-dir", tmp_path)
    assert (result.exit_code, "holds no ledger" in result.stderr, list(tmp_path.iterdir())) == (1, True, [])

    # What a killed server leaves.
    Scheduler(tmp_path).close()
    (tmp_path / "server.json").write_text(json.dumps({"url": dead_url}))
    assert "No resources yet" in invoke("status", "--data-dir", tmp_path).stdout


def test_the_light_paths_load_neither_aiohttp_nor_numpy():
    script = """
import sys, slotwise
from slotwise.cli.main import slotwise as main
for words in ([], ["hold"], ["status"], ["explain"]):
    main([*words, "--help"], standalone_mode=False)
slotwise.Scheduler, slotwise.Client
sys.exit(", ".join({"aiohttp", "numpy"} & sys.modules.keys()) or None)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "RESOURCE|--gpu [SIZE] -- COMMAND" in result.stdout


def test_a_data_directory_never_leads_to_another_ones_server(tmp_path):
    with Server(tmp_path, "[resources.gpu0]\ncapacity = 1") as server:
        assert server.cli("ledger", "backup", tmp_path / "backup").returncode == 0
        copy = tmp_path / "copy"
        assert run_cli("ledger", "restore", tmp_path / "backup", "--data-dir", copy).returncode == 0
        with pytest.raises(Unavailable, match="no server is using"):
            locate(None, None, copy, None)
        for name in ("server.json", "server.lock"):
            shutil.copy(server.data_dir / name, copy)
        assert is_served(server.data_dir) and not is_served(copy)
