"""Prints what is at a URL. It needs no retries: the job starts it only once the service is healthy."""

import sys
from urllib.request import urlopen

with urlopen(sys.argv[1]) as reply:
    print("received:", reply.read().decode().strip())
