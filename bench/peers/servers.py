"""Starts Slotwise, Redis and etcd on loopback, each on the server's core and with a folder of its own."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import redis

import slotwise
from bench.harness import CACHE, SERVER_CORE, free_port, running

CAPACITY = 8
MAX_QUEUE = 10_000_000
SCRIPT = Path(__file__).with_name("scheduler.lua").read_text()
KEYS = ("gpu", "gpu:queue", "gpu:leases", "gpu:free")


def program(name: str, package: str | None = None) -> str:
    """The program on the PATH, or else conda-forge's build of `package`, installed into the cache."""
    prefix = CACHE / (package or name)
    if found := shutil.which(name, path=f"{os.environ['PATH']}:{prefix / 'bin'}"):
        return found
    if package is None:
        raise SystemExit(f"{name} is needed: install it, for example with `apt-get install {name}`")
    import rattler

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        await rattler.install(
            await rattler.solve(["conda-forge"], [package], virtual_packages=machine), prefix
        )

    asyncio.run(install())
    return str(prefix / "bin" / name)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Beside the project, since /tmp may be in memory, where a flush costs nothing."""
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="bench-") as folder:
        yield Path(folder)


@dataclass
class Slotwise:
    pid: int
    port: int
    client: slotwise.Client


@contextlib.contextmanager
def slotwise_server(durability: str) -> Iterator[Slotwise]:
    with scratch() as folder:
        port = free_port()
        command = [sys.executable, "-m", "slotwise", "serve", "--data-dir", folder, "--port", port]
        with running(
            [*command, "--durability", durability], port=port, core=SERVER_CORE, stderr=subprocess.DEVNULL
        ) as process:
            with slotwise.Client(f"127.0.0.1:{port}", token="") as anonymous:
                anonymous.status()
            with slotwise.Client(f"127.0.0.1:{port}", data_dir=folder) as client:
                client.register_resource("gpu", capacity=CAPACITY, max_queue=MAX_QUEUE)
                yield Slotwise(process.pid, port, client)


@dataclass
class Redis:
    pid: int
    port: int
    client: redis.Redis

    def install_scheduler(self) -> list[str]:
        """Sets up the resource, and returns the command that enqueues one request."""
        self.client.hset(
            KEYS[0], mapping={"capacity": CAPACITY, "busy": 0, "max_queue": MAX_QUEUE, "alarm": 0}
        )
        self.client.rpush(KEYS[3], *range(CAPACITY))
        return ["EVALSHA", self.client.script_load(SCRIPT), str(len(KEYS)), *KEYS, "enqueue", "bench", "0"]


@contextlib.contextmanager
def redis_server(
    appendfsync: str | None, folder: Path | None = None, core: int | None = SERVER_CORE
) -> Iterator[Redis]:
    """It never rewrites its log or takes a snapshot by itself, which is in its favour."""
    with scratch() as fresh:
        port = free_port()
        command = [program("redis-server", "redis-server"), "--bind", "127.0.0.1", "--port", port]
        command += [
            "--dir",
            folder or fresh,
            "--logfile",
            "redis.log",
            "--save",
            "",
            "--auto-aof-rewrite-percentage",
            0,
        ]
        if appendfsync:
            command += ["--appendonly", "yes", "--appendfsync", appendfsync]
        with (
            running(command, port=port, core=core) as process,
            redis.Redis("127.0.0.1", port, decode_responses=True, socket_timeout=None) as client,
        ):
            yield Redis(process.pid, port, client)


@contextlib.contextmanager
def etcd_server() -> Iterator[tuple[int, int]]:
    """Its pid and its port."""
    with scratch() as folder:
        port, peer_url = free_port(), f"http://127.0.0.1:{free_port()}"
        url = f"http://127.0.0.1:{port}"
        command = [program("etcd", "etcd"), "--data-dir", folder, "--initial-cluster", f"default={peer_url}"]
        command += ["--listen-client-urls", url, "--advertise-client-urls", url]
        command += ["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]
        with running(command, port=port, core=SERVER_CORE, stderr=subprocess.DEVNULL) as process:
            yield process.pid, port
