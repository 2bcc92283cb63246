"""Grants: signed statements of who may do what."""
