"""A table that says where each source's latest ledger line is. It is an SQLite database in memory.

A fork in the middle of a call to SQLite would leave its locks held in the child, so each call delays forks.
"""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from sureframe.forks import no_fork

_SCHEMA = """
create table lines (hash integer primary key, time real, file integer, offset integer);
create table state (json text);
"""
_ADD = """
insert into lines values (?, ?, ?, ?) on conflict (hash) do update
set time = excluded.time, file = excluded.file, offset = excluded.offset where excluded.time >= time
"""
_ROWS_AT_ONCE = 10_000


class LinePlace(NamedTuple):
    file: int
    """The number of one writer's file."""
    offset: int


class LineTable:
    """Not thread-safe. ``path`` is a file that ``save`` wrote. A source is known by a 64-bit hash of its key."""

    def __init__(self, path: str | None = None) -> None:
        with no_fork():
            self._db = sqlite3.connect(":memory:", check_same_thread=False)
            if path is None:
                self._db.executescript(_SCHEMA)
                return
            # As immutable, the file needs no lock. It is copied, since another reader may remove it at any time.
            with closing(sqlite3.connect(f"{Path(path).as_uri()}?immutable=1&mode=ro", uri=True)) as stored:
                stored.backup(self._db)

    def __del__(self) -> None:
        self._db.close()

    def add(self, lines: Sequence[tuple[str, float, LinePlace]]) -> None:
        """Take in sources, times and places. Of a source's lines the latest holds, and of equals the last."""
        rows = [(_hash(source), float(time), *place) for source, time, place in lines]
        with no_fork(), self._db:
            self._db.executemany(_ADD, rows)

    def find(self, source: str) -> LinePlace | None:
        with no_fork():
            found = self._db.execute(
                "select file, offset from lines where hash = ?", (_hash(source),)
            ).fetchall()
        if not found:
            return None
        return LinePlace(*found[0])

    def places(self) -> Iterator[LinePlace]:
        """Each line's place, in order."""
        with no_fork():
            cursor = self._db.execute("select file, offset from lines order by file, offset")
        while True:
            with no_fork():
                rows = cursor.fetchmany(_ROWS_AT_ONCE)
            if not rows:
                return
            yield from map(LinePlace._make, rows)

    def state(self) -> str:
        """The text that was saved with the table."""
        with no_fork():
            return str(self._db.execute("select json from state").fetchall()[0][0])

    def save(self, path: str, state: str) -> None:
        with no_fork(), closing(sqlite3.connect(path)) as stored:
            with self._db:
                self._db.execute("delete from state")
                self._db.execute("insert into state values (?)", (state,))
            stored.execute("pragma synchronous = off")
            self._db.backup(stored)


def _hash(source: str) -> int:
    digest = hashlib.blake2b(source.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
