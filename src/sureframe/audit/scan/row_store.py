"""The rows that scans have stored in a folder: one for each file and each input that lists it."""

from __future__ import annotations

import itertools
import marshal
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator

from sureframe.audit.scan.row import GONE, ScanRow
from sureframe.audit.store import Record, as_blob, as_text, dated_records
from sureframe.ledger.journal import Journal

FORMAT_VERSION = 1


def scan_journal(folder: str) -> Journal:
    """Rows are kept apart from the ledger, so that good files cost a training job nothing."""
    return Journal(os.path.join(folder, "scan"), "rows", FORMAT_VERSION)


def time_after(previous: float) -> float:
    """The time for a record that must outrank one of that time, whatever machine's clock dated that."""
    return max(time.time(), previous + 0.001)


class ScannedFile:
    """The latest lines about one file."""

    def __init__(self, key: str, lines: Iterable[ScanRow]) -> None:
        self.key = key
        self.time = 0.0
        """Of the latest line, which a new one must outrank."""
        self.is_known = False
        self.rows: list[ScanRow] = []
        """One for each input that lists the file, the latest first. What that one says of the file holds."""
        for line in sorted(lines, key=lambda line: line.time):
            self.time = line.time
            self.is_known = True
            if line.status != GONE:
                self.rows.insert(0, line)
            elif line.input is None:
                self.rows.clear()

    @property
    def latest(self) -> ScanRow | None:
        return next(iter(self.rows), None)

    def row_of(self, input_name: str) -> ScanRow | None:
        return next((row for row in self.rows if row.input == input_name), None)


class ScanRows:
    """A temporary table on disk, as a Store is. What is appended shows in it only after ``update``."""

    def __init__(self, folder: str) -> None:
        self.journal = scan_journal(folder)
        self._db = sqlite3.connect("")
        self._db.execute(
            "create table lines (source blob, input blob, time real, is_gone int, body blob, unique (source, input))"
        )
        self.update()

    def update(self) -> None:
        """Take in what the journal has gained since it was last read."""
        self._db.executemany(
            "insert into lines values (?, ?, ?, ?, ?) on conflict (source, input) do update "
            "set time = excluded.time, is_gone = excluded.is_gone, body = excluded.body where excluded.time >= time",
            map(_table_row, dated_records(self.journal)),
        )

    def is_empty(self) -> bool:
        return self._db.execute("select 1 from lines").fetchone() is None

    def listing_inputs(self) -> set[str]:
        """The inputs that have a row which is not cancelled."""
        found = self._db.execute(
            "select distinct input from lines as line where not is_gone and not exists "
            "(select 1 from lines where source = line.source and input = x'' and is_gone and time > line.time)"
        )
        return {as_text(name) for (name,) in found}

    def append(self, *rows: ScanRow) -> None:
        self.journal.append(*(row.to_record() for row in rows))

    def __iter__(self) -> Iterator[ScannedFile]:
        """In the order of their keys."""
        found = self._db.execute("select source, body from lines order by source")
        for source, lines in itertools.groupby(found, lambda line: line[0]):
            yield ScannedFile(as_text(source), (_loaded(body) for _, body in lines))

    def latest_rows(self) -> Iterator[ScanRow]:
        """One for each file that an input lists."""
        return (file.rows[0] for file in self if file.rows)

    def get(self, key: str) -> ScannedFile:
        found = self._db.execute("select body from lines where source = ?", (as_blob(key),))
        return ScannedFile(key, (_loaded(body) for (body,) in found))

    def latest(self, key: str) -> ScanRow | None:
        return self.get(key).latest

    def close(self) -> None:
        self._db.close()


def _table_row(line: Record) -> tuple[bytes, bytes, float, bool, bytes]:
    input_name = as_blob(str(line.get("input") or ""))
    is_gone = line.get("status", GONE) == GONE
    return as_blob(line["source"]), input_name, line["time"], is_gone, marshal.dumps(line)


def _loaded(body: bytes) -> ScanRow:
    return ScanRow.from_record(marshal.loads(body))
