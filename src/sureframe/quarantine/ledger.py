"""The ledger of bad files, which processes and runs share."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any, get_args

from sureframe import arguments
from sureframe.errors import Reason, StorageError, SureframeError
from sureframe.events import emit
from sureframe.forks import Locked
from sureframe.quarantine.entry import Entry, Status
from sureframe.quarantine.journal import Journal
from sureframe.storage.base import Source
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, is_reopenable, resolve

FORMAT_VERSION = 1
_STATUSES = get_args(Status)
_LONGEST_UNSEEN = 5.0
"""The most seconds between reads of the files, for file systems that don't show the folder's mtime promptly."""
_MTIME_GRAIN = 0.02
_KEPT_IN_MEMORY = 100_000


class Quarantine(Locked):
    """The ledger of bad files. Any number of processes may share it. Source files are never moved or changed.

    ``source in ledger`` says whether a source is quarantined and has not changed since.

    Args:
        folder: Where the ledger's files are. With None, the ledger is kept in memory.

    Example:
        >>> _ = sureframe.Decoder(quarantine="quarantine/").sample_batch(["broken.mp4"], 8)
        >>> "broken.mp4" in sureframe.Quarantine("quarantine/")
        True
    """

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        super().__init__()
        self.folder = None if folder is None else os.path.abspath(os.path.expanduser(folder))
        self._journal = Journal(self.folder or "", "ledger", FORMAT_VERSION)
        # Lines stay unparsed, which takes much less memory.
        self._latest: dict[str, tuple[float, bytes]] = {}
        self._folder_mtime: int | None = None
        self._looked = 0.0
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)

    def __repr__(self) -> str:
        return f"Quarantine({self.folder!r})"

    def __contains__(self, source: SourceLike) -> bool:
        """Whether the source is quarantined and, if it can be reached, has not changed since."""
        if isinstance(source, str) and not is_reopenable(source) and (entry := self.latest(source)):
            # Such a name comes from entries(), and can't be read.
            return entry.status == "quarantined" and entry.has_same_rules()
        found = resolve(source, RetryPolicy(retries=0))
        entry = self.latest_for(found)
        if entry is None or entry.status != "quarantined" or not entry.has_same_rules():
            return False
        try:
            return entry.describes(found)
        except StorageError:
            return True

    def has_lapsed(self, entry: Entry) -> bool:
        """Whether the file, the decoder or the rules for an entry's verdict have changed since it was stored.

        A file that is gone or can't be reached has not changed, and one that was missing and is there now has.

        Args:
            entry: One of ``entries()``.

        Example:
            >>> decoder = sureframe.Decoder()
            >>> _ = decoder.sample_batch(["broken.mp4"], 8)
            >>> [decoder.quarantine.has_lapsed(entry) for entry in decoder.quarantine.entries()]
            [False]
        """
        if not entry.has_same_rules():
            return True
        # Bytes may have been given a name that looks like a path. Their mtime is a hash.
        is_named = os.path.isabs(entry.source) and isinstance(entry.mtime, str)
        if is_named or not is_reopenable(entry.source):
            return False
        try:
            source = resolve(entry.source, RetryPolicy(retries=0))
            if entry.size is not None:
                return not entry.describes(source)
            return entry.reason == Reason.MISSING and source.version() is not None
        except SureframeError:
            return False

    def entries(self, status: Status | Collection[Status] | None = "quarantined") -> list[Entry]:
        """List each source's latest entry, which has ``source``, ``status``, ``reason``, ``message`` and more.

        Args:
            status: Only entries with this status, or with one of these. None gives all.

        Raises:
            ValueError: A status is not ``quarantined``, ``degraded``, ``unreachable``, ``ok`` or ``released``.

        Example:
            >>> decoder = sureframe.Decoder()
            >>> _ = decoder.sample_batch(["broken.mp4"], 8)
            >>> [entry.reason.value for entry in decoder.quarantine.entries()]
            ['not_video']
        """
        wanted = _STATUSES if status is None else [status] if isinstance(status, str) else status
        for item in wanted:
            arguments.one_of("status", item, _STATUSES)
        with self._lock:
            self._refresh(force=True)
            lines = [line for _, (_, line) in sorted(self._latest.items())]
        records = (json.loads(line.decode()) for line in lines)
        return [Entry.from_record(record) for record in records if record["status"] in wanted]

    def release(self, source: SourceLike) -> bool:
        """Cancel a source's verdict, so that it is tried again. Returns whether it had a verdict.

        Args:
            source: A source, or the ``source`` of an entry.

        Raises:
            OSError: The ledger's folder can't be written.

        Example:
            >>> decoder = sureframe.Decoder()
            >>> _ = decoder.sample_batch(["broken.mp4"], 8)
            >>> decoder.quarantine.release("broken.mp4"), "broken.mp4" in decoder.quarantine
            (True, False)
        """
        with self._lock:
            self._refresh(force=True)
            is_name = isinstance(source, str) and source in self._latest
            entry = self.latest(str(source)) if is_name else self.latest_for(resolve(source, RetryPolicy()))
            if entry is None or entry.status == "released":
                return False
            self._write(Entry(source=entry.source, status="released"))
        return True

    def latest(self, name: str) -> Entry | None:
        """For the engine: the latest entry under a source's key, whether or not it has lapsed."""
        with self._lock:
            self._refresh(force=False)
            found = self._latest.get(name)
        return None if found is None else Entry.from_record(json.loads(found[1].decode()))

    def latest_for(self, source: Source) -> Entry | None:
        """For the engine: the latest entry under the source's key or, if it has none, under its former key."""
        return self.latest(source.key) or (self.latest(source.former_key) if source.former_key else None)

    def record(self, entry: Entry) -> None:
        """For the engine: store a verdict. If the folder can't take it, warn once and keep it in memory."""
        with self._lock:
            try:
                self._write(entry)
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    message = f"{error.strerror}; verdicts that can't be written last only for this run"
                    emit("warning", "ledger_unwritable", folder=self.folder, message=message)

    def _write(self, entry: Entry) -> None:
        # Clocks differ between machines, and a new verdict must outrank the one that it replaces.
        when = max(time.time(), self._latest.get(entry.source, (0.0,))[0] + 0.001)
        record = {
            name: value for name, value in vars(replace(entry, time=when)).items() if value not in (None, ())
        }
        self._latest[entry.source] = when, self._journal.encode(record)
        if self.folder is not None:
            self._journal.append(record)
        elif len(self._latest) > _KEPT_IN_MEMORY:
            del self._latest[next(iter(self._latest))]

    def _refresh(self, *, force: bool) -> None:
        if self.folder is None:
            return
        try:
            mtime = os.stat(self.folder).st_mtime_ns
        except OSError:
            return
        if not force and mtime == self._folder_mtime and time.monotonic() < self._looked + _LONGEST_UNSEEN:
            return
        # A write in the same tick of the file system's clock would leave the mtime as it is.
        self._folder_mtime = None if abs(time.time() - mtime / 1e9) < _MTIME_GRAIN else mtime
        for record, line in self._journal.new_records():
            name, when = record.get("source"), record.get("time")
            is_whole = (
                isinstance(name, str) and isinstance(when, int | float) and record.get("status") in _STATUSES
            )
            if is_whole and (name not in self._latest or record["time"] >= self._latest[name][0]):
                self._latest[record["source"]] = record["time"], line
        self._looked = time.monotonic()
