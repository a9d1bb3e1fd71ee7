"""Stores a reader's line table, so that the next process need not parse the whole ledger.

A snapshot is derived from the ledger, and one that is torn, damaged or out of date is passed over. It is written
once, under a name of its own that holds its checksum, so storing one needs no lock, no appending and no renaming.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sqlite3
import tempfile
import time
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from sureframe.ledger.line_table import LineTable

FORMAT_VERSION = 2
_CHUNK = 1 << 20


class FileState(NamedTuple):
    """How much of one writer's file has been read, and what shows that it has only grown since."""

    number: int
    size: int = 0
    mtime: int = 0
    read: int = 0
    crc: int = 0
    """Of all the bytes read."""
    last_length: int = 0
    last_crc: int = 0
    """Of the last line read."""


@dataclass(frozen=True)
class Snapshot:
    table: LineTable
    files: dict[str, FileState]
    """In the order of their numbers."""
    skipped: tuple[str, int] | None
    """A file with a line of a later version, and that version."""


class Snapshots:
    """The snapshots in a folder that were made by readers of one version of the ledger."""

    def __init__(self, folder: str, ledger_version: int) -> None:
        self._folder = folder
        self._prefix = f"lines-{FORMAT_VERSION}-{ledger_version}"
        self._name = re.compile(rf"{self._prefix}-\d+-(\d+)-[0-9a-f]{{8}}\.sqlite3")
        self._tried: set[str] = set()

    def load(self) -> Snapshot | None:
        """The newest whole snapshot that this object has not yet tried."""
        while True:
            untried = self._names().keys() - self._tried
            if not untried:
                return None
            name = max(untried)
            self._tried.add(name)
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, sqlite3.Error):
                return _read(os.path.join(self._folder, name))

    def store(self, snapshot: Snapshot, slack: int) -> None:
        """Replace the earlier ones, unless another reader has just stored one within ``slack`` bytes of this."""
        earlier = self._names()
        covered = sum(state.read for state in snapshot.files.values())
        is_stored = any(abs(covered - earlier[name]) <= slack for name in earlier.keys() - self._tried)
        self._tried.update(earlier)
        if is_stored:
            return
        with contextlib.suppress(OSError, sqlite3.Error):
            self._write(snapshot, covered)
            # Only those that were begun before this one are removed, so two readers never remove each other's.
            for name in earlier:
                self._remove(name)

    def _write(self, snapshot: Snapshot, covered: int) -> None:
        os.makedirs(self._folder, exist_ok=True)
        # SQLite locks and seeks, which a mounted bucket can't do. So it writes a local file, which is then copied.
        with tempfile.NamedTemporaryFile() as local:
            snapshot.table.save(
                local.name, json.dumps({"files": snapshot.files, "skipped": snapshot.skipped})
            )
            name = f"{self._prefix}-{time.time_ns()}-{covered}-{_checksum(local.name)}.sqlite3"
            self._tried.add(name)
            try:
                shutil.copyfile(local.name, os.path.join(self._folder, name))
            except OSError:
                self._remove(name)
                raise

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._folder, name))

    def _names(self) -> dict[str, int]:
        """Each snapshot's name, with the number of the ledger's bytes that it covers."""
        try:
            matches = map(self._name.fullmatch, os.listdir(self._folder))
        except OSError:
            return {}
        return {found[0]: int(found[1]) for found in matches if found}


def _read(path: str) -> Snapshot:
    # SQLite has no checksums, and would answer from a damaged page.
    if not path.endswith(f"-{_checksum(path)}.sqlite3"):
        raise ValueError("the snapshot is torn or damaged")
    table = LineTable(path)
    state = json.loads(table.state())
    files = {name: FileState(*fields) for name, fields in state["files"].items()}
    skipped = state["skipped"]
    if skipped:
        skipped = tuple(skipped)
    return Snapshot(table, files, skipped)


def _checksum(path: str) -> str:
    crc = 0
    with open(path, "rb") as file:
        for chunk in iter(lambda: file.read(_CHUNK), b""):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"
