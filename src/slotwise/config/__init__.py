"""The configuration: flags over the environment over a TOML file."""

from slotwise.config.loading import Sources, load
from slotwise.config.settings import Config, ServerSettings

__all__ = ["Config", "ServerSettings", "Sources", "load"]
