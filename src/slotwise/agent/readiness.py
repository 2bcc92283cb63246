"""Whether a worker is joined, as a file that a probe in another process can read."""

import contextlib
import os
import time
from pathlib import Path


class Readiness:
    """The file's time of modification lies in the future for as long as the worker counts as joined."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "joined"

    def hold_for(self, seconds: float) -> None:
        until_s = time.time() + seconds if seconds else 0
        with contextlib.suppress(OSError):
            os.close(os.open(self._path, os.O_CREAT, 0o600))
            os.utime(self._path, (until_s, until_s))

    @property
    def is_joined(self) -> bool:
        try:
            return self._path.stat().st_mtime > time.time()
        except OSError:
            return False
