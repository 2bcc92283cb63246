"""The logs and stats of ops and runners: rings bounded in bytes, kept in LMDB."""

from slotwise.telemetry.service import Telemetry
from slotwise.telemetry.types import LogEntry, LogPage, LogType, Sample, Stat, Stream
from slotwise.telemetry.writer import Writer

__all__ = ["LogEntry", "LogPage", "LogType", "Sample", "Stat", "Stream", "Telemetry", "Writer"]
