"""The log ring against a deque of dicts, and a noisy op on a real server against `cat > file`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import tracemalloc
import urllib.request
from collections import deque
from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path
from typing import Any

from bench.harness import Row, alternate, free_port, private_bytes, running
from slotwise.core.log_ring import LogRing
from slotwise.limits import KIB, MIB

READ_BYTES = 64 * KIB
OP_LINES = 1_000_000
# `seq` prints about as fast as a program can; awk formats each line, as most programs do.
PRINTERS = {
    "seq": f"seq {OP_LINES}",
    "awk": f"""awk 'BEGIN {{ for (i = 0; i < {OP_LINES}; i++) print "step", i, "loss 0.1234 lr 0.0001" }}'""",
}


def run(quick: bool = False) -> list[Row]:
    rounds = 1 if quick else 7
    return [*ring_rows(20_000 if quick else 200_000, rounds), *op_rows(rounds)]


def ring_rows(lines: int, rounds: int) -> list[Row]:
    output = b"".join(b"step %d: loss 0.123456, accuracy 0.987654, 1234 tokens/s\n" % n for n in range(lines))
    chunks = [output[at : at + READ_BYTES] for at in range(0, len(output), READ_BYTES)]

    def into_ring() -> Sized:
        ring = LogRing(2 * len(output))
        for order, chunk in enumerate(chunks):
            ring.feed(0, chunk, time.time_ns() // 1_000_000, order)
        return ring

    def into_deque() -> Sized:
        entries: deque[dict[str, Any]] = deque(maxlen=lines)
        unfinished = b""
        for chunk in chunks:
            now_ms = time.time_ns() // 1_000_000
            whole, _, unfinished = (unfinished + chunk).rpartition(b"\n")
            entries.extend(
                {
                    "seq": seq,
                    "op_id": "op",
                    "group": "main",
                    "type": "container",
                    "stream": "stdout",
                    "timestamp": now_ms,
                    "message": message,
                }
                for seq, message in enumerate(whole.decode(errors="replace").split("\n"), len(entries) + 1)
            )
        return entries

    def lines_per_second(fill: Callable[[], Sized]) -> float:
        started = time.perf_counter()
        held = fill()
        elapsed = time.perf_counter() - started
        assert len(held) == lines
        return lines / elapsed

    def bytes_per_line(fill: Callable[[], Sized]) -> list[float]:
        tracemalloc.start()
        held = fill()
        traced_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        # The ring's buffer comes from malloc, which tracemalloc does not see.
        return [(traced_bytes + getattr(held, "allocated_bytes", 0)) / len(held)]

    speeds = alternate(
        {"ring": lambda: lines_per_second(into_ring), "deque": lambda: lines_per_second(into_deque)}, rounds
    )
    sizes, peer = (bytes_per_line(into_ring), bytes_per_line(into_deque)), "deque of dicts"
    return [
        Row(
            "Log ring: lines taken in from 64 KiB reads",
            speeds["ring"],
            speeds["deque"],
            "lines/s",
            peer,
            ">= 5",
        ),
        Row("Log ring: memory", *sizes, "bytes/line", peer, "<= 0.333"),
    ]


def op_rows(rounds: int) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        command = [sys.executable, "-m", "slotwise", "serve", "--data-dir", folder / "data", "--port", port]
        with running(command, port=port, stderr=subprocess.DEVNULL) as process:
            server = Server(folder, port, process.pid)
            for printer in PRINTERS.values():
                server.print_in_op(printer)
            warm_mib = server.memory_mib[-1]
            for label, printer in PRINTERS.items():
                speeds = alternate(
                    {
                        "op": partial(server.print_in_op, printer),
                        "cat": partial(print_into_cat, folder, printer),
                    },
                    rounds,
                )
                title, note = f"An op printing a million lines ({label})", "with a stalled subscriber"
                rows.append(Row(title, speeds["op"], speeds["cat"], "lines/s", "cat > file", ">= 0.5", note))
    title, note = "Server memory after those ops", f"{2 * rounds} million lines later"
    return [
        *rows,
        Row(title, server.memory_mib[-1:], [warm_mib], "MiB", "after the first two", "<= 1.25", note),
    ]


def timed(printer: str, folder: Path) -> str:
    """The script times itself, so that neither side is charged for starting it."""
    return f"date +%s%N >{folder}/times; {printer}; date +%s%N >>{folder}/times"


def printed_per_second(folder: Path) -> float:
    started_ns, ended_ns = map(int, (folder / "times").read_text().split())
    return OP_LINES / ((ended_ns - started_ns) / 1e9)


def print_into_cat(folder: Path, printer: str) -> float:
    (folder / "output").unlink(missing_ok=True)
    subprocess.run(["sh", "-c", f"({timed(printer, folder)}) | cat >{folder}/output"], check=True)
    return printed_per_second(folder)


class Server:
    def __init__(self, folder: Path, port: int, pid: int) -> None:
        self.memory_mib: list[float] = []
        self._folder, self._port, self._pid = folder, port, pid
        os.mkfifo(folder / "go")
        while not (folder / "data" / "server.json").exists():
            time.sleep(0.01)
        self._authorization = f"Bearer {(folder / 'data' / 'admin.token').read_text().strip()}"

    def print_in_op(self, printer: str) -> float:
        script = f"read go <{self._folder}/go; {timed(printer, self._folder)}"
        op = {"id": "noisy", "type": "process/run", "args": {"cmd": script}}
        path = f"/v1/jobs/{json.loads(self._request('/v1/jobs', {'ops': [op]}))['job_id']}"
        with self._stalled_subscriber(f"{path}/logs"):
            (self._folder / "go").write_text("\n")
            self._request(f"{path}/events")  # Ends with the job.
            (last,) = json.loads(self._request(f"{path}/logs?type=container&tail=1"))["logs"]
            assert last["seq"] >= OP_LINES
            self.memory_mib.append(private_bytes(self._pid) / MIB)
        return printed_per_second(self._folder)

    def _request(self, path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}{path}", data)
        request.add_header("Authorization", self._authorization)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return bytes(reply.read())

    def _stalled_subscriber(self, path: str) -> socket.socket:
        """A WebSocket that reads nothing after its handshake."""
        connection = socket.create_connection(("127.0.0.1", self._port))
        connection.sendall(
            f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\nAuthorization: {self._authorization}\r\n"
            "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            f"Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 101"
        return connection
