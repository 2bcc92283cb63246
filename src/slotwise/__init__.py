"""Admission control for local inference."""

__version__ = "0.1.0"
