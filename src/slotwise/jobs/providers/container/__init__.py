"""Runs ops in containers, through the Engine API that Docker and Podman share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotwise.jobs.providers.container.provider import ContainerProvider

__all__ = ["ContainerProvider"]


def __getattr__(name: str) -> Any:
    """Validation imports `fetchable` from this package, and should not pay for aiohttp."""
    if name != "ContainerProvider":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from slotwise.jobs.providers.container.provider import ContainerProvider

    return ContainerProvider
