"""A temporary table on disk, so that a job over millions of files holds none of them in memory."""

from __future__ import annotations

import json
import marshal
import sqlite3
from collections.abc import Iterator
from typing import Any

from sureframe.quarantine.journal import Journal
from sureframe.storage.members import ListedMember, Member
from sureframe.storage.sources import SourceLike

Record = dict[str, Any]


class Store:
    """Records by name. It is private to one thread of one process, and vanishes when closed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("create table records (name blob unique, time real, body blob)")

    @classmethod
    def of(cls, journal: Journal) -> Store:
        """The latest record of each source."""
        store = cls()
        store.update(journal)
        return store

    def update(self, journal: Journal) -> None:
        """Take in what the journal has gained since it was last read."""
        self._db.executemany(
            "insert into records values (?, ?, ?) on conflict (name) do update "
            "set time = excluded.time, body = excluded.body where excluded.time >= time",
            (
                (_key(record["source"]), record["time"], marshal.dumps(record))
                for record, _ in journal.new_records()
                if isinstance(record.get("source"), str) and isinstance(record.get("time"), int | float)
            ),
        )

    def __len__(self) -> int:
        return int(self._db.execute("select count(*) from records").fetchone()[0])

    def __iter__(self) -> Iterator[Record]:
        """In the order of arrival."""
        return (_loaded(body) for (body,) in self._db.execute("select body from records order by rowid"))

    def by_name(self) -> Iterator[Record]:
        return (_loaded(body) for (body,) in self._db.execute("select body from records order by name"))

    def get(self, name: str) -> Record | None:
        found = self._db.execute("select body from records where name = ?", (_key(name),)).fetchone()
        return None if found is None else _loaded(found[0])

    def add(self, name: str, record: Record) -> bool:
        """False, with nothing changed, if the name is taken."""
        row = _key(name), json.dumps(record)
        return self._db.execute("insert or ignore into records values (?, 0, ?)", row).rowcount > 0

    def put(self, name: str, record: Record) -> None:
        self._db.execute("insert or replace into records values (?, 0, ?)", (_key(name), json.dumps(record)))

    def close(self) -> None:
        self._db.close()


class Files:
    """A manifest's distinct files, each with the rows that list it. It is private and temporary, as a Store is."""

    def __init__(self) -> None:
        self._sources = _Sources()
        self._db = sqlite3.connect("")
        self._db.execute("create table files (name blob unique, source text)")
        self._db.execute("create table rows (name blob, body text)")
        self._db.execute("create index names on rows (name)")

    def __len__(self) -> int:
        return int(self._db.execute("select count(*) from files").fetchone()[0])

    def __iter__(self) -> Iterator[tuple[str, SourceLike]]:
        """Each file's key and source, in the manifest's order."""
        for name, packed in self._db.execute("select name, source from files order by rowid"):
            yield name.decode(errors="surrogatepass"), self._sources.unpack(json.loads(packed))

    def each_key(self) -> Iterator[str]:
        for (name,) in self._db.execute("select name from files order by rowid"):
            yield name.decode(errors="surrogatepass")

    def add(self, key: str, source: SourceLike, row: list[Any]) -> None:
        packed = json.dumps(self._sources.pack(source))
        self._db.execute("insert or ignore into files values (?, ?)", (_key(key), packed))
        self._db.execute("insert into rows values (?, ?)", (_key(key), json.dumps(row)))

    def rows(self, key: str) -> list[list[Any]]:
        found = self._db.execute("select body from rows where name = ? order by rowid", (_key(key),))
        return [json.loads(body) for (body,) in found]

    def close(self) -> None:
        self._db.close()


def _loaded(body: bytes | str) -> Record:
    """A journal's records have been parsed once already, so they are kept in a form that loads faster than JSON."""
    record: Record = marshal.loads(body) if isinstance(body, bytes) else json.loads(body)
    return record


def _key(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


class _Sources:
    """Turns each source into something that JSON can hold, and back. Those that aren't text stay in memory."""

    def __init__(self) -> None:
        self._objects: list[SourceLike] = []

    def pack(self, source: SourceLike) -> object:
        if isinstance(source, ListedMember):
            return [source.url, *source.member]
        if isinstance(source, str):
            return source
        self._objects.append(source)
        return len(self._objects) - 1

    def unpack(self, packed: Any) -> SourceLike:
        if isinstance(packed, list):
            return ListedMember(packed[0], Member(*packed[1:]))
        return packed if isinstance(packed, str) else self._objects[packed]
