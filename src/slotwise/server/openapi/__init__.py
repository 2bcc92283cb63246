"""The description of the HTTP API: one module of operations for each part, and `document`, which joins them.

A type that is declared here describes a route that has none of its own. The tests hold each to its route.
"""
