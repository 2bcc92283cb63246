#!/usr/bin/python3 -IS
"""The image's health check, for a server on any port, with or without TLS, and for a worker."""

import json
import os
import sys
import urllib.request
from pathlib import Path

address = Path(os.environ["SLOTWISE_DATA_DIR"], "server.json")
if not address.exists():
    os.execvp("slotwise", ["slotwise", "worker", "join", "--check"])

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
try:
    direct.open(json.loads(address.read_bytes())["url"] + "/health", timeout=5).close()
except OSError as error:
    sys.exit(f"the server is not answering: {error}")
