"""Child supervision, shared by runners and ops."""

from slotwise.processes.child import Child, OnOutput, Stream, describe_exit, spawn
from slotwise.processes.stats import TreeStats
from slotwise.processes.stopping import end_survivor
from slotwise.processes.tree import Identity

__all__ = ["Child", "Identity", "OnOutput", "Stream", "TreeStats", "describe_exit", "end_survivor", "spawn"]
