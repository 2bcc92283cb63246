"""DAGs of containers, processes and model calls."""
