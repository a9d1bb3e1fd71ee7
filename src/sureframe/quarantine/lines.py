"""Each source's latest line among the ledger's files, as far as they have been read.

The newest lines are held in memory. For the others a table holds only the place, and the line is read when wanted.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, BinaryIO, get_args

from sureframe.quarantine import line_table
from sureframe.quarantine.entry import Status
from sureframe.quarantine.journal import Journal
from sureframe.quarantine.line_table import ROW_BYTES, LineTable
from sureframe.quarantine.snapshots import FileState, Snapshot

Record = dict[str, Any]

_STATUSES = get_args(Status)
_FEWEST_MERGED = 2000
"""Lines move into the table once there are this many, and a hundredth as many as it has."""
_MOST_REMEMBERED = 2000
_CHUNK = 1 << 20


class Rewritten(Exception):
    """A file that was read has since been removed or edited, so what was learnt from it no longer holds."""


class LatestLines:
    """Not thread-safe. A step that is cut short, as by Ctrl-C or a fork, can be taken again."""

    def __init__(self, journal: Journal, snapshot: Snapshot | None) -> None:
        self._journal = journal
        self._table = snapshot.table if snapshot else LineTable()
        self.files = snapshot.files if snapshot else {}
        self._names = list(self.files)
        self._rows = bytearray()
        """The table's rows for the lines that it doesn't have yet."""
        self._newest: dict[str, tuple[float, bytes]] = {}
        """Those lines themselves, unless a merge is due."""
        self._remembered: dict[tuple[int, int], bytes] = {}
        self._checked_bytes = 0
        if snapshot and snapshot.skipped:
            journal.note_skipped(*snapshot.skipped)

    def get(self, source: str) -> Record | None:
        """May raise Rewritten."""
        newest, place = self._newest.get(source), self._table.find(source)
        older = place and self._record_at(place, source)
        if newest is None or (older and older["time"] > newest[0]):
            return older
        return dict(json.loads(newest[1].decode()))

    def records(self) -> Iterator[Record]:
        """Each source's latest record. May raise Rewritten, or OSError rather than leave a file's records out."""
        newest = dict(self._newest)
        for number, places in itertools.groupby(self._table.places(), itemgetter(0)):
            with self._opened(self._names[number], is_required=True) as file:
                for _, offset in places:
                    assert file is not None
                    file.seek(offset)
                    record = _parsed(file.readline())
                    if record["source"] not in newest or record["time"] > newest[record["source"]][0]:
                        newest.pop(record["source"], None)
                        yield record
        yield from (json.loads(line.decode()) for _, line in newest.values())

    def read(self, name: str) -> None:
        """Take in what a file has gained. One that can't be read is skipped. May raise Rewritten."""
        with self._opened(name) as file, contextlib.suppress(OSError):
            if file is None:
                return
            if name not in self.files:
                del self._names[len(self.files) :]
                self._names.append(name)
                self.files[name] = FileState(len(self.files))
            found, state = os.fstat(file.fileno()), self.files[name]
            if (found.st_size, found.st_mtime_ns) != (state.size, state.mtime):
                self._require_same_start(file, state, has_grown=found.st_size > state.size)
                self.files[name] = self._read_rest(
                    file, state._replace(size=found.st_size, mtime=found.st_mtime_ns)
                )

    def merge(self) -> tuple[Snapshot, int] | None:
        """If it is due, move the newest lines into the table. Returns the arguments of ``Snapshots.store``."""
        most = self._most_newest()
        # A snapshot that took long to check, as after the folder was copied, is worth replacing too.
        if len(self._rows) < most * ROW_BYTES and self._checked_bytes < _CHUNK:
            return None
        self._table = self._table.merged(bytes(self._rows))
        self._rows, self._newest, self._checked_bytes = bytearray(), {}, 0
        line_bytes = sum(state.read for state in self.files.values()) // max(1, len(self._table))
        return Snapshot(self._table, dict(self.files), self._journal.skipped), most * line_bytes // 2

    def _most_newest(self) -> int:
        return max(_FEWEST_MERGED, len(self._table) // 100)

    def _read_rest(self, file: BinaryIO, state: FileState) -> FileState:
        offset, crc, line, most_bytes = state.read, state.crc, None, self._most_newest() * ROW_BYTES
        for record, line in self._journal.lines_in(file):
            if record is not None and _is_entry(record):
                source, when = record["source"], record["time"]
                if len(self._rows) < most_bytes and when >= self._newest.get(source, (when,))[0]:
                    self._newest[source] = when, line
                self._rows += line_table.row(source, when, state.number, offset)
            offset, crc = offset + len(line), zlib.crc32(line, crc)
        if line is None:
            return state
        return state._replace(read=offset, crc=crc, last_length=len(line), last_crc=zlib.crc32(line))

    def _require_same_start(self, file: BinaryIO, state: FileState, *, has_grown: bool) -> None:
        """Leaves the file's position where reading goes on. Of a file that has grown, only one line is compared."""
        left, expected = (state.last_length, state.last_crc) if has_grown else (state.read, state.crc)
        file.seek(state.read - left)
        self._checked_bytes += 0 if has_grown else left
        crc = 0
        while left and (data := file.read(min(left, _CHUNK))):
            left, crc = left - len(data), zlib.crc32(data, crc)
        if left or crc != expected:
            raise Rewritten

    def _record_at(self, place: tuple[int, int], source: str) -> Record | None:
        if (line := self._remembered.get(place)) is None:
            with self._opened(self._names[place[0]]) as file, contextlib.suppress(OSError):
                if file is not None:
                    file.seek(place[1])
                    line = file.readline()
            if line is None:
                return None
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[place] = line
        if (record := _parsed(line))["source"] != source:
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
        if isinstance(record := json.loads(line.decode()), dict) and _is_entry(record):
            return record
    raise Rewritten
