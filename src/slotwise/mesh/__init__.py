"""Other machines as workers: their registry and pools, and the agent that joins one."""
