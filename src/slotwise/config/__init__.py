"""The configuration: flags over the environment over a TOML file."""
