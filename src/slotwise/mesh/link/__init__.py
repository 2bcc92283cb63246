"""The one connection between a worker and its server, and what they say over it."""
