"""The scheduler as programs use it: group commit, timers and waiters around the native core."""
