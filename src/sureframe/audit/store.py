"""Temporary tables on disk, so that a job over millions of files holds none of them in memory.

Each is private to one thread of one process, and vanishes when closed.
"""

from __future__ import annotations

import itertools
import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from sureframe.ledger.journal import Journal
from sureframe.storage.local_file import FileVersion
from sureframe.storage.members.listed import ListedMember
from sureframe.storage.sources import SourceLike

T = TypeVar("T")
Record = dict[str, Any]
"""A JSON object, as a line of a journal holds one."""


class ListedRow(NamedTuple):
    """What one row of a manifest asks of its file."""

    label: str | None
    start: float = 0.0
    end: float | None = None


def version_in(record: Record) -> FileVersion | None:
    size = record.get("size")
    if not isinstance(size, int):
        return None
    return FileVersion(size, record.get("mtime"), record.get("ctime"))


def dated_records(journal: Journal) -> Iterator[Record]:
    """What the journal has gained since it was last read, less any line that lacks its source or its time."""
    for record, _ in journal.new_records():
        if isinstance(record.get("source"), str) and isinstance(record.get("time"), int | float):
            yield record


class Store(Generic[T]):
    """Values by name."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("create table items (name blob unique, time real, body blob)")

    @staticmethod
    def of(journal: Journal) -> Store[Record]:
        """The latest record of each source."""
        store = Store[Record]()
        store.update(journal)
        return store

    def update(self: Store[Record], journal: Journal) -> bool:
        """Returns whether the journal had anything new."""
        done = self._db.executemany(
            "insert into items values (?, ?, ?) on conflict (name) do update "
            "set time = excluded.time, body = excluded.body where excluded.time >= time",
            ((as_blob(one["source"]), one["time"], pickle.dumps(one)) for one in dated_records(journal)),
        )
        return done.rowcount > 0

    def __len__(self) -> int:
        return int(self._db.execute("select count(*) from items").fetchone()[0])

    def __contains__(self, name: str) -> bool:
        return self._db.execute("select 1 from items where name = ?", (as_blob(name),)).fetchone() is not None

    def __iter__(self) -> Iterator[T]:
        """In the order of arrival."""
        return (pickle.loads(body) for (body,) in self._db.execute("select body from items order by rowid"))

    def by_name(self) -> Iterator[T]:
        return (pickle.loads(body) for (body,) in self._db.execute("select body from items order by name"))

    def get(self, name: str) -> T | None:
        found = self._db.execute("select body from items where name = ?", (as_blob(name),)).fetchone()
        if found is None:
            return None
        value: T = pickle.loads(found[0])
        return value

    def add(self, name: str, value: T) -> bool:
        """False, with nothing changed, if the name is taken."""
        item = (as_blob(name), pickle.dumps(value))
        return self._db.execute("insert or ignore into items values (?, 0, ?)", item).rowcount > 0

    def put(self, name: str, value: T) -> None:
        self._db.execute(
            "insert or replace into items values (?, 0, ?)", (as_blob(name), pickle.dumps(value))
        )

    def close(self) -> None:
        self._db.close()


class Files:
    """The distinct files of one or more inputs, each with the rows that list it. Inputs go by number."""

    def __init__(self) -> None:
        self._objects: list[SourceLike] = []
        """Sources such as bytes and open files stay in memory, and the table has their places here."""
        self._db = sqlite3.connect("")
        self._db.execute("create table files (name blob unique, source blob)")
        self._db.execute("create table rows (name blob, input int, body blob)")
        self._db.execute("create index names on rows (name)")

    def __len__(self) -> int:
        return int(self._db.execute("select count(*) from files").fetchone()[0])

    def __iter__(self) -> Iterator[tuple[str, SourceLike]]:
        """Each file's key and source, in the manifest's order."""
        for name, body in self._db.execute("select name, source from files order by rowid"):
            source = pickle.loads(body)
            if isinstance(source, int):
                source = self._objects[source]
            yield as_text(name), source

    def each_key(self) -> Iterator[str]:
        return (as_text(name) for (name,) in self._db.execute("select name from files order by rowid"))

    def add(self, key: str, source: SourceLike, row: ListedRow, input_number: int = 0) -> None:
        stored: object = source
        if not isinstance(source, str | ListedMember):
            stored = len(self._objects)
            self._objects.append(source)
        self._db.execute("insert or ignore into files values (?, ?)", (as_blob(key), pickle.dumps(stored)))
        self._db.execute(
            "insert into rows values (?, ?, ?)", (as_blob(key), input_number, pickle.dumps(tuple(row)))
        )

    def rows(self, key: str) -> tuple[ListedRow, ...]:
        found = self._db.execute("select body from rows where name = ? order by rowid", (as_blob(key),))
        return tuple(ListedRow(*pickle.loads(body)) for (body,) in found)

    def rows_by_input(self, key: str) -> dict[int, tuple[ListedRow, ...]]:
        found = self._db.execute(
            "select input, body from rows where name = ? order by rowid", (as_blob(key),)
        )
        return {
            number: tuple(ListedRow(*pickle.loads(body)) for _, body in rows)
            for number, rows in itertools.groupby(found, lambda row: row[0])
        }

    def counts_by_input(self) -> dict[int, int]:
        """How many files each input lists."""
        return dict(self._db.execute("select input, count(distinct name) from rows group by input"))

    def close(self) -> None:
        self._db.close()


def as_blob(name: str) -> bytes:
    """SQLite's text can't hold the stray bytes of a file's name."""
    return name.encode(errors="surrogatepass")


def as_text(blob: bytes) -> str:
    return blob.decode(errors="surrogatepass")
