"""Starts, loads, watches and evicts the processes that run models."""
