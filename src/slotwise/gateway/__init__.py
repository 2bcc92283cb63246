"""The inference APIs. Every call takes one path: a ticket, a lease, a runner, and OpenAI-shaped chunks."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotwise.gateway.service import Gateway

__all__ = ["Gateway"]


def __getattr__(name: str) -> Any:
    # Reading the configuration imports `gateway.settings`, and must not pay for the rest.
    if name == "Gateway":
        from slotwise.gateway.service import Gateway

        return Gateway
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
