"""Grants and their signing key."""

from typing import Annotated, Final, Literal

from msgspec import Struct

from slotwise import limits
from slotwise.auth.grant import Grant, Terms
from slotwise.server.openapi.operation import Operation, about, between
from slotwise.server.routes.grants import Rotation


class IssuedGrant(Grant, frozen=True, kw_only=True):
    token: Annotated[str, about("Shown only this once.")]


class StoredGrant(Grant, frozen=True, kw_only=True):
    state: Literal["pending", "active", "expired", "revoked", "retired"]
    revoked_at_ms: int | None


class Grants(Struct):
    grants: list[StoredGrant]
    next: Annotated[str | None, about("The `after` of the following page.")]


class SigningKey(Struct):
    key_id: str


OPERATIONS: Final = [
    Operation(
        "POST /v1/grants",
        "issue_grant",
        "Issue or delegate a grant",
        takes=Terms,
        gives=IssuedGrant,
        status=201,
    ),
    Operation(
        "GET /v1/grants",
        "list_grants",
        "List the grants",
        gives=Grants,
        query={"tenant_id": str, "after": str, "limit": Annotated[int, between(1, limits.GRANTS_PAGE)]},
    ),
    Operation(
        "POST /v1/grants/{grant_id}/revoke",
        "revoke_grant",
        "End a grant and those delegated from it",
        gives=StoredGrant,
    ),
    Operation(
        "POST /v1/grants/rotate",
        "rotate_key",
        "Sign with a new key from now on",
        takes=Rotation,
        body_is_optional=True,
        gives=SigningKey,
    ),
]
