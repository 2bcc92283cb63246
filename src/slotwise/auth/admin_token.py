"""`admin.token`: the grant through which whoever can read the data directory administers the server."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

from slotwise.auth.authority import Authority
from slotwise.auth.grant import Subject, Terms
from slotwise.errors import Unauthenticated
from slotwise.files import write_whole
from slotwise.paths import ADMIN_TOKEN_FILE

LIFETIME_S: Final = 90 * 86_400
# Whatever was started under the old token, such as a job, has at least this long to finish.
REISSUE_BEFORE_MS: Final = 30 * 86_400_000


def ensure_admin_token(data_dir: Path, clock: Callable[[], float] = time.time) -> None:
    """Writes a new token unless the file has a good one, under the current key and far from expiry."""
    path = data_dir / ADMIN_TOKEN_FILE
    with Authority(data_dir, clock=clock) as authority:  # Its own, so that any thread can call this.
        if not _is_fresh(authority, path):
            terms = Terms(subject=Subject("human", "admin"), capabilities=("admin",), ttl_seconds=LIFETIME_S)
            write_whole(path, f"{authority.issue(terms, root=True).token}\n".encode(), private=True)


def _is_fresh(authority: Authority, path: Path) -> bool:
    try:
        grant = authority.verify(path.read_text("ascii").strip())
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
    except (OSError, UnicodeDecodeError, Unauthenticated):
        return False
    left_ms = grant.expires_at_ms - authority.now_ms()
    return grant.root and grant.key_id == authority.current_key_id() and left_ms > REISSUE_BEFORE_MS
