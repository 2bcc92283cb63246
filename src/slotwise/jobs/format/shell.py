"""Puts results into shell scripts as text, never as syntax.

A result goes into an environment variable, and the script gets a reference to it. The shell does not parse
what a variable expands to, so the quoting around the reference only decides how it is spelled.
"""

import re
import shlex
from collections.abc import Callable
from typing import Final

from slotwise import limits
from slotwise.errors import InvalidInput
from slotwise.jobs.format.literals import LITERAL
from slotwise.jobs.format.shell_syntax import HOLE, Place, places

VARIABLE_PREFIX: Final = "SLOTWISE_TEXT_"

# With the "?", a shell that did not inherit the variable, as under sudo, fails instead of seeing no text.
_REFERENCES = {"'": "'\"${%s?}\"'", "$'": "'\"${%s?}\"$'", '"': "${%s?}", "<<": "${%s?}"}
_AS_TEXT_WITHIN: dict[str, Callable[[str], str]] = {
    "'": lambda text: text.replace("'", "'\\''"),
    "$'": lambda text: re.sub(r"['\\]", r"\\\g<0>", text),
    '"': lambda text: re.sub(r'[$`"\\]', r"\\\g<0>", text),
    "<<": lambda text: re.sub(r"[$`\\]", r"\\\g<0>", text),
    "<<'": lambda text: text,
}
_WORD_END = re.compile(r"""['"]?(?:[\s;&|)]|\Z)""")


def fill_script(script: str, text_of: Callable[[str], str], variables: dict[str, str]) -> str:
    """Expands the script's literals, and adds to `variables` what it then needs in its environment."""
    results: list[tuple[str, str]] = []

    def cut_out(match: re.Match[str]) -> str:
        text = text_of(match[1])
        if not (match[1].startswith("ops.") and ".results." in match[1]):
            return text
        if HOLE in text:
            raise InvalidInput(f"{match[0]} has a NUL character, which no command can take")
        results.append((match[0], text))
        return HOLE

    outline = LITERAL.sub(cut_out, script)
    if outline.count(HOLE) != len(results):
        raise InvalidInput("a command cannot have a NUL character in it")
    if not results:
        return outline
    if len(results) > limits.RESULTS_PER_SCRIPT:
        raise InvalidInput(
            f"the script reads {len(results)} results, and the limit is {limits.RESULTS_PER_SCRIPT}"
        )
    pieces = outline.split(HOLE)
    filled, reread_chars = pieces[:1], 0
    for (literal, text), place, after in zip(results, places(outline), pieces[1:], strict=True):
        reread_chars += len(place.inner_script or "")
        if reread_chars > limits.NESTED_SCRIPT_CHARS:
            raise InvalidInput(
                "a nested shell's script is too long for so many results: it is read again for each, "
                f"and the limit is {limits.NESTED_SCRIPT_CHARS} characters in all; pass them in `env`"
            )
        if place.contexts[-1] not in ("'", "<<'"):
            filled[-1] = _disarmed(filled[-1], place.contexts.count("`"))
        spelled = _spell(place, after, literal, text, variables)
        if place.contexts[-1].startswith("<<"):
            _check_heredoc(place, "".join(filled), spelled, after, literal)
        filled += spelled, after
    return "".join(filled)


def _disarmed(before: str, backticks: int) -> str:
    """A backslash or a dollar sign just before a literal must not join with what takes its place."""
    if backslashes := len(before) - len(before.rstrip("\\")):
        # Each pair of backticks around them halves their number.
        return before + "\\" * (-backslashes % (2 << backticks))
    return before[:-1] + "\\$" if re.search(r"(?<!\\)\$\Z", before) else before


def _spell(
    place: Place, after: str, literal: str, text: str, variables: dict[str, str], depth: int = 0
) -> str:
    """What to write in the hole for the command to get `text`."""
    context, inner = place.contexts[-1], place.inner_script
    if place.is_arithmetic:
        # Bash evaluates the contents of a variable in arithmetic, command substitutions included.
        if not re.fullmatch(r"\s*-?[0-9]+\s*", text):
            raise InvalidInput(f"{literal} is used in shell arithmetic, but is not a whole number")
        spelled = text.strip()
    elif inner is not None and (inner or not _WORD_END.match(after)):
        # The reference has to pass through this shell unexpanded, or the next would parse the text.
        if depth == limits.NESTED_SHELLS:
            raise InvalidInput(f"{literal} is inside more than {limits.NESTED_SHELLS} nested shells")
        *_, inner_place = places(inner + HOLE + after.partition("\n")[0])
        spelled = _spell(inner_place, after, literal, text, variables, depth + 1)
        if inner_place.contexts[-1].startswith("<<"):
            _check_heredoc(inner_place, inner, spelled, "", literal)
        spelled = _AS_TEXT_WITHIN.get(context, shlex.quote)(spelled)
    elif context == "<<'":
        spelled = text  # Nothing expands in such a here-document.
    else:
        name = f"{VARIABLE_PREFIX}{len(variables) + 1}"
        variables[name] = text
        if context == "$'" and "\\" not in after.partition("'")[0]:
            context = "'"  # To a shell without $'...', reopening it would add a dollar sign.
        spelled = _REFERENCES.get(context, '"${%s?}"') % name
    for _ in range(place.contexts.count("`")):
        spelled = re.sub(r"[`\\]", r"\\\g<0>", spelled)
    return spelled


def _check_heredoc(place: Place, before: str, spelled: str, after: str, literal: str) -> None:
    lines = (before.rpartition("\n")[2] + spelled + after.partition("\n")[0]).split("\n")
    if place.delimiter in (line.lstrip("\t") for line in lines):
        raise InvalidInput(f"{literal} has a line that would end the here-document around it")
