"""Each source's latest line among the ledger's files, as far as they have been read.

A table holds only each line's place, and the line is read when it is wanted.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, BinaryIO, get_args

import cachetools

from sureframe.ledger.entry import Status
from sureframe.ledger.journal import Journal
from sureframe.ledger.line_table import LinePlace, LineTable
from sureframe.ledger.snapshots import FileState, Snapshot

Record = dict[str, Any]

_STATUSES = get_args(Status)
_FEWEST_UNSAVED = 2000
"""A snapshot is due once it would save the next reader this many lines, and a hundredth of the ledger's bytes."""
_LINES_AT_ONCE = 10_000
_MOST_REMEMBERED = 2000
_CHUNK = 1 << 20


class Rewritten(Exception):
    """A file that was read has since been removed or edited, so what was learnt from it no longer holds."""


class LatestLines:
    """Not thread-safe. A step that is cut short, as by Ctrl-C or a fork, can be taken again."""

    def __init__(self, journal: Journal, snapshot: Snapshot | None) -> None:
        self._journal = journal
        if snapshot:
            self._table = snapshot.table
        else:
            self._table = LineTable()
        self.files = snapshot.files if snapshot else {}
        self._names = list(self.files)
        self._remembered = cachetools.LRUCache[LinePlace, bytes](_MOST_REMEMBERED)
        self._unsaved_lines = 0
        self._unsaved_bytes = 0
        self._checked_bytes = 0
        if snapshot and snapshot.skipped:
            journal.note_skipped(*snapshot.skipped)

    def get(self, source: str) -> Record | None:
        """May raise Rewritten."""
        place = None
        if self.files:
            place = self._table.find(source)
        if place is None:
            return None
        return self._record_at(place, source)

    def records(self) -> Iterator[Record]:
        """Each source's latest record. May raise Rewritten, or OSError rather than leave a file's records out."""
        for number, places in itertools.groupby(self._table.places(), attrgetter("file")):
            with self._opened(self._names[number], is_required=True) as file:
                assert file is not None
                for place in places:
                    file.seek(place.offset)
                    yield _parsed(file.readline())

    def read(self, name: str) -> None:
        """Take in what a file has gained. One that can't be read is skipped. May raise Rewritten."""
        with self._opened(name) as file, contextlib.suppress(OSError):
            if file is None:
                return
            if name not in self.files:
                del self._names[len(self.files) :]
                self._names.append(name)
                self.files[name] = FileState(len(self.files))
            found = os.fstat(file.fileno())
            state = self.files[name]
            if (found.st_size, found.st_mtime_ns) != (state.size, state.mtime):
                self._require_same_start(file, state, has_grown=found.st_size > state.size)
                self.files[name] = self._read_rest(
                    file, state._replace(size=found.st_size, mtime=found.st_mtime_ns)
                )

    def due_snapshot(self) -> tuple[Snapshot, int] | None:
        """The arguments of ``Snapshots.store``, if a snapshot is due."""
        if self._unsaved_lines < _FEWEST_UNSAVED and self._checked_bytes < _CHUNK:
            return None
        all_bytes = sum(state.read for state in self.files.values())
        # A snapshot that took long to check, as after the folder was copied, is worth replacing too.
        if self._unsaved_bytes < all_bytes // 100 and self._checked_bytes < _CHUNK:
            return None
        slack = self._unsaved_bytes // max(1, self._unsaved_lines) * _FEWEST_UNSAVED // 2
        self._unsaved_lines = 0
        self._unsaved_bytes = 0
        self._checked_bytes = 0
        return Snapshot(self._table, dict(self.files), self._journal.skipped), slack

    def _read_rest(self, file: BinaryIO, state: FileState) -> FileState:
        offset = state.read
        crc = state.crc
        line = None
        found: list[tuple[str, float, LinePlace]] = []
        for record, line in self._journal.lines_in(file):
            if record is not None and _is_entry(record):
                found.append((record["source"], record["time"], LinePlace(state.number, offset)))
            if len(found) == _LINES_AT_ONCE:
                self._table.add(found)
                found = []
            offset += len(line)
            crc = zlib.crc32(line, crc)
            self._unsaved_lines += 1
        if line is None:
            return state
        self._table.add(found)
        self._unsaved_bytes += offset - state.read
        return state._replace(read=offset, crc=crc, last_length=len(line), last_crc=zlib.crc32(line))

    def _require_same_start(self, file: BinaryIO, state: FileState, *, has_grown: bool) -> None:
        """Leaves the file's position where reading goes on. Of a file that has grown, only one line is compared."""
        if has_grown:
            left = state.last_length
            expected = state.last_crc
        else:
            left = state.read
            expected = state.crc
        file.seek(state.read - left)
        self._checked_bytes += 0 if has_grown else left
        crc = 0
        while left:
            data = file.read(min(left, _CHUNK))
            if not data:
                break
            left -= len(data)
            crc = zlib.crc32(data, crc)
        if left or crc != expected:
            raise Rewritten

    def _record_at(self, place: LinePlace, source: str) -> Record | None:
        line = self._remembered.get(place)
        if line is None:
            with self._opened(self._names[place.file]) as file, contextlib.suppress(OSError):
                if file is not None:
                    file.seek(place.offset)
                    line = file.readline()
            if line is None:
                return None
            self._remembered[place] = line
        record = _parsed(line)
        if record["source"] != source:
            raise Rewritten
        return record

    @contextlib.contextmanager
    def _opened(self, name: str, *, is_required: bool = False) -> Iterator[BinaryIO | None]:
        """None stands for a file that can't be opened."""
        try:
            file = open(os.path.join(self._journal.folder, name), "rb", opener=_without_waiting)  # noqa: SIM115
        except OSError as error:
            if isinstance(error, FileNotFoundError) and name in self.files:
                raise Rewritten from None
            if is_required:
                raise
            file = None
        with file or contextlib.nullcontext():
            yield file


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _is_entry(record: Record) -> bool:
    when = record.get("time")
    is_time = isinstance(when, int | float) and abs(when) < 1e300
    return is_time and isinstance(record.get("source"), str) and record.get("status") in _STATUSES


def _parsed(line: bytes) -> Record:
    """The record of a line that held an entry when it was first read."""
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(line.decode())
        if isinstance(record, dict) and _is_entry(record):
            return record
    raise Rewritten
