"""Keeps the credentials in URLs out of logs, errors and the ledger."""

from __future__ import annotations

import re
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)(?:[^/?#]*|[^/?#:@\[]+:(?!\d+/)[^?#@\s]*)@")  # A password may hold a slash.
_SECRET = re.compile(
    r"(?i)([?&;#][^=&;?#/\s]*(?:sig|token|secret|credential|pass|pwd|auth|key|policy|expires|session|jwt|hmac"
    r"|hdnts|accessid|x-amz-|x-goog-)[^=&;\s]*=)([^&;#\s'\"]*)"
)


def redact(url: str) -> str:
    """Drop the user and password, and blank the query values whose names suggest a secret."""
    return _SECRET.sub(r"\1***", _USER.sub("", url))


def scrub(text: str, url: str) -> str:
    """Remove from a library's message every secret that ``url`` holds."""
    secrets = [part for user in _USER.findall(url) for part in user[:-1].split(":")]
    secrets += [value for _, value in _SECRET.findall(url)]
    text = redact(text)
    for secret in sorted({form for s in secrets for form in (s, unquote(s)) if len(form) >= 4}, key=len)[
        ::-1
    ]:
        text = text.replace(secret, "***")
    return text
