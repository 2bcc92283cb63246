"""Admission control for local inference. Each name is imported when it is first used."""

import importlib
from typing import Any

__version__ = "0.1.0"

# `__init__.pyi` says the same for type checkers, and stubtest keeps the two alike.
_EXPORTS = {
    "admission.scheduler": "Scheduler AsyncScheduler",
    "admission.holding": "HeldLease AsyncHeldLease",
    "admission.types": "Admitted Explanation Lease Outcome Policy RecoveryReport Resource Status Usage",
    "client.admission": "Client AsyncClient",
    "errors": "SlotwiseError InvalidInput Unauthenticated Forbidden NotFound Conflict LeaseLost NotAdmitted"
    " TooLarge QueueFull RunnerError Unavailable StorageError",
    "runners.manager": "RunnerManager",
    "jobs.job": "Job",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

__all__ = sorted(_HOMES)  # noqa: PLE0605


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'slotwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"slotwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
