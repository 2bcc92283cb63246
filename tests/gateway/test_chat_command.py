import asyncio
import json
import os
import pty
import subprocess

from tests.gateway.rig import BATCH, content
from tests.support.fake_runner import text
from tests.support.server import SLOTWISE, environment


async def test_a_prompt_and_piped_text_overtake_batch_work(rig):
    await rig.occupy("one", BATCH)
    done = await asyncio.to_thread(
        rig.server.cli, "chat", "one", "Sum up:", "--max-tokens", 3, input="\ufeffnotes\r\n"
    )
    assert (done.returncode, done.stdout) == (0, text(3) + "\n")
    assert "Sum up:\n\nnotes" in rig.questions()


async def test_json_is_the_whole_completion(rig):
    assert content(json.loads(rig.server.cli("chat", "one", "hi", "--json", input="").stdout)) == text(8)


async def test_an_unknown_model_is_one_clear_line(rig):
    done = rig.server.cli("chat", "nobody", "hi", input="")
    assert done.returncode == 1
    assert "not found" in done.stderr
    assert "Traceback" not in done.stderr


async def test_a_conversation_remembers_and_keeps_escapes_from_the_terminal(rig):
    rig.fake.set(deltas=[{"content": "\x1b[2Jhello"}])
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, b"first\nsecond\n/clear\nthird\n/bye\n")
        env = environment(SLOTWISE_DATA_DIR=rig.server.data_dir)
        done = subprocess.run(
            [*SLOTWISE, "chat", "one"], stdin=terminal, capture_output=True, env=env, timeout=60
        )
    finally:
        os.close(keyboard)
        os.close(terminal)
        rig.fake.set(deltas=None)
    assert (done.returncode, done.stdout.count(b"\\x1b[2Jhello")) == (0, 3)
    assert [len(request["body"]["messages"]) for request in rig.fake.requests()] == [1, 3, 1]
