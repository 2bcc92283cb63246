"""Storage in LMDB: the scheduler's log, and environments for the other parts."""
