import json
import os
import signal
import subprocess

import pytest

from tests.manual.pages import examples
from tests.support.programs import ROOT
from tests.support.server import environment, eventually

CHAT, EMBEDDED = examples("README.md", "python")


@pytest.mark.timeout(600)
def test_make_run_answers_the_openai_example(tmp_path, capsys):
    if subprocess.run(["make", "--question", "build"], cwd=ROOT).returncode and not os.environ.get("CI"):
        pytest.skip("`make run` would install first; use `make test`")
    log, address = tmp_path / "log", tmp_path / "server.json"
    with log.open("wb") as output:
        command = ["make", "run", f"ARGS=--port 0 --data-dir {tmp_path}"]
        make = subprocess.Popen(
            command, cwd=ROOT, env=environment(), stdout=output, stderr=output, process_group=0
        )
    try:
        eventually(lambda: address.exists() or make.poll() is not None, timeout_s=500)
        assert make.poll() is None and "curl " in log.read_text(), log.read_text()
        example = CHAT.replace("http://127.0.0.1:8470", json.loads(address.read_text())["url"])
        exec(example.replace("messages=question", "messages=question, temperature=0, max_tokens=10"), {})
    finally:
        os.killpg(make.pid, signal.SIGTERM)
        make.wait()
    assert "Paris" in capsys.readouterr().out


def test_the_embedded_example_holds_a_slot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(EMBEDDED, {})
    assert capsys.readouterr().out == "holding slot 0\n"
