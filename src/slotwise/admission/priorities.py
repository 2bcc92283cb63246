"""A priority as people write it in a header, a grant, a job or a flag: a class by name, or a base score."""

from typing import Final, Literal, cast

from slotwise.admission.types import Priority, Score
from slotwise.core.caller import BATCH_BASE
from slotwise.errors import InvalidInput

PriorityName = Literal["interactive", "verification", "batch"]
NamedPriority = PriorityName | Score

_CLASSES: Final[dict[str, Priority]] = {
    "interactive": {"interactive": True},
    "verification": {"verification": True},
    "batch": {"base": BATCH_BASE},
}


def parse_priority(text: str, what: str = "a priority") -> NamedPriority:
    name = text.strip().lower()
    if name in _CLASSES:
        return cast(PriorityName, name)
    try:
        return 0 if name == "plain" else int(name)
    except ValueError:
        choices = "interactive, verification, plain, batch or an integer"
        raise InvalidInput(f"{what} is {choices}, not {text[:40]!r}") from None


def priority_of(named: str | int) -> Priority:
    """The `priority` of a request."""
    return {"base": named} if isinstance(named, int) else _CLASSES[named]
