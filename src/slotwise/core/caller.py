"""Who is calling, as far as the scheduler needs to know."""

from dataclasses import dataclass
from typing import Final

BATCH_BASE: Final = -86_400
"""The base score of the `batch` class: a day of aging below everything else."""


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    """The identity and the bounds under which a command runs. A grant has one; see `Grant.caller`."""

    tenant_id: str = ""
    """Empty for callers without a grant, who form a tenant of their own."""
    subject: str = ""
    """`kind:id` of the grant's subject, or empty."""
    owner_id: str = ""
    """If set, it overrides the `owner_id` of every command."""
    grant_id: str = ""
    admin: bool = False
    """May act on every request of its tenant."""
    operator: bool = False
    """May see every tenant, and change resources."""
    resources: tuple[str, ...] | None = None
    """The resources covered, each exactly or as a prefix on a `/` boundary. None is all of them."""
    default_priority: str | int | None = None
    """`interactive`, `verification`, `batch` or a base, for requests that name no priority."""
    max_priority: str | int | None = None
    """The same kinds of value. It bounds the whole score before aging."""

    def covers(self, resource_id: str) -> bool:
        return self.resources is None or any(
            resource_id == scope or resource_id.startswith(scope.rstrip("/") + "/") for scope in self.resources
        )


ANONYMOUS: Final = Caller()
"""An HTTP caller without a grant."""

EMBEDDED: Final = Caller(operator=True)
"""A program that opened the data directory itself, and so could write anything to it."""
