"""Tells the readers of a ledger with many files which of them has grown, so that they need not look at each.

A writer sets the folder's mtime to a value of its own, and first notes in a shared log the mtime that it found, the
one that it sets, and its file. If the notes lead from an mtime that a reader knows to the present one, only those
files have grown. Otherwise the reader looks at every file. So a note that is lost or was never written, as by release
0.1.0, costs time and nothing else.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import deque

_LOG = "changes-1.log"
_NOTE = re.compile(rb"(-?\d{1,20}) (\d{1,20}) (ledger-[\w-]+\.jsonl)")
_LONGEST_LOG = 1 << 20
_MOST_READ = 1 << 18
_MOST_NOTED = 64


class ChangeLog:
    """Not thread-safe. ``derived`` is the subfolder that holds the log."""

    def __init__(self, folder: str, derived: str) -> None:
        self._folder, self._path = folder, os.path.join(derived, _LOG)
        self._read = 0
        self._explained: set[int] = set()
        """The folder's mtimes that hide no line from this reader."""
        self._noted: deque[int] = deque(maxlen=_MOST_NOTED)

    def start(self) -> None:
        """Make the log. Writers note nothing until it exists."""
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            open(self._path, "xb").close()

    def announce(self, name: str, before: int) -> None:
        """Say that a file has grown. ``before`` is the folder's mtime before the write."""
        # The kernel's own times are coarser, so no other change to the folder gives this one again.
        after = time.time_ns()
        try:
            with open(self._path, "ab", opener=_existing) as log:
                if log.tell() > _LONGEST_LOG:
                    log.truncate(0)
                log.write(f"{before} {after} {name}\n".encode())
            os.utime(self._folder, ns=(after, after))
        except OSError:  # There is no log, the mount can't append, or the folder is another user's.
            with contextlib.suppress(OSError):
                os.utime(self._folder)

    def grown(self, mtime: int) -> set[str] | None:
        """The files that have grown since the last call, or None if the notes don't explain the folder's mtime."""
        names, is_whole = set(), True
        for line in self._new_lines():
            if (note := _NOTE.fullmatch(line)) is None:
                is_whole = False
                continue
            is_whole &= int(note[1]) in self._explained
            self._explained.add(int(note[2]))
            self._noted.append(int(note[2]))
            names.add(note[3].decode())
        return names if is_whole and mtime in self._explained else None

    def is_noted(self, mtime: int) -> bool:
        """Whether the latest notes give this mtime."""
        return mtime in self._noted

    def all_read_at(self, mtime: int | None) -> None:
        """Every file was read while the folder had this mtime. None says that its mtime may hide a later write."""
        self._explained = set() if mtime is None else {mtime}

    def _new_lines(self) -> list[bytes]:
        """Where part of the log is passed over, the first line is empty."""
        try:
            with open(self._path, "rb", opener=_existing) as log:
                size = os.fstat(log.fileno()).st_size
                start = self._read if 0 <= size - self._read <= _MOST_READ else max(0, size - _MOST_READ)
                log.seek(start)
                data = log.read(size - start)
        except OSError:
            return []
        *lines, rest = data.split(b"\n")
        is_cut, self._read = start != self._read, start + len(data) - len(rest)
        return [b""] * is_cut + lines


def _existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT | os.O_NONBLOCK)
