"""Starts, loads, watches and evicts the processes that run models.

Names are imported on first use, so that reading the settings does not load aiohttp.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotwise.runners.catalogue import Model as Model
    from slotwise.runners.client import Features as Features
    from slotwise.runners.client import RunnerClient as RunnerClient
    from slotwise.runners.client import RunnerReply as RunnerReply
    from slotwise.runners.demand import Demand as Demand
    from slotwise.runners.instance import RunnerInstance as RunnerInstance
    from slotwise.runners.instance import RunnerStatus as RunnerStatus
    from slotwise.runners.manager import RunnerManager as RunnerManager
    from slotwise.runners.pool import ModelPool as ModelPool
    from slotwise.runners.progress import Progress as Progress
    from slotwise.runners.reservation import Reservation as Reservation
    from slotwise.runners.settings import ModelSettings as ModelSettings
    from slotwise.runners.settings import RunnerSettings as RunnerSettings
    from slotwise.runners.system import SystemInfo as SystemInfo

_HOMES = {
    "Demand": "demand",
    "Features": "client",
    "Model": "catalogue",
    "ModelPool": "pool",
    "ModelSettings": "settings",
    "Progress": "progress",
    "Reservation": "reservation",
    "RunnerClient": "client",
    "RunnerInstance": "instance",
    "RunnerManager": "manager",
    "RunnerReply": "client",
    "RunnerSettings": "settings",
    "RunnerStatus": "instance",
    "SystemInfo": "system",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
