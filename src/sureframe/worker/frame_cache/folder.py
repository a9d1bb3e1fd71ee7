"""A folder of files with a bound on their total size, which many processes may fill at once.

Readers take no lock. A writer holds one while it counts its file in and renames it into place. The count is
written first, so a kill can only leave it too high, and it is taken afresh from the files when it says "full".
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import cachetools

from sureframe.forks import Locked

_ENTRY = re.compile(r"[0-9a-f]{40}\.frames")
_PART = re.compile(r"[0-9a-f]{16}\.part")
_ABANDONED_SECONDS = 600
_LEAST_FREE = 1 << 30
"""The disk keeps this much, or a twentieth of its size, for the job's own output."""
_MOST_REFUSALS = 100_000
_QUICK_TO_LIST = 100
_SURVEY_SHARE = 0.05
"""The most of its time that a writer spends on listing a full folder."""


class BoundedFolder(Locked):
    """A full folder gives up an entry only for one that is asked for more often.

    That is, the old entry must have gone unused since the new one was last refused, or else since this process began
    to use the folder. Plain LRU would drop each entry just before the next epoch needs it.
    """

    def __init__(self, folder: str, max_bytes: int) -> None:
        super().__init__()
        self._folder = Path(folder)
        self._max_bytes = max_bytes
        self._started = time.time_ns()
        self._refused: cachetools.LRUCache[str, int] = cachetools.LRUCache(_MOST_REFUSALS)
        self._oldest: list[tuple[int, str]] = []
        """Entries with the times of their last use, as last listed. The one used longest ago is last."""
        self._next_survey = 0.0
        self._has_swept = False

    def get(self, name: str) -> bytes | None:
        path = self._path(name)
        try:
            with open(path, "rb", 0, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
                data = file.read()
        except OSError:
            return None
        _mark_used(path)
        return data

    def put(self, name: str, data: bytes) -> None:
        """Store the data if there is room for it. Raises OSError if the folder can't be written."""
        if len(data) > self._max_bytes:
            return
        path = self._path(name)
        part = self._folder / "parts" / f"{secrets.token_hex(8)}.part"
        part.parent.mkdir(parents=True, exist_ok=True)
        self._sweep(part.parent)
        with self._usage() as usage:
            if self._make_room(usage, name, len(data)) is None:
                return
        disk = shutil.disk_usage(self._folder)
        if disk.free - len(data) < min(_LEAST_FREE, disk.total // 20):
            raise OSError(0, "its disk is nearly full")
        try:
            part.write_bytes(data)
            path.parent.mkdir(exist_ok=True)
            _mark_used(part)
            with self._usage() as usage:
                used = self._make_room(usage, name, len(data))
                if used is not None:
                    replaced = _size_of(path)
                    _write_count(usage, used + len(data))
                    part.replace(path)
                    _write_count(usage, used + len(data) - replaced)
        finally:
            part.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / name[:2] / f"{name}.frames"

    @contextlib.contextmanager
    def _usage(self) -> Iterator[int]:
        """The descriptor of the file that holds the count of bytes, locked."""
        with self._lock, contextlib.ExitStack() as stack:
            usage = os.open(self._folder / "usage", os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, usage)
            fcntl.flock(usage, fcntl.LOCK_EX)
            # A forked child would keep the lock past the close.
            stack.callback(fcntl.flock, usage, fcntl.LOCK_UN)
            yield usage

    def _make_room(self, usage: int, name: str, size: int) -> int | None:
        """The bytes in use once there is room for that many more, or None if there can't be."""
        count = re.fullmatch(rb"1 (\d{20})\n", os.pread(usage, 64, 0))
        used = int(count[1]) if count else self._survey(usage)
        idle_since = self._refused.get(name, self._started)
        may_survey = time.monotonic() >= self._next_survey
        while used + size - _size_of(self._path(name)) > self._max_bytes:
            if not self._oldest and may_survey:
                used = self._survey(usage)
                may_survey = False
                continue
            if not self._oldest or (self._oldest[-1][0] >= idle_since and self._is_unused(*self._oldest[-1])):
                self._refused[name] = time.time_ns()
                return None
            listed, path = self._oldest.pop()
            if self._is_unused(listed, path):
                freed = _size_of(path)
                os.unlink(path)
                used = max(0, used - freed)
                _write_count(usage, used)
        return used

    @staticmethod
    def _is_unused(listed: int, path: str) -> bool:
        """Whether the entry is still there, and has not been used since it was listed."""
        try:
            return os.stat(path).st_mtime_ns == listed
        except FileNotFoundError:
            return False

    def _survey(self, usage: int) -> int:
        started = time.monotonic()
        found = []
        for folder in self._folder.glob("[0-9a-f][0-9a-f]/"):
            found += [
                (entry.stat(), entry.path) for entry in os.scandir(folder) if _ENTRY.fullmatch(entry.name)
            ]
        self._oldest = sorted(((stat.st_mtime_ns, path) for stat, path in found), reverse=True)
        if len(found) > _QUICK_TO_LIST:
            self._next_survey = started + (time.monotonic() - started) / _SURVEY_SHARE
        os.ftruncate(usage, 0)
        used = sum(stat.st_size for stat, _ in found)
        _write_count(usage, used)
        return used

    def _sweep(self, parts: Path) -> None:
        """Remove, once, the half-written files that killed processes left."""
        if not self._has_swept:
            self._has_swept = True
            for part in filter(lambda part: _PART.fullmatch(part.name), parts.iterdir()):
                with contextlib.suppress(OSError):
                    if time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                        part.unlink()


def _write_count(usage: int, used: int) -> None:
    os.pwrite(usage, b"1 %020d\n" % used, 0)


def _size_of(path: str | Path) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def _mark_used(path: Path) -> None:
    now = time.time_ns()
    with contextlib.suppress(OSError):  # The folder may be another user's, or read-only.
        os.utime(path, ns=(now, now))
