"""Decides whether the file at a new place is the one that a verdict or a scan's row was about."""

from __future__ import annotations

import os
from dataclasses import replace
from enum import StrEnum

from sureframe.engine.settings import Settings
from sureframe.errors import Reason, StorageError, SureframeError
from sureframe.jobs.store import Record
from sureframe.quarantine.content_hash import chunks_of, content_hash, covers_all, has_hash
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileVersion
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, is_reopenable, is_url, resolve

_FINGERPRINTED_BYTES = 32 << 10
_SECOND = 10**9


class Match(StrEnum):
    SAME = "carried"
    DIFFERENT = "different"
    UNPROVEN = "unproven"
    """Nothing that was stored, and no original, shows that the file is the same."""
    ABSENT = "absent"
    UNREACHABLE = "unreachable"


def hash_of(source: SourceLike, size: int | None, settings: Settings) -> Record:
    """The field of a scan's row by which its file is recognised. It is left out if storage fails."""
    found = resolve(source, replace(settings.retry_policy, retries=0), settings.storage_options)
    try:
        return {"content_hash": hashed} if size and (hashed := content_hash(found, size)) else {}
    except StorageError:
        return {}


def version_in(record: Record) -> FileVersion | None:
    size = record.get("size")
    return FileVersion(size, record.get("mtime"), record.get("ctime")) if isinstance(size, int) else None


class Recogniser:
    """With ``quick``, a large file is not compared with its original if its hash matches. Threads may share it.

    ``keeps_times`` says that the move or copy left mtimes as they were, so that another one shows a change.
    """

    def __init__(self, *, quick: bool, keeps_times: bool) -> None:
        self._quick, self._keeps_times, self._has_originals = quick, keeps_times, True

    def match(self, record: Record, found: Source) -> Match:
        """The strongest evidence at hand decides. May raise StorageError, which is about ``found``."""
        then, now = version_in(record), found.version()
        if then is None or then.size != now.size:
            return Match.DIFFERENT
        if then == now and now.ctime is not None:  # Only a folder above the file was renamed.
            return Match.SAME
        stored, fingerprint = record.get("content_hash"), record.get("fingerprint")
        if (is_hashed := has_hash(found, now.size, stored)) is False:
            return Match.DIFFERENT
        if is_hashed and (self._quick or covers_all(str(stored))):
            return Match.SAME
        if fingerprint and found.fingerprint() != fingerprint:
            return Match.DIFFERENT
        if now.size <= (_FINGERPRINTED_BYTES if fingerprint else 0):
            return Match.SAME
        if (is_equal := self._equals_original(record["source"], then, found)) is not None:
            return Match.SAME if is_equal else Match.DIFFERENT
        # An archive's writer may give every member one date.
        is_dated = is_same_time(then.mtime, now.mtime) and (
            fingerprint or now.ctime is None or not is_url(found.key)
        )
        is_told_by_ends = fingerprint and record.get("reason") == Reason.NOT_VIDEO
        if is_dated or is_told_by_ends:
            return Match.SAME
        # The hash covers only part of the file, so it counts only where nothing hints at a change.
        original = self.original(record["source"]) if record["source"] != found.key else None
        is_doubtful = self._keeps_times or original is not None or record.get("status") == "quarantined"
        return Match.SAME if is_hashed and not is_doubtful else Match.UNPROVEN

    def original(self, key: str) -> Source | None:
        """The source at its old place, if it is still there."""
        if not (self._has_originals and is_reopenable(key)):
            return None
        try:
            (source := resolve(key, RetryPolicy(retries=0))).version()
        except SureframeError as error:
            # A server that has been shut down would make every file wait.
            self._has_originals &= error.reason is not Reason.UNREACHABLE or not is_url(
                key.rpartition("::")[2]
            )
            return None
        return source

    def _equals_original(self, key: str, then: FileVersion, found: Source) -> bool | None:
        """None if the original is gone or has changed."""
        if key == found.key or (original := self.original(key)) is None:
            return None
        try:
            if os.path.isabs(key) and os.path.isabs(found.key) and os.path.samefile(key, found.key):
                return None
            if original.version() != then:
                return None
            return all(
                old == new
                for old, new in zip(chunks_of(original, then.size), chunks_of(found, then.size), strict=True)
            )
        except (StorageError, OSError, ValueError):
            return None


def is_same_time(then: int | str | None, now: int | str | None) -> bool:
    """Some tools and file systems keep only a time's whole seconds."""
    return then is not None and (then == now or (isinstance(then, int) and then - then % _SECOND == now))
