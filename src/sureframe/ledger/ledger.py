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
from sureframe.ledger.entry import Entry, Status
from sureframe.ledger.folder import LedgerFolder
from sureframe.ledger.journal import Journal
from sureframe.ledger.lines import Record
from sureframe.storage.base import Source
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, is_reopenable, resolve

FORMAT_VERSION = 1
_STATUSES = get_args(Status)
_KEPT_IN_MEMORY = 100_000
_WRITES_BETWEEN_READS = 10_000


def ledger_journal(folder: str) -> Journal:
    return Journal(folder, "ledger", FORMAT_VERSION)


class Quarantine(Locked):
    """The ledger of bad files. Any number of processes may share it. Source files are never moved or changed.

    ``source in ledger`` says whether a source is quarantined by a verdict that has not lapsed.

    Args:
        folder: Where the ledger's files are. With None, the ledger is kept in memory, which other processes
            don't share.

    Example:
        >>> _ = sureframe.Decoder(quarantine="quarantine/").sample_batch(["broken.mp4"], 8)
        >>> "broken.mp4" in sureframe.Quarantine("quarantine/")
        True
    """

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        super().__init__()
        self.folder = None
        if folder is not None:
            self.folder = os.path.abspath(os.path.expanduser(folder))
        self._journal = ledger_journal(self.folder or "")
        self._files = None
        if self.folder is not None:
            self._files = LedgerFolder(self._journal)
        self._own: dict[str, tuple[float, bytes]] = {}
        """This object's lines that it has not read back from the folder. Unparsed, they take much less memory."""
        self._writes = 0
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)

    def __repr__(self) -> str:
        return f"Quarantine({self.folder!r})"

    def __contains__(self, source: SourceLike) -> bool:
        """Whether the source is quarantined, by a verdict that has not lapsed."""
        if isinstance(source, str) and not is_reopenable(source):
            # Such a name comes from entries(), and can't be read.
            listed = self.latest(source)
            if listed is not None:
                return listed.status == "quarantined" and listed.has_same_rules()
        found = resolve(source, RetryPolicy(retries=0))
        entry = self.latest_for(found)
        if entry is None or entry.status != "quarantined" or not entry.has_same_rules():
            return False
        try:
            return entry.describes(found)
        except StorageError:
            return entry.source == found.key  # Under a former key, nothing shows that it is this object's.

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

        The list includes verdicts that have lapsed, which ``has_lapsed`` tells.

        Args:
            status: Only entries with this status, or with one of these. None gives all.

        Raises:
            ValueError: A status is not ``quarantined``, ``degraded``, ``unreachable``, ``ok`` or ``released``.
            OSError: One of a large ledger's files can no longer be read.

        Example:
            >>> decoder = sureframe.Decoder()
            >>> _ = decoder.sample_batch(["broken.mp4"], 8)
            >>> [entry.reason.value for entry in decoder.quarantine.entries()]
            ['not_video']
        """
        wanted: Collection[str]
        if status is None:
            wanted = _STATUSES
        elif isinstance(status, str):
            wanted = [status]
        else:
            wanted = status
        for item in wanted:
            arguments.one_of("status", item, _STATUSES)

        def timed(record: Record) -> tuple[float, Entry | None]:
            if record["status"] in wanted:
                return record["time"], Entry.from_record(record)
            return record["time"], None

        with self._lock:
            found = {}
            if self._files:
                found = self._files.each(timed)
            for name, (when, line) in self._own.items():
                if name not in found or when > found[name][0]:
                    found[name] = timed(json.loads(line))
        entries = (found[name][1] for name in sorted(found))
        return [entry for entry in entries if entry is not None]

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
            entry = self._to_release(source)
            if entry is None and self._files:
                self._files.latest("", look=True)
                entry = self._to_release(source)
            if entry is None:
                return False
            self._write(Entry(source=entry.source, status="released"))
        return True

    def latest(self, name: str) -> Entry | None:
        """For the engine: the latest entry under a source's key, whether or not it has lapsed."""
        with self._lock:
            stored = None
            if self._files:
                stored = self._files.latest(name)
            found = self._with_own(name, stored)
        if found is None:
            return None
        return Entry.from_record(found)

    def latest_for(self, source: Source) -> Entry | None:
        """For the engine: the latest entry under the source's key or, if it has none, under a former key.

        One under a former key may be another object's, which ``Entry.describes`` tells.
        """
        for key in (source.key, *source.former_keys):
            entry = self.latest(key)
            if entry is not None:
                return entry
        return None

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

    def _to_release(self, source: SourceLike) -> Entry | None:
        entry = None
        if isinstance(source, str):
            entry = self.latest(source)
        entry = entry or self.latest_for(resolve(source, RetryPolicy()))
        if entry is None or entry.status == "released":
            return None
        return entry

    def _with_own(self, name: str, stored: Record | None) -> Record | None:
        own = self._own.get(name)
        if own and (stored is None or own[0] > stored["time"]):
            record: Record = json.loads(own[1])
            return record
        return stored

    def _write(self, entry: Entry) -> None:
        name = entry.source
        files = self._files
        stored = None
        if files:
            stored = files.known(name)
        earlier = self._with_own(name, stored)
        when = time.time()
        if earlier:
            # Clocks differ between machines, and a new verdict must outrank the one that it replaces.
            when = max(when, earlier["time"] + 0.001)
        self._own[name] = when, self._journal.encode(replace(entry, time=when).to_record())
        if files is not None:
            self._journal.write(self._own[name][1])
            self._writes += 1
            if not self._writes % _WRITES_BETWEEN_READS:
                self._forget_own(files)
        elif len(self._own) > _KEPT_IN_MEMORY:
            del self._own[next(iter(self._own))]

    def _forget_own(self, files: LedgerFolder) -> None:
        """Drop from memory the lines that can be read back."""
        files.latest("", look=True)
        for name, (when, _) in list(self._own.items()):
            stored = files.known(name)
            if stored is not None and stored["time"] >= when:
                del self._own[name]
