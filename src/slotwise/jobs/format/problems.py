"""What is wrong with a definition, and where."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

from slotwise import limits
from slotwise.errors import InvalidInput

SHOWN_CHARS: Final = 60

Path = tuple[str | int, ...]
_BARE_KEY = re.compile(r"[\w$-]+")


@dataclass(frozen=True, slots=True)
class Problem:
    path: Path
    message: str
    line: int | None = None

    def __str__(self) -> str:
        places = [f"line {self.line}" if self.line else "", format_path(self.path)]
        return ": ".join([*filter(None, places), self.message])

    def to_wire(self) -> dict[str, Any]:
        return {"path": format_path(self.path), "line": self.line, "message": self.message}


class InvalidDefinition(InvalidInput):
    """A definition that cannot run. `problems` has every reason."""

    code = "invalid_definition"

    def __init__(self, name: str, problems: Sequence[Problem], warnings: Sequence[Problem] = ()) -> None:
        self.problems, self.warnings = list(problems), list(warnings)
        lines = [f"{name} has {len(problems)} problem{'s' * (len(problems) != 1)}:"]
        lines += [f"  {problem}" for problem in problems[: limits.LISTED_PROBLEMS]]
        if len(problems) > limits.LISTED_PROBLEMS:
            lines.append(f"  and {len(problems) - limits.LISTED_PROBLEMS} more")
        super().__init__("\n".join(lines))

    def to_wire(self) -> dict[str, Any]:
        wire = super().to_wire()
        wire["error"]["problems"] = [problem.to_wire() for problem in self.problems[: limits.LISTED_PROBLEMS]]
        return wire


def format_path(path: Path) -> str:
    steps = (
        f".{step}" if isinstance(step, str) and _BARE_KEY.fullmatch(step) else f"[{show(step)}]"
        for step in path
    )
    return "".join(steps).removeprefix(".")


def show(value: object) -> str:
    """A user's value for a message: short, and with nothing in it that a terminal would act on."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, str):
        text = value if len(value) <= SHOWN_CHARS else value[:SHOWN_CHARS] + "…"
        return json.dumps(text, ensure_ascii=not text.isprintable())
    if value is None or isinstance(value, int | float):
        return json.dumps(value)[:SHOWN_CHARS]
    return f"a {type(value).__name__}"
