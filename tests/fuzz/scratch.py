"""An input as a file, for the parsers that take a path."""

import contextlib
import os
from pathlib import Path


@contextlib.contextmanager
def file_of(data):
    with os.fdopen(os.memfd_create("input"), "wb", buffering=0) as file:
        file.write(data)
        yield Path(f"/proc/self/fd/{file.fileno()}")
