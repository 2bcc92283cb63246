"""The scheduler as programs use it: group commit, timers and waiters around the native core."""

from slotwise.admission.scheduler import AsyncScheduler, Scheduler

__all__ = ["AsyncScheduler", "Scheduler"]
