"""Each module has `routes`, and may have `lifespan(parts)` and `reload(parts, config)`."""
