"""One provider for each way of running an op."""
