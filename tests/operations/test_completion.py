import os
import subprocess
import sys
from pathlib import Path

import pytest

from slotwise.cli.main import COMMANDS
from tests.support.programs import require
from tests.support.server import environment

# Each loads the script as the manual says, and prints what Tab would offer after the words in $TYPED.
SESSIONS = {
    "bash": """
        eval "$(slotwise completion bash)"
        COMP_WORDS=($TYPED); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p slotwise | sed 's/.*-F //') && printf '%s\\n' "${COMPREPLY[@]}"
    """,
    "zsh": """
        autoload -U compinit && compinit -uD
        eval "$(slotwise completion zsh)"
        _describe() { print -l ${(P)3} }; compadd() { print -l ${(P)@[-1]} }
        words=(${=TYPED}); CURRENT=$#words; $_comps[slotwise]
    """,
    "fish": 'slotwise completion fish | source; complete --do-complete "$TYPED"',
}


@pytest.mark.parametrize("shell", SESSIONS)
@pytest.mark.parametrize(("typed", "offered"), [("doc", "doctor"), ("serve --log-format j", "json")])
def test_real_shells_complete_commands_and_values(shell, typed, offered, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = environment(PATH=path, TYPED=f"slotwise {typed}", HOME=tmp_path)
    done = subprocess.run([require(shell), "-c", SESSIONS[shell]], env=env, capture_output=True, text=True)
    assert [line.replace("\t", ":").partition(":")[0] for line in done.stdout.splitlines()] == [offered], (
        done.stderr
    )


def test_completing_a_command_imports_none_of_them():
    env = environment(_SLOTWISE_COMPLETE="bash_complete", COMP_WORDS="slotwise ", COMP_CWORD=1)
    command = [sys.executable, "-X", "importtime", "-m", "slotwise"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.split() == [f"plain,{name}" for name in COMMANDS]
    assert not any(name in done.stderr for name in ("aiohttp", "numpy", "rich"))
