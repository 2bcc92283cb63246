from collections.abc import Iterable
from typing import Final, final

BATCH_BASE: Final = -86_400

@final
class Caller:
    tenant_id: Final[str]
    """Empty for callers without a grant, who form a tenant of their own."""
    subject: Final[str]
    """`kind:id` of the grant's subject, or empty."""
    owner_id: Final[str]
    """If set, it overrides the `owner_id` of every command."""
    grant_id: Final[str]
    admin: Final[bool]
    """May act on every request of its tenant."""
    operator: Final[bool]
    """May see every tenant, and change resources."""
    resources: Final[tuple[str, ...] | None]
    """The resources covered, each exactly or as a prefix on a `/` boundary. None is all of them."""
    default_priority: Final[str | int | None]
    """`interactive`, `verification`, `batch` or a base, for requests that name no priority."""
    max_priority: Final[str | int | None]
    """The same kinds of value. It bounds the whole score before aging."""
    def __init__(
        self,
        tenant_id: str = "",
        subject: str = "",
        owner_id: str = "",
        grant_id: str = "",
        admin: bool = False,
        operator: bool = False,
        resources: Iterable[str] | None = None,
        default_priority: str | int | None = None,
        max_priority: str | int | None = None,
    ) -> None: ...
    def covers(self, resource_id: str) -> bool: ...

ANONYMOUS: Final[Caller]
"""An HTTP caller without a grant."""
EMBEDDED: Final[Caller]
"""A program that opened the data directory itself, and so could write anything to it."""
