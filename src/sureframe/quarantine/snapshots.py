"""Stores a reader's line table, so that the next process need not parse the whole ledger.

A snapshot is derived from the ledger, and one that is torn, damaged or out of date is passed over. Each has a name
of its own and a checksum, so storing one needs no lock, no appending and no renaming.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import time
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sureframe.quarantine.line_table import ROW_BYTES, LineTable

FORMAT_VERSION = 1
_MAGIC = b"sureframe ledger lines\n"
_CRC_BYTES = 4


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
        self._folder, self._prefix = folder, f"lines-{FORMAT_VERSION}-{ledger_version}"
        self._name = re.compile(rf"{self._prefix}-\d+-(\d+)-\w+\.table")
        self._tried: set[str] = set()

    def load(self) -> Snapshot | None:
        """The newest whole snapshot that this object has not yet tried."""
        while untried := self._names().keys() - self._tried:
            self._tried.add(name := max(untried))
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                return _read(os.path.join(self._folder, name))
        return None

    def store(self, snapshot: Snapshot, slack: int) -> None:
        """Replace the earlier ones, unless another reader has just stored one that lacks under ``slack`` bytes."""
        earlier, covered = self._names(), sum(state.read for state in snapshot.files.values())
        is_stored = any(
            0 <= covered - earlier[name] + slack <= 2 * slack for name in earlier.keys() - self._tried
        )
        self._tried.update(earlier)
        if is_stored:
            return
        self._tried.add(name := f"{self._prefix}-{time.time_ns()}-{covered}-{secrets.token_hex(4)}.table")
        try:
            os.makedirs(self._folder, exist_ok=True)
            _write(os.path.join(self._folder, name), snapshot)
            # Only those that were begun before this one are removed, so two readers never remove each other's.
            unwanted = list(earlier)
        except OSError:
            unwanted = [name]
        for name in unwanted:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._folder, name))

    def _names(self) -> dict[str, int]:
        """Each snapshot's name, with the number of the ledger's bytes that it covers."""
        try:
            return {
                found[0]: int(found[1])
                for found in map(self._name.fullmatch, os.listdir(self._folder))
                if found
            }
        except OSError:
            return {}


def _write(path: str, snapshot: Snapshot) -> None:
    header = json.dumps({"version": FORMAT_VERSION, "files": snapshot.files, "skipped": snapshot.skipped})
    head, columns = _MAGIC + header.encode() + b"\n", snapshot.table.columns.reshape(-1).data
    with open(path, "wb") as file:
        file.write(head)
        file.write(columns)
        file.write(zlib.crc32(columns, zlib.crc32(head)).to_bytes(_CRC_BYTES, "little"))


def _read(path: str) -> Snapshot:
    with open(path, "rb") as file:
        head = file.read(len(_MAGIC)) + file.readline()
        columns = np.empty(3 * ((os.fstat(file.fileno()).st_size - len(head)) // ROW_BYTES), np.uint64)
        file.readinto(columns.data)
        if file.read() != zlib.crc32(columns.data, zlib.crc32(head)).to_bytes(_CRC_BYTES, "little"):
            raise ValueError("the snapshot is torn or damaged")
    header = json.loads(head.removeprefix(_MAGIC))
    files = {name: FileState(*state) for name, state in header["files"].items()}
    return Snapshot(LineTable(columns.reshape(3, -1)), files, header["skipped"] and tuple(header["skipped"]))
