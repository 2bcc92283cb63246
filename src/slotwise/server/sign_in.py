"""The link that signs in to the dashboard."""

from typing import Final

from slotwise.auth.grant import Subject, Terms

TERMS: Final = Terms(subject=Subject("human", "dashboard"), capabilities=("admin",), ttl_seconds=3_600)
"""A grant of its own, and a short one: a link ends up in a browser's history."""


def link(url: str, token: str) -> str:
    # A browser keeps the fragment to itself: no proxy or access log sees it.
    return f"{url}/#grant={token}"
