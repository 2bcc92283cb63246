import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.jobs import by_id, free_port
from tests.support.models import real_llama_server, real_model
from tests.support.server import Server

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = f"""
[runners]
executable = "{real_llama_server()}"
[models.smol]
source = "{real_model()}"
num_threads = 1
"""
    # The examples run `python3`, and one of them needs the `openai` package.
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with Server(tmp_path_factory.mktemp("examples"), config, env=env) as server:
        yield server


def run_example(server, name, folder, changes):
    path = shutil.copytree(EXAMPLES / name, folder / name) / "job.yaml"
    text = path.read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)
    done = server.cli("job", "run", path, "--json", timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr
    return by_id(json.loads(done.stdout))


@pytest.mark.slow
def test_summarise(server, tmp_path):
    ops = run_example(
        server, "summarise", tmp_path, {"max_tokens: 48": "max_tokens: 10", "max_tokens: 96": "max_tokens: 6"}
    )
    summaries = ops["map"]["results"]["text"]
    for summary, subject in zip(summaries, ["bee", "lighthouse", "whale"], strict=True):
        assert subject in summary.lower(), summaries
    assert ops["reduce"]["results"]["text"][0].strip()


def test_service(server, tmp_path):
    ops = run_example(server, "service", tmp_path, {"8123": str(free_port())})
    assert ops["client"]["results"] == {"greeting": ["Hello from the service."]}
    assert (ops["web"]["status"], ops["web"]["stop_reason"]) == ("success", "completed")


@pytest.mark.slow
def test_openai_client(server, tmp_path):
    ops = run_example(server, "openai-client", tmp_path, {})
    assert "Paris" in ops["ask"]["results"]["answer"][0]
    assert (ops["shout"]["status"], ops["count"]["status"]) == ("success", "success")
