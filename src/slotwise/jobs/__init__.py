"""DAGs of containers, processes and model calls."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotwise.jobs.job import Job
    from slotwise.jobs.problems import InvalidDefinition
    from slotwise.jobs.service import JobService
    from slotwise.jobs.settings import JobSettings

__all__ = ["InvalidDefinition", "Job", "JobService", "JobSettings"]

_MODULES = {"InvalidDefinition": "problems", "Job": "job", "JobService": "service", "JobSettings": "settings"}


def __getattr__(name: str) -> Any:
    """Reading the configuration or validating a file should not pay for the engine."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
