"""Puts results into shell scripts as text, never as syntax.

A result goes into an environment variable, and the script gets a reference to it. The shell does not parse
what a variable expands to, so the quoting that is tracked here only decides how the reference is spelled.
"""

import re
from collections.abc import Callable, Sequence
from posixpath import basename
from typing import Any, Final

from slotwise.errors import InvalidInput
from slotwise.jobs.literals import LITERAL

VARIABLE_PREFIX: Final = "SLOTWISE_TEXT_"

_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"))
_HOLE = "\0"
_HEREDOC = re.compile(r"""<<-?[ \t]*((?:'[^'\n]*'|"[^"\n]*"|\\.|[^\s;&|<>()'"\\])+)""")
_CLOSERS = {"'": "'", '"': '"', "`": "`", "$(": ")", "(": ")", "$((": "))", "((": "))", "#": "\n"}
_UNQUOTED_OPENERS = ("$((", "((", "$(", "(", "'", '"', "`", "#")
_OPENERS_WITHIN = {
    "'": (),
    "#": (),
    "<<'": (),
    '"': ("$((", "$(", "`"),
    "<<": ("$((", "$(", "`"),
    "$((": ("$((", "$(", "("),
    "((": ("$((", "$(", "("),
}
_REFERENCES = {"'": "'\"${%s}\"'", '"': "${%s}", "<<": "${%s}"}


def script_index(argv: Sequence[Any]) -> int | None:
    """Where the script is in a command such as `["env", "bash", "-e", "-c", SCRIPT]`."""
    in_shell = takes_script = False
    for index, word in enumerate(argv):
        if not isinstance(word, str):
            continue
        if in_shell and re.fullmatch(r"[-+][-\w]*", word):
            takes_script |= re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word) is not None
        elif takes_script and not re.fullmatch(r"[-+][a-z]*[oO]", str(argv[index - 1])):
            return index
        else:
            in_shell |= basename(word) in _SHELLS
    return None


def fill_script(script: str, text_of: Callable[[str], str], variables: dict[str, str]) -> str:
    """Expands the script's literals, and adds to `variables` what it then needs in its environment."""
    results: list[tuple[str, str]] = []

    def cut_out(match: re.Match[str]) -> str:
        text = text_of(match[1])
        if not (match[1].startswith("ops.") and ".results." in match[1]):
            return text
        results.append((match[0], text))
        return _HOLE

    outline = LITERAL.sub(cut_out, script)
    if outline.count(_HOLE) != len(results):
        raise InvalidInput("a command cannot have a NUL character in it")
    pieces = outline.split(_HOLE)
    filled = pieces[:1]
    for (literal, text), (contexts, delimiter), after in zip(
        results, _holes(outline), pieces[1:], strict=True
    ):
        if contexts[-1] == "<<'":
            # Nothing expands in such a here-document, and only its delimiter can end it.
            around = "".join(filled).rpartition("\n")[2] + text + after.partition("\n")[0]
            if delimiter in (line.lstrip("\t") for line in around.split("\n")):
                raise InvalidInput(f"{literal} has a line that would end the here-document around it")
            filled += text, after
        elif "$((" in contexts or "((" in contexts:
            # Bash evaluates the contents of a variable in arithmetic, command substitutions included.
            if not re.fullmatch(r"\s*-?[0-9]+\s*", text):
                raise InvalidInput(f"{literal} is used in shell arithmetic, but is not a whole number")
            filled += text, after
        else:
            name = f"{VARIABLE_PREFIX}{len(variables) + 1}"
            variables[name] = text
            if contexts[-1] != "'" and (len(filled[-1]) - len(filled[-1].rstrip("\\"))) % 2:
                filled.append("\\")  # The backslash before the literal must not escape the reference.
            elif contexts[-1] != "'" and re.search(r"(?<!\\)\$$", filled[-1]):
                filled[-1] = filled[-1][:-1] + "\\$"
            filled += _REFERENCES.get(contexts[-1], '"${%s}"') % name, after
    return "".join(filled)


def _holes(script: str) -> list[tuple[tuple[str, ...], str]]:
    """For each hole: the constructs open around it, outermost first, and its here-document's delimiter."""
    holes = []
    contexts = [""]
    heredocs: list[str] = []
    delimiter = ""
    at = 0
    while at < len(script):
        char, context = script[at], contexts[-1]
        step = 1
        if char == _HOLE:
            holes.append((tuple(contexts), delimiter))
        elif char == "\\" and context not in ("'", "#", "<<'"):
            step = 1 if script.startswith(_HOLE, at + 1) else 2
        elif char == "\n" and context.startswith("<<"):
            if (line := script[at + 1 :].partition("\n")[0]).lstrip("\t") == delimiter:
                contexts.pop()
                step += len(line)
        elif context in _CLOSERS and script.startswith(_CLOSERS[context], at):
            step = 0 if contexts.pop() == "#" else len(_CLOSERS[context])
        elif char == "\n" and heredocs and context not in _OPENERS_WITHIN:
            word = heredocs.pop(0)
            delimiter = re.sub(r"""['"\\]""", "", word)
            contexts.append("<<" if delimiter == word else "<<'")
            step = 0
        elif script.startswith("<<<", at):
            step = 3
        elif context not in _OPENERS_WITHIN and (heredoc := _HEREDOC.match(script, at)):
            if _HOLE in heredoc[1]:
                raise InvalidInput("a result cannot be the delimiter of a here-document")
            heredocs.append(heredoc[1])
            step = len(heredoc[0])
        elif char != "#" or at == 0 or script[at - 1] in " \t\n;&|(":
            for opener in _OPENERS_WITHIN.get(context, _UNQUOTED_OPENERS):
                if script.startswith(opener, at):
                    contexts.append(opener)
                    step = len(opener)
                    break
        at += step
    return holes
