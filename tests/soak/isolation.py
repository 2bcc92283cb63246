"""Gives each part a folder and a process group, which is killed however the part or the soak ends.

A server's runners and ops are outside the group. The server's own guardian ends those.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback

from tests.soak.report import Report

FORK = multiprocessing.get_context("fork")


def run_side_by_side(parts, folder, arguments):
    """The report of each `run(folder, arguments)` in `parts`, by name."""
    deadline = time.monotonic() + arguments.timeout
    with contextlib.ExitStack() as stack:
        pipes = {}
        for name, run in parts.items():
            pipes[name], sender = FORK.Pipe(duplex=False)
            process = FORK.Process(target=_be_part, args=(run, folder / name, arguments, sender))
            process.start()
            stack.callback(_end_group, process)
            sender.close()
        return {name: _receive(pipe, deadline) for name, pipe in pipes.items()}


def start(target, *arguments):
    """Runs a function in a new process of the part's group."""
    process = FORK.Process(target=target, args=arguments)
    process.start()
    return process


def _receive(pipe, deadline):
    if not pipe.poll(max(0, deadline - time.monotonic())):
        return Report(violations=["it did not end within --timeout"])
    try:
        return pipe.recv()
    except EOFError:
        return Report(violations=["its process died"])


def _end_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.kill()  # It may not have made its group yet.
    leader.join()


def _be_part(run, folder, arguments, pipe):
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    folder.mkdir()
    # Nothing here may reach the developer's cache, container engine or model hub.
    os.environ.update(
        TMPDIR=str(folder),
        SLOTWISE_CACHE_DIR=str(folder / "cache"),
        DOCKER_HOST=f"unix://{folder}/no-engine.sock",
        HF_HUB_OFFLINE="1",
    )
    started = time.monotonic()
    try:
        report = run(folder, arguments)
    except Exception:
        report = Report(violations=[traceback.format_exc()])
    report.figures["Seconds"] = round(time.monotonic() - started)
    pipe.send(report)
    os.killpg(0, signal.SIGKILL)


def _die_with_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
