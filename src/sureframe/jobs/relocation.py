"""Says where a file is, once the folder, archive or URL prefix that held it has moved."""

from __future__ import annotations

import os
from urllib.parse import unquote

from sureframe.manifests.rows import locate
from sureframe.storage.redaction import HIDDEN, redact
from sureframe.storage.sources import is_url, key_of


class Relocation:
    """``old`` and ``new`` are paths or URLs. The query of a new URL may sign it, so locations may hold secrets."""

    def __init__(self, old: str, new: str) -> None:
        if not old or not new:
            raise ValueError("an empty name is not allowed: give a folder, a file or a URL")
        # The old place may be given as the ledger has it, and a key's key is another.
        self.old = _without_query(_normal(old) if HIDDEN in old else redact(_normal(old)))
        self._new = _normal(new)
        self.new = _without_query(redact(self._new))

    def is_old(self, key: str) -> bool:
        return self.location(key) is not None

    def location(self, key: str) -> str | None:
        """The new path or URL of what had this key, or None if that has not moved."""
        # If the dataset moved into a folder of its own, what is there already stays.
        is_nested = self.old != self.new and _split(self.new, self.old) is not None
        if (parts := _split(key, self.old)) is None or (is_nested and _split(key, self.new)):
            return None
        member, rest = parts
        if _is_http(self.old) and (f"={HIDDEN}" in rest or not _is_http(self._new)):
            rest = rest.partition("?")[0]  # A signature is not stored, and means nothing at the new place.
        if not (name := rest.lstrip("/")) or (name.startswith("?") and _is_http(self.old)):
            return member + self._new + name
        if _is_http(self.old) and not _is_http(self._new) and not os.path.lexists(f"{self._new}/{name}"):
            name = unquote(name)
        return member + (locate(self._new, name) if is_url(self._new) else os.path.join(self._new, name))


def _normal(name: str) -> str:
    if is_url(name) and not name.startswith("file://"):
        return name if _is_http(name) and "?" in name else name.rstrip("/")
    return key_of(os.path.expanduser(name))


def _is_http(name: str) -> bool:
    return name.rpartition("::")[2].lower().startswith(("http://", "https://"))


def _without_query(name: str) -> str:
    return name.partition("?")[0].rstrip("/") if _is_http(name) else name


def _split(key: str, place: str) -> tuple[str, str] | None:
    """What comes before and after ``place`` in a key. Before it may be a member's name, as in ``tar://a.mp4::``."""
    place, start = place.rstrip("/"), 0
    while True:
        rest = key[start + len(place) :]
        # /data/a holds /data/a/1.mp4, but not /data/ab/1.mp4.
        if key.startswith(place, start) and (rest[:1] in ("", "/") or (rest[0] == "?" and _is_http(place))):
            return key[:start], rest
        if not is_url(key) or (start := key.find("::", start) + 2) < 2:
            return None
