"""The rows that scans have stored in a folder: one for each file and each input that lists it."""

from __future__ import annotations

import itertools
import marshal
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import Any

from sureframe.jobs.store import Record
from sureframe.quarantine.journal import Journal

FORMAT_VERSION = 1
GONE = "gone"
"""The status that cancels a file's row for one input, or for every input if it names none."""
PLACE = ("input", "label", "rows")
"""The fields of a row that come from the manifest."""


def scan_journal(folder: str) -> Journal:
    """Rows are kept apart from the ledger, so that good files cost a training job nothing."""
    return Journal(os.path.join(folder, "scan"), "rows", FORMAT_VERSION)


def time_after(previous: float) -> float:
    """The time for a record that must outrank one of that time, whatever machine's clock dated that."""
    return max(time.time(), previous + 0.001)


def listing(rows: list[list[Any]]) -> Record:
    """The fields that say how a manifest lists a file. ``rows`` is left out if one row takes the whole file."""
    label = rows[0][0]
    if rows == [[label, 0.0, None]]:
        return {"label": label}
    return {"label": label, "rows": rows}


def listed_rows(row: Record) -> list[list[Any]]:
    """The reverse of ``listing``."""
    return row.get("rows") or [[row.get("label"), 0.0, None]]


def place_of(row: Record) -> Record:
    return {name: row[name] for name in PLACE if name in row}


def with_place(row: Record, place: Record) -> Record:
    """What the row says of the file, as another input lists it."""
    return {name: value for name, value in row.items() if name not in PLACE} | place


class ScannedFile:
    """The latest lines about one file."""

    def __init__(self, key: str, lines: Iterable[Record]) -> None:
        self.key = key
        self.time = 0.0
        """Of the latest line, which a new one must outrank."""
        self.rows: list[Record] = []
        """One for each input that lists the file, the latest first. What that one says of the file holds."""
        for line in sorted(lines, key=lambda line: float(line["time"])):
            self.time = line["time"]
            if line.get("status", GONE) != GONE:
                self.rows.insert(0, line)
            elif "input" not in line:
                self.rows.clear()

    @property
    def latest(self) -> Record | None:
        return self.rows[0] if self.rows else None

    def row_of(self, input_name: str) -> Record | None:
        return next((row for row in self.rows if row.get("input") == input_name), None)


class ScanRows:
    """A temporary table on disk. It is private to one thread of one process, and vanishes when closed."""

    def __init__(self, folder: str) -> None:
        self.journal = scan_journal(folder)
        self._db = sqlite3.connect("")
        self._db.execute(
            "create table lines (source blob, input blob, time real, body blob, unique (source, input))"
        )
        self.update()

    def update(self) -> None:
        """Take in what the journal has gained since it was last read."""
        self._db.executemany(
            "insert into lines values (?, ?, ?, ?) on conflict (source, input) do update "
            "set time = excluded.time, body = excluded.body where excluded.time >= time",
            (
                (_blob(line["source"]), _blob(str(line.get("input"))), line["time"], marshal.dumps(line))
                for line, _ in self.journal.new_records()
                if isinstance(line.get("source"), str) and isinstance(line.get("time"), int | float)
            ),
        )

    def __iter__(self) -> Iterator[ScannedFile]:
        """In the order of their keys."""
        found = self._db.execute("select source, body from lines order by source")
        for source, lines in itertools.groupby(found, lambda line: line[0]):
            yield ScannedFile(
                source.decode(errors="surrogatepass"), (marshal.loads(body) for _, body in lines)
            )

    def get(self, key: str) -> ScannedFile:
        found = self._db.execute("select body from lines where source = ?", (_blob(key),))
        return ScannedFile(key, (marshal.loads(body) for (body,) in found))

    def latest(self, key: str) -> Record | None:
        return self.get(key).latest

    def close(self) -> None:
        self._db.close()


def _blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
