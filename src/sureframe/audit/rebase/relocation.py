"""Says where a file is, once the folder, archive or URL prefix that held it has moved."""

from __future__ import annotations

import os
from urllib.parse import unquote

from sureframe.manifests.rows import locate
from sureframe.storage.keys.redaction import HIDDEN, redact
from sureframe.storage.sources import is_url, key_of


class Relocation:
    """``old`` and ``new`` are paths or URLs. The query of a new URL may sign it, so locations may hold secrets."""

    def __init__(self, old: str, new: str) -> None:
        if not old or not new:
            raise ValueError("an empty name is not allowed: give a folder, a file or a URL")
        # The old place may be given as the ledger has it, and a key's key is another.
        old_key = _normal(old)
        if HIDDEN not in old:
            old_key = redact(old_key)
        self.old = _without_query(old_key)
        self._new = _normal(new)
        self.new = _without_query(redact(self._new))

    def is_old(self, key: str) -> bool:
        return self.location(key) is not None

    def location(self, key: str) -> str | None:
        """The new path or URL of what had this key, or None if that has not moved."""
        # If the dataset moved into a folder of its own, what is there already stays.
        is_nested = self.old != self.new and _split(self.new, self.old) is not None
        parts = _split(key, self.old)
        if parts is None or (is_nested and _split(key, self.new)):
            return None
        member, rest = parts
        if _is_http(self.old) and (f"={HIDDEN}" in rest or not _is_http(self._new)):
            rest = rest.partition("?")[0]  # A signature is not stored, and means nothing at the new place.
        name = rest.lstrip("/")
        if not name or (name.startswith("?") and _is_http(self.old)):
            return member + self._new + name
        if _is_http(self.old) and not _is_http(self._new) and not os.path.lexists(f"{self._new}/{name}"):
            name = unquote(name)
        if is_url(self._new):
            return member + locate(self._new, name)
        return member + os.path.join(self._new, name)


def _normal(name: str) -> str:
    if not is_url(name) or name.startswith("file://"):
        return key_of(os.path.expanduser(name))
    if _is_http(name) and "?" in name:  # A slash at its end belongs to the query.
        return name
    return name.rstrip("/")


def _is_http(name: str) -> bool:
    return name.rpartition("::")[2].lower().startswith(("http://", "https://"))


def _without_query(name: str) -> str:
    if _is_http(name):
        return name.partition("?")[0].rstrip("/")
    return name


def _split(key: str, place: str) -> tuple[str, str] | None:
    """What comes before and after ``place`` in a key. Before it may be a member's name, as in ``tar://a.mp4::``."""
    place = place.rstrip("/")
    start = 0
    while True:
        rest = key[start + len(place) :]
        # /data/a holds /data/a/1.mp4, but not /data/ab/1.mp4.
        if key.startswith(place, start) and (rest[:1] in ("", "/") or (rest[0] == "?" and _is_http(place))):
            return key[:start], rest
        separator = key.find("::", start)
        if separator < 0 or not is_url(key):
            return None
        start = separator + 2
