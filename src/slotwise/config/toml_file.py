"""A TOML file's values, and the line on which each key stands."""

import re
import tomllib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Final, Self

from slotwise import limits
from slotwise.documents import read_text
from slotwise.errors import InvalidInput

KeyPath = tuple[str, ...]

_KEY: Final = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_DOTTED: Final = rf"{_KEY}(?:[ \t]*\.[ \t]*{_KEY})*"
_STATEMENT: Final = re.compile(rf"^[ \t]*(?:\[\[?[ \t]*({_DOTTED})[ \t]*\]|({_DOTTED})[ \t]*=)", re.MULTILINE)
_POSITION: Final = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)
# The first of these that matches a line that does not parse is most likely what is wrong with it.
_HINTS: Final = (
    ("[\u2018\u2019\u201c\u201d\u201e]", "replace the curly quotes with straight ones"),
    ("[\u00a0\u2000-\u200d\u202f\u3000\ufeff]", "retype the line: it has a no-break or invisible space"),
    (r'=\s*"[^"]*\\', "a backslash starts an escape in double quotes, so use single quotes"),
    (
        r"(?i)=\s*(?!(?-i:true|false))(?:true|false|yes|no|on|off)\s*(?:#|$)",
        "write true or false, in lower case",
    ),
    (r'^[^"]*(?:"[^"]*"[^"]*)*"[^"]*$', "a quote is not closed"),
    (r"=\s*[{][^}]*$", "a table in {braces} must fit on one line"),
    (r",\s*[}]|=[^\[{]*,\s*$", "remove the last comma"),
    ("^```", "remove the ``` lines that came with the example"),
    (r"^\s*(?://|;)", "start a comment with #"),
    (r"^\s*(?:[{]|[\w-]+\s*:)", "this is a TOML file, so write `key = value` under a `[table]`"),
    (
        r"^\s*\[(?!\s*[A-Za-z0-9_.-]+\s*\])[^\]\"']+\]",
        'put such a name in quotes, like [models."org/name:tag"]',
    ),
    (r"=\s*(?!true\b|false\b)[^\s\"'\[{#]*[A-Za-z/~]", 'put text in quotes, like "5m"'),
    (r"=\s*(?:0\d|\d+\.\d+\.)", 'put text in quotes, like "007" or "127.0.0.1"'),
)


class Float(float):
    """Where text is expected, `1.10` stays as it was written."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path, limits.CONFIG_FILE_BYTES)
        try:
            self.values: dict[str, Any] = tomllib.loads(self._text, parse_float=Float)
        except tomllib.TOMLDecodeError as error:
            raise self._syntax_error(str(error)) from None
        except (RecursionError, ValueError):
            raise InvalidInput(
                f"{path}: a value is nested too deep or is too long", code="bad_config"
            ) from None

    def place(self, key: KeyPath) -> str:
        """Where `key` is set or, if it has no line of its own, where the table that holds it is."""
        while key and key not in self._lines:
            key = key[:-1]
        return f"{self.path}, line {self._lines[key]}" if key else str(self.path)

    @cached_property
    def _lines(self) -> dict[KeyPath, int]:
        lines: dict[KeyPath, int] = {}
        for key, line in self._statements():
            for length in range(1, len(key) + 1):
                lines.setdefault(key[:length], line)
        return lines

    def _statements(self) -> Iterator[tuple[KeyPath, int]]:
        table: KeyPath = ()
        for number, line in enumerate(self._text.split("\n"), 1):
            if (match := _STATEMENT.match(line)) and match[1]:
                yield (table := _split(match[1])), number
            elif match:
                yield table + _split(match[2]), number

    def _syntax_error(self, message: str) -> InvalidInput:
        lines = self._text.rstrip("\n").split("\n")
        position = _POSITION.fullmatch(message)
        number = min(int(position[2]), len(lines)) if position and position[2] else len(lines)
        cause = position[1] if position else message
        if cause.startswith(("Cannot overwrite", "Cannot declare")):
            cause = "this is already set further up; keep one of the two"
        elif cause == "Unclosed array":
            cause = "a comma or a ] is missing here or on the line above"
        elif hint := next((hint for slip, hint in _HINTS if re.search(slip, lines[number - 1][:500])), None):
            cause += f"; {hint}"
        return InvalidInput(f"{self.path}, line {number}: not valid TOML: {cause}", code="bad_config")


def _split(dotted: str) -> KeyPath:
    return tuple(part[1:-1] if part[0] in "\"'" else part for part in re.findall(_KEY, dotted))
