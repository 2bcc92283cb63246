"""Limits on what `slotwise serve` reads before it starts."""

import struct

import pytest

from slotwise.config.loading import Sources, load
from tests.limits.rig import names, tries_each
from tests.support.models import tiny_gguf
from tests.support.server import run_cli

pytestmark = pytest.mark.slow

MODEL = '[models.m]\nsource = "m.gguf"\n'
REMOTE = '[models.m]\nbackend = "openai"\nbase_url = "http://127.0.0.1:1/v1"\n'


def with_secret(folder, size_bytes):
    (folder / "secret").write_text("x" * size_bytes)
    return '[mesh]\njoin_secret_file = "secret"'


def with_entries(folder, count):
    empty_key_with_a_byte = struct.pack("<QIB", 0, 0, 0)
    (folder / "m.gguf").write_bytes(
        b"GGUF" + struct.pack("<IQQ", 3, 0, count) + empty_key_with_a_byte * count
    )
    return MODEL


def with_header(folder, size_bytes):
    start = b"GGUF" + struct.pack("<IQQQII", 3, 0, 1, 0, 9, 0)  # One entry, which is an array of bytes.
    with (folder / "m.gguf").open("wb") as file:
        file.write(start + struct.pack("<Q", size_bytes - len(start) - 8))
        file.truncate(size_bytes)
    return MODEL


def with_depth(folder, depth):
    tiny_gguf(folder / ("deep/" * depth) / "m.gguf")
    return '[models.m]\nsource = "deep"'


@tries_each(
    "write",
    [
        ("CONFIG_FILE_BYTES", lambda _, n: "#" * n),
        ("SECRET_FILE_BYTES", with_secret),
        ("SERVER_PROCESSES", lambda _, n: f"[server]\nworkers = {n}"),
        ("ID_BYTES", lambda _, n: f"[resources.{'x' * n}]\ncapacity = 1"),
        ("RESOURCES", lambda _, n: "".join(f"[resources.r{i}]\ncapacity = 1\n" for i in range(n))),
        ("LOCAL_PARALLEL", lambda _, n: f"{MODEL}parallel = {n}"),
        ("UPSTREAM_PARALLEL", lambda _, n: f"{REMOTE}parallel = {n}"),
        ("CONTEXT_TOKENS", lambda _, n: f"{MODEL}num_ctx = {n}"),
        ("GGUF_ENTRIES", with_entries),
        ("GGUF_HEADER_BYTES", with_header),
        ("MODEL_FOLDER_DEPTH", with_depth),
    ],
)
def test_a_server_does_not_start_past_it(tmp_path, limit, write):
    file, data_dir = tmp_path / "slotwise.toml", tmp_path / "data"
    tiny_gguf(tmp_path / "m.gguf")
    file.write_text(write(tmp_path, limit + 1))
    refusal = run_cli("serve", "--config", file, "--data-dir", data_dir, "--port", 0)
    assert refusal.returncode == 2 and names(limit, refusal.stderr.replace(str(tmp_path), "")), refusal.stderr
    assert not data_dir.exists()
    file.write_text(write(tmp_path, limit))
    load(Sources(file=file, environ={}))
