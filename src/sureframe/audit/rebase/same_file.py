"""Decides whether the file at a new place is the one that a verdict or a scan's row was about."""

from __future__ import annotations

import os
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from sureframe.errors import Reason, StorageError, SureframeError
from sureframe.ledger.content_hash import chunks_of, covers_all, has_hash
from sureframe.ledger.entry import Entry
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileVersion
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import is_reopenable, is_url, resolve

_SECOND = 10**9


class Match(StrEnum):
    SAME = "carried"
    DIFFERENT = "different"
    UNPROVEN = "unproven"
    """Nothing that was stored, and no original, shows that the file is the same."""
    ABSENT = "absent"
    UNREACHABLE = "unreachable"


def version_of_entry(entry: Entry) -> FileVersion | None:
    if entry.size is None:
        return None
    return FileVersion(entry.size, entry.mtime, entry.ctime)


class Recogniser:
    """A file is the same if all of its bytes show it, or if its mtime is unchanged and no byte says otherwise.

    With ``quick``, no file is compared with its original. Threads may share it.
    """

    def __init__(self, *, quick: bool, storage_options: Mapping[str, Any]) -> None:
        self._quick = quick
        self._storage_options = storage_options
        self._has_originals = True

    def match(self, entry: Entry, found: Source) -> Match:
        """May raise StorageError, which is about ``found``."""
        then = version_of_entry(entry)
        now = found.version()
        if then is None or then.size != now.size:
            return Match.DIFFERENT
        if then == now and now.ctime is not None:  # Only a folder above the file was renamed.
            return Match.SAME
        has_stored_hash = has_hash(found, now.size, entry.content_hash)
        if has_stored_hash is False:
            return Match.DIFFERENT
        if has_stored_hash and covers_all(str(entry.content_hash)):
            return Match.SAME
        if entry.fingerprint and found.fingerprint() != entry.fingerprint:
            return Match.DIFFERENT
        equals_original = self._equals_original(entry.source, then, found)
        if equals_original is not None:
            return Match.SAME if equals_original else Match.DIFFERENT
        # An archive's writer may give every member one date.
        is_member = is_url(found.key) and "::" in found.key
        if _is_same_time(then.mtime, now.mtime) and not is_member:
            return Match.SAME
        return Match.UNPROVEN

    def original(self, key: str) -> Source | None:
        """The source at its old place, if it is still there."""
        if not (self._has_originals and is_reopenable(key)):
            return None
        try:
            source = resolve(key, RetryPolicy(retries=0), self._storage_options)
            source.version()
        except SureframeError as error:
            if error.reason is Reason.UNREACHABLE and is_url(key.rpartition("::")[2]):
                self._has_originals = False  # A server that has been shut down would make every file wait.
            return None
        return source

    def _equals_original(self, key: str, then: FileVersion, found: Source) -> bool | None:
        """None if the original is gone or has changed."""
        if self._quick or key == found.key:
            return None
        original = self.original(key)
        if original is None:
            return None
        try:
            if os.path.isabs(key) and os.path.isabs(found.key) and os.path.samefile(key, found.key):
                return None
            if original.version() != then:
                return None
            pairs = zip(chunks_of(original, then.size), chunks_of(found, then.size), strict=True)
            return all(old == new for old, new in pairs)
        except (StorageError, OSError, ValueError):
            return None


def _is_same_time(then: int | str | None, now: int | str | None) -> bool:
    """Some tools and file systems keep only a time's whole seconds."""
    if then is None:
        return False
    return then == now or (isinstance(then, int) and then - then % _SECOND == now)
