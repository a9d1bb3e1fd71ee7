"""The ledger's folder: keeps up with the lines that any process adds to it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

from sureframe.ledger.journal import Journal
from sureframe.ledger.lines import LatestLines, Record, Rewritten
from sureframe.ledger.snapshots import Snapshots

T = TypeVar("T")

DERIVED = "ledger-index"
"""The subfolder for what is derived from the ledger. It may be deleted at any time."""
_LONGEST_UNSEEN = 5.0
"""The most seconds between looks at the files. At worst, a bad file is tried again meanwhile."""
_FEW_FILES = 128
"""So many files are quick to look at, so that is also done whenever the folder's mtime changes."""
_MTIME_GRAIN = 0.02
_MOST_RESTARTS = 8


class LedgerFolder:
    """Not thread-safe."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._snapshots = Snapshots(os.path.join(journal.folder, DERIVED), journal.version)
        self._lines: LatestLines | None = None
        self._mtime: int | None = None
        """The folder's mtime at the last look, if a later write is sure to change that."""
        self._next_look = 0.0

    def latest(self, source: str, *, look: bool = False) -> Record | None:
        """With ``look``, the files are looked at even if that is not due."""
        return self._ask(lambda lines: lines.get(source), look=look or self._is_look_due())

    def known(self, source: str) -> Record | None:
        """As ``latest``, from what has been read so far."""
        if self._lines is None:
            return None
        return self._ask(lambda lines: lines.get(source), look=False)

    def each(self, make: Callable[[Record], T]) -> dict[str, T]:
        """What ``make`` gives for each source's latest record."""
        return self._ask(lambda lines: {one["source"]: make(one) for one in lines.records()}, look=True) or {}

    def _is_look_due(self) -> bool:
        if self._lines is None or time.monotonic() >= self._next_look:
            return True
        return len(self._lines.files) <= _FEW_FILES and self._present_mtime() != self._mtime

    def _ask(self, question: Callable[[LatestLines], T], *, look: bool) -> T | None:
        for restarts in range(_MOST_RESTARTS):
            try:
                if self._lines is None:
                    # After several restarts, the snapshots themselves may be what is out of date.
                    snapshot = None
                    if restarts < _MOST_RESTARTS // 2:
                        snapshot = self._snapshots.load()
                    self._lines = LatestLines(self._journal, snapshot)
                    look = True
                if look:
                    self._look(self._lines)
                return question(self._lines)
            except Rewritten:
                self._lines = None
        return None

    def _look(self, lines: LatestLines) -> None:
        self._next_look = 0.0  # If this look is cut short, as by Ctrl-C, the next call looks again.
        mtime = self._present_mtime()
        # A write in the same tick of the file system's clock would leave the mtime as it is.
        is_settled = abs(time.time() - mtime / 1e9) >= _MTIME_GRAIN
        for name in self._changed_files(lines):
            lines.read(name)
        due = lines.due_snapshot()
        if due is not None:
            self._snapshots.store(*due)
        self._mtime = mtime if is_settled else None
        self._next_look = time.monotonic() + _LONGEST_UNSEEN

    def _changed_files(self, lines: LatestLines) -> list[str]:
        try:
            names = self._journal.names()
        except OSError:
            names = []
        changed = []
        for name in {*names, *lines.files}:
            try:
                state = lines.files[name]
                found = os.stat(f"{self._journal.folder}/{name}")
                if found.st_size != state.size or found.st_mtime_ns != state.mtime:
                    changed.append(name)
            except (KeyError, OSError):
                changed.append(name)
        return sorted(changed)

    def _present_mtime(self) -> int:
        """It is 0 while there is no folder."""
        try:
            return os.stat(self._journal.folder).st_mtime_ns
        except OSError:
            return 0
