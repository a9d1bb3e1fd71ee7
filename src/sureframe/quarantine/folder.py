"""The ledger's folder: adds lines to it, and keeps up with what other processes add."""

from __future__ import annotations

import heapq
import os
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from sureframe.quarantine.changes import ChangeLog
from sureframe.quarantine.journal import Journal
from sureframe.quarantine.lines import LatestLines, Record, Rewritten
from sureframe.quarantine.snapshots import Snapshots

T = TypeVar("T")

DERIVED = "ledger-index"
"""The subfolder for what is derived from the ledger. It may be deleted at any time."""
_LONGEST_UNSEEN = 5.0
"""The most seconds between looks at every file, for file systems that don't show the folder's mtime promptly."""
_LONGEST_UNSEEN_IF_NOTED = 60.0
"""The same, while the folder has the very mtime that a writer noted. That shows that its mtime can be relied on."""
_MTIME_GRAIN = 0.02
_FEW_FILES = 128
"""So many files are looked at whenever the folder changes: all of them, or those that were written last."""
_MOST_RESTARTS = 8


class LedgerFolder:
    """Not thread-safe."""

    def __init__(self, journal: Journal) -> None:
        self._journal, derived = journal, os.path.join(journal.folder, DERIVED)
        self._changes, self._snapshots = (
            ChangeLog(journal.folder, derived),
            Snapshots(derived, journal.version),
        )
        self._lines: LatestLines | None = None
        self._mtime: int | None = None
        """The folder's mtime when it was last read, if a later write is sure to change that."""
        self._looked = self._next_look = 0.0
        self._written_last: list[str] | None = None
        """None while the files are few."""
        self._is_up_to_date = False

    def append(self, line: bytes) -> None:
        before = self._present_mtime()
        self._changes.announce(self._journal.write(line), before)

    def latest(self, source: str, *, look_at_all: bool = False) -> Record | None:
        # Nothing has changed for nearly every sample, so that case takes the fewest steps.
        if not look_at_all and self._present_mtime() == self._mtime and time.monotonic() < self._next_look:
            return self.known(source)
        return self._ask(lambda lines: lines.get(source), look_at_all)

    def known(self, source: str) -> Record | None:
        """As ``latest``, from what has been read so far."""
        try:
            return self._lines.get(source) if self._lines and self._is_up_to_date else None
        except Rewritten:
            return self._ask(lambda lines: lines.get(source), True)

    def each(self, make: Callable[[Record], T]) -> dict[str, T]:
        """What ``make`` gives for each source's latest record."""
        return self._ask(lambda lines: {one["source"]: make(one) for one in lines.records()}, True) or {}

    def _ask(self, question: Callable[[LatestLines], T], look_at_all: bool) -> T | None:
        for restarts in range(_MOST_RESTARTS):
            try:
                if self._lines is None:
                    snapshot = self._snapshots.load() if restarts < _MOST_RESTARTS // 2 else None
                    self._lines = LatestLines(self._journal, snapshot)
                    self._refresh(self._lines, look_at_all=True)
                    self._settle(self._lines)
                else:
                    self._refresh(self._lines, look_at_all=look_at_all)
                return question(self._lines)
            except Rewritten:
                self._mtime, self._is_up_to_date, self._lines = None, False, None
        return None

    def _settle(self, lines: LatestLines) -> None:
        """Making the subfolder changes the mtime. Read again now, so that the first new verdict needs no full look."""
        if self._written_last is not None and self._present_mtime() != self._mtime:
            time.sleep(_MTIME_GRAIN)
            self._refresh(lines, look_at_all=False)

    def _refresh(self, lines: LatestLines, *, look_at_all: bool) -> None:
        mtime, now = self._present_mtime(), time.time()
        look_at_all |= not self._is_up_to_date
        self._mtime, self._is_up_to_date, is_sure = None, False, True
        grown = self._changes.grown(mtime)
        is_noted = self._written_last is not None and self._changes.is_noted(mtime)
        longest = _LONGEST_UNSEEN_IF_NOTED if is_noted else _LONGEST_UNSEEN
        look_at_all |= self._written_last is None or time.monotonic() >= self._looked + longest
        if look_at_all or grown is None:
            # A write in the same tick of the file system's clock would leave the mtime as it is.
            is_sure = is_noted or abs(now - mtime / 1e9) >= _MTIME_GRAIN
            self._read_all(lines)
            self._changes.all_read_at(mtime if is_sure else None)
        else:
            for name in sorted(grown):
                lines.read(name)  # NFS gives a file's present size only when it is opened.
            # A writer that notes nothing may have written while another was setting the mtime.
            self._read_changed(lines, self._written_last or ())
        if merged := lines.merge():
            self._snapshots.store(*merged)
        self._next_look = self._looked + longest
        self._is_up_to_date, self._mtime = True, mtime if is_sure else None

    def _read_all(self, lines: LatestLines) -> None:
        try:
            names = self._journal.names()
        except OSError:
            names = []
        self._read_changed(lines, {*names, *lines.files})
        if len(files := lines.files) > _FEW_FILES:
            self._changes.start()
            self._written_last = heapq.nlargest(_FEW_FILES, files, key=lambda name: files[name].mtime)
        else:
            self._written_last = None
        self._looked = time.monotonic()

    def _read_changed(self, lines: LatestLines, names: Iterable[str]) -> None:
        changed, files, prefix = [], lines.files, self._journal.folder + os.sep
        for name in names:
            try:
                state, found = files[name], os.stat(prefix + name)
                if found.st_size != state.size or found.st_mtime_ns != state.mtime:
                    changed.append(name)
            except (KeyError, OSError):
                changed.append(name)
        for name in sorted(changed):
            lines.read(name)

    def _present_mtime(self) -> int:
        """It is 0 while there is no folder."""
        try:
            return os.stat(self._journal.folder).st_mtime_ns
        except OSError:
            return 0
