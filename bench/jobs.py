"""Jobs on a real server: a noisy op against `cat`, many tiny ops against `make`, and the cost of planning."""

import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.harness import Row, alternate, free_port, private_bytes, running
from slotwise.client.transport import Transport
from slotwise.jobs.format.source import parse
from slotwise.jobs.format.validation import validate

MIB = 1 << 20
PARALLEL = os.cpu_count() or 1
PRINT = "for n in range({}): print('step', n, 'of a long run: loss 0.1234, learning rate 0.0001')"


def run(quick: bool = False) -> list[Row]:
    rounds = 1 if quick else 5
    with tempfile.TemporaryDirectory(prefix="slotwise-bench-") as name, _server(Path(name)) as server:
        _run_job(server, {"ops": [_op("warm-up", ["true"])]})
        return [
            *_noisy_op(server, Path(name), 100_000 if quick else 1_000_000, rounds),
            _tiny_ops(server, Path(name), 200 if quick else 1_000, rounds),
            _planning(200 if quick else 1_000, rounds),
        ]


class _Server(Transport):
    pid: int


@contextlib.contextmanager
def _server(folder: Path) -> Iterator[_Server]:
    port, data_dir = free_port(), folder / "data"
    command = [sys.executable, "-m", "slotwise", "serve", "--port", port, "--data-dir", data_dir]
    with running(command, port=port, stderr=subprocess.DEVNULL) as process:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
        with _Server(f"http://127.0.0.1:{port}", data_dir=data_dir) as server:
            server.pid = process.pid
            yield server


def _op(op_id: str, cmd: object, **execution: object) -> dict[str, Any]:
    return {
        "id": op_id,
        "type": "process/run",
        "args": {"cmd": cmd},
        "execution": {"group": "all", **execution},
    }


def _get(server: _Server, path: str, *headers: str) -> socket.socket:
    host = server.url.removeprefix("http://")
    connection = socket.create_connection(("127.0.0.1", int(host.rpartition(":")[2])))
    lines = [f"GET {path} HTTP/1.1", f"Host: {host}", f"Authorization: Bearer {server.token}", *headers]
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    return connection


def _run_job(server: _Server, definition: dict[str, Any], *, stalled_subscriber: bool = False) -> float:
    """Seconds from the submission until the job's end is reported, with its state and logs on disk."""
    started = time.perf_counter()
    path = f"/v1/jobs/{server.request('POST', '/v1/jobs', definition)['job_id']}"
    with contextlib.ExitStack() as stack:
        if stalled_subscriber:
            upgrade = "Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"
            logs = stack.enter_context(
                _get(server, f"{path}/logs", *upgrade, f"Sec-WebSocket-Key: {'A' * 22}==")
            )
            assert b" 101 " in logs.recv(16)
        events = stack.enter_context(_get(server, f"{path}/events?after={2**40}", "Connection: close"))
        while events.recv(65_536):
            pass
        took_s = time.perf_counter() - started
    assert server.request("DELETE", path)["status"] == "success"
    return took_s


def _timed(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, env={"PATH": os.environ["PATH"]})
    return time.perf_counter() - started


@contextlib.contextmanager
def _peak_growth_mib(pid: int, into: list[float]) -> Iterator[None]:
    done, sizes = threading.Event(), [private_bytes(pid)]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(private_bytes(pid))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        into.append((max(sizes) - sizes[0]) / MIB)


def _noisy_op(server: _Server, folder: Path, lines: int, rounds: int) -> list[Row]:
    growth_mib: list[float] = []

    def printer(count: int) -> list[str]:
        return [sys.executable, "-I", "-S", "-c", PRINT.format(count)]

    def under_slotwise(count: int, growth: list[float]) -> float:
        with _peak_growth_mib(server.pid, growth):
            return count / _run_job(server, {"ops": [_op("noisy", printer(count))]}, stalled_subscriber=True)

    into_cat = ["sh", "-c", '"$@" | cat > "$0"', str(folder / "out.txt"), *printer(lines)]
    rates = alternate(
        {"ours": lambda: under_slotwise(lines, growth_mib), "cat": lambda: lines / _timed(into_cat)}, rounds
    )
    longer_mib: list[float] = []
    under_slotwise(5 * lines, longer_mib)
    printed_mib = (folder / "out.txt").stat().st_size / MIB
    return [
        Row(
            f"An op printing {lines:,} lines, with a stalled subscriber",
            rates["ours"],
            rates["cat"],
            "lines/s",
            "cat > file",
            ">= 0.5",
        ),
        Row(
            "Peak growth of the server's memory meanwhile",
            growth_mib,
            [],
            "MiB",
            note=f"{printed_mib:.0f} MiB printed",
        ),
        Row(
            f"The same for {5 * lines:,} lines",
            longer_mib,
            [],
            "MiB",
            target="<= 32",
            note=f"{5 * printed_mib:.0f} MiB printed",
        ),
    ]


def _tiny_ops(server: _Server, folder: Path, count: int, rounds: int) -> Row:
    names = [f"t{n}" for n in range(count)]
    (folder / "Makefile").write_text(
        f"all: {' '.join(names)}\n" + "".join(f"{name}:\n\t@true\n" for name in names)
    )
    definition = {"ops": [_op(name, ["true"]) for name in names], "max_parallel": PARALLEL}
    make = ["make", "-s", "-r", "-C", str(folder), f"-j{PARALLEL}"]
    took = alternate({"ours": lambda: _run_job(server, definition), "make": lambda: _timed(make)}, rounds)
    return Row(
        f"{count:,} `true` ops, {PARALLEL} at a time",
        took["ours"],
        took["make"],
        "s",
        f"make -j{PARALLEL}",
        "<= 5",
    )


def _planning(count: int, rounds: int) -> Row:
    def document(size: int) -> bytes:
        """Each op reads the result of the one before it, and depends on one far back."""
        ops = [_op("op0", "echo 0")]
        ops += (
            _op(f"op{n}", f"echo %%ops.op{n - 1}.results.n%%", depends_on=[f"op{n // 2}"])
            for n in range(1, size)
        )
        return json.dumps({"ops": [op | {"results": {"n": "[0-9]+"}} for op in ops]}).encode()

    def plan_ms(data: bytes) -> float:
        gc.collect()  # Or one run would pay for the garbage of the one before.
        started = time.process_time()
        assert validate(parse(data)).plan.unblocks["op0"]
        return (time.process_time() - started) * 1000

    small, large = document(count), document(10 * count)
    plan_ms(small)
    took = alternate({"large": lambda: plan_ms(large), "small": lambda: plan_ms(small)}, rounds)
    return Row(
        f"Validating and planning {10 * count:,} ops",
        took["large"],
        took["small"],
        "ms",
        f"{count:,} ops",
        "<= 15",
    )
