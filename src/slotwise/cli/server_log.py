"""The server's log on stderr: one record to a line, plain or JSON."""

import json
import logging
from datetime import UTC, datetime
from typing import Any, Final

import click

from slotwise.config.settings import ServerSettings
from slotwise.printable import printable
from slotwise.server.request_ids import current_request_id

_LINE_BREAKS: Final = str.maketrans({"\n": "\n    ", "\u2028": "\\u2028", "\u2029": "\\u2029"})


class PlainFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%Y-%m-%d %H:%M:%S"), record.levelname, super().format(record)]
        if request_id := _fields(record).get("request_id"):
            words.insert(2, f"[{request_id}]")
        # A message can quote what a client sent. Indenting keeps it from passing for a line of its own.
        return printable(" ".join(words), multiline=True).translate(_LINE_BREAKS)


class JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        # Unlike orjson, this writes ASCII only, and takes text that is not valid Unicode.
        return json.dumps(line, separators=(",", ":"))


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {"request_id": current_request_id(), **getattr(record, "fields", {})}
    return {name: value for name, value in fields.items() if value is not None}


class ServerLog:
    def __init__(self) -> None:
        self._handler = logging.StreamHandler()
        self._is_json = False
        logging.getLogger().addHandler(self._handler)
        logging.getLogger("slotwise.access").setLevel(logging.INFO)  # `access_log` alone decides on these.
        logging.captureWarnings(True)

    def configure(self, settings: ServerSettings) -> None:
        self._is_json = settings.log_format == "json"
        self._handler.setFormatter(JsonFormat() if self._is_json else PlainFormat())
        # Libraries stay at warnings: below that they quote URLs and headers.
        logging.getLogger("slotwise").setLevel(settings.log_level.upper())

    def announce(self, banner: str) -> None:
        """A collector of JSON lines gets only the banner's first line, and gets it as a record."""
        if self._is_json:
            logging.getLogger("slotwise.server").info("%s", banner.partition("\n")[0])
        else:
            click.echo(printable(banner, multiline=True))
