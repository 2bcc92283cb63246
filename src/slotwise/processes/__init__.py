"""Child supervision, shared by runners and ops."""
