"""Real shells print a result exactly where they would print a plain word.

The input picks the rules of a grammar, so a script can only print, even if its quoting fails.
"""

import contextlib
import re
import shlex
import subprocess

from slotwise.errors import InvalidInput
from slotwise.jobs.format.shell import fill_script

LITERAL, WORD = "%%ops.a.results.x%%", "PLAIN"
TEXT = "a  b; echo 1 $(echo 2) `echo 3` ' \" \\\\ \\' $0 ${0} ) }\necho 4 #."
EXAMPLES = [b"\0\0", b"\1\0\3\0\4\1\0", b"\6\0\3\2\0\0\0", b"\4\1\2", b"\7\0\1\0\0"]


def escaped(text, special):
    return re.sub(f"[{re.escape(special)}]", r"\\\g<0>", text)


class Grammar:
    """The first rule of each kind ends the recursion, and is picked once the input has run out."""

    def __init__(self, data):
        self.choices, self.documents = iter(data[:24]), 0

    def pick(self, *rules):
        rule = rules[next(self.choices, 0) % len(rules)]
        return rule() if callable(rule) else rule

    def script(self):
        return self.pick(
            lambda: f"printf %s {self.word()}",
            lambda: self.script() + self.pick("\n", "\n# it's @ (\n", "\n\n") + self.script(),
            lambda: f"( {self.script()}\n)",
            lambda: f"case a in {self.pick('a', '(a', 'b|a')}) {self.script()}\n;; esac",
            lambda: self.document("cat", self.pick("", "'"), self.expanding()),
            lambda: f"if true; then {self.script()}\nfi",
            lambda: f"{self.shell()} -c {self.quoted(self.script())}",
            lambda: self.fed("'", self.script()),
            lambda: self.fed("", escaped(self.script(), "$`\\")),
            lambda: f'v={self.word()}; printf %s "$v"',
            lambda: f"{{ {self.script()}\n}} | cat",
        )

    def shell(self):
        return self.pick("sh", "bash", "env A=1 bash -e", "A=$(echo) sh", "bash --norc", "'sh'")

    def quoted(self, script):
        return self.pick(shlex.quote(script), '"' + escaped(script, '$`"\\') + '"')

    def fed(self, quote, script):
        shell = self.shell() + self.pick("", " -", " -s a", " +e -o noglob", " 2>&1")
        if self.pick(False, True):
            return self.document("cat", quote, script, f" | {shell}{self.pick('', ' | cat', '; true')}")
        return self.document(shell, quote, script)

    def document(self, command, quote, body, rest=""):
        self.documents += 1
        end = f"END{self.documents}"
        return f"{command} <<{self.pick('', '-', ' ')}{quote}{end}{quote}{rest}\n{body}\n{end}"

    def word(self):
        return self.pick(
            "@",
            lambda: self.word() + self.word(),
            lambda: "'" + self.pick("@", '"@', "\\@", "$(@", "#@`") + "'",
            lambda: f'"{self.expanding()}"',
            lambda: self.pick("a#", "\\'", '\\"', "\\\\", "\\\n", "\\ #", "$((1<<2))", "${#u}", "''#"),
            lambda: f"${{u:-{self.word()}}}",
        )

    def expanding(self):
        """The inside of double quotes or of a here-document."""
        return self.pick(
            "@",
            lambda: self.expanding() + self.expanding(),
            lambda: f"$( {self.script()}\n)",
            lambda: "`" + escaped(self.script(), "`\\$") + "\n`",
            lambda: self.pick("'", "\\\\", "\\$", "\\`", " #", "(", ")", "\n", "$((1))"),
            lambda: self.pick("${u:-@}", '${u:-"@"}', "${u:-'@'}"),
        )


def run(shell, script, variables):
    env = {"PATH": "/usr/bin:/bin"} | variables
    done = subprocess.run([shell, "-c", script], env=env, stdin=subprocess.DEVNULL, capture_output=True)
    return done.stdout.decode(errors="replace"), done.stderr


def run_filled(shell, script):
    variables = {}
    return run(shell, fill_script(script.replace("@", LITERAL), lambda _: TEXT, variables), variables)


def check(data):
    grammar = Grammar(data)
    script, shell = grammar.script(), grammar.pick("sh", "bash")
    expected, complaint = run(shell, script.replace("@", WORD), {})
    if not complaint:
        with contextlib.suppress(InvalidInput):
            assert run_filled(shell, script) == (expected.replace(WORD, TEXT), b""), (shell, script)
