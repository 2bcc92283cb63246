"""AWS Signature Version 4, for S3 requests without a body."""

import hashlib
import hmac
from datetime import datetime
from typing import Final
from urllib.parse import quote

from yarl import URL

from slotwise.jobs.format.arguments import S3Keys

_ALGORITHM: Final = "AWS4-HMAC-SHA256"
_EMPTY_BODY: Final = hashlib.sha256().hexdigest()


def signed_headers(method: str, url: URL, keys: S3Keys, region: str, now: datetime) -> dict[str, str]:
    """`now` is in UTC, and the path of `url` is already encoded as S3 wants it."""
    moment = now.strftime("%Y%m%dT%H%M%SZ")
    headers = {
        "host": url.host_port_subcomponent or "",
        "x-amz-content-sha256": _EMPTY_BODY,
        "x-amz-date": moment,
    }
    names = ";".join(headers)
    query = "&".join(
        f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in sorted(url.query.items())
    )
    header_lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    request = "\n".join((method, url.raw_path, query, header_lines, names, _EMPTY_BODY))

    scope = (moment[:8], region, "s3", "aws4_request")
    statement = "\n".join((_ALGORITHM, moment, "/".join(scope), hashlib.sha256(request.encode()).hexdigest()))
    signature = f"AWS4{keys.secret_access_key}".encode()
    for part in (*scope, statement):
        signature = hmac.digest(signature, part.encode(), "sha256")
    credential = "/".join((keys.access_key_id, *scope))
    del headers["host"]  # The client sets it, and has to change it at a redirect.
    proof = f"Credential={credential},SignedHeaders={names},Signature={signature.hex()}"
    return headers | {"Authorization": f"{_ALGORITHM} {proof}"}
