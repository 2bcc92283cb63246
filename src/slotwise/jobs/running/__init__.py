"""Carries out what the engine decides, on the providers, and reports back to it."""
