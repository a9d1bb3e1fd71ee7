"""A folder of append-only JSON Lines files, one for each writer. It needs no lock, so it is safe on NFS."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from sureframe.events import emit


class Journal:
    """Not thread-safe. Every line carries ``version``; lines of a later one are skipped, with a warning."""

    def __init__(self, folder: str, prefix: str, version: int) -> None:
        self.folder = folder
        self._prefix = prefix
        self.version = version
        self._own: tuple[int, str] | None = None
        self._read: dict[str, int] = {}
        self.skipped: tuple[str, int] | None = None
        """The file and the version of the first line that was of a later version."""

    def append(self, *records: Mapping[str, Any]) -> None:
        """Once this returns the lines survive the process. Closing the file is what sends them over NFS."""
        if records:
            self.write(b"".join(map(self.encode, records)))

    def write(self, lines: bytes) -> None:
        """As ``append``, for records that are already encoded."""
        own = self._own
        self._own = None
        if own is not None and own[0] == os.getpid():
            # After an error a line may be torn, or the mount may allow no appending, so a new file takes them.
            with contextlib.suppress(OSError):
                _write(os.path.join(self.folder, own[1]), "ab", lines)
                self._own = own
        if self._own is None:
            os.makedirs(self.folder, exist_ok=True)
            name = f"{self._prefix}-{os.getpid()}-{secrets.token_hex(6)}.jsonl"
            _write(os.path.join(self.folder, name), "wb", lines)
            self._own = os.getpid(), name
        with contextlib.suppress(OSError):
            os.utime(self.folder)  # Readers watch the folder's mtime.

    def encode(self, record: Mapping[str, Any]) -> bytes:
        return json.dumps({"version": self.version, **record}, separators=(",", ":")).encode() + b"\n"

    def names(self) -> list[str]:
        """The writers' files, in no order. May raise OSError."""
        start = f"{self._prefix}-"
        return [
            name for name in os.listdir(self.folder) if name.startswith(start) and name.endswith(".jsonl")
        ]

    def new_records(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Yield each record not yet returned, with its line. Files and lines that can't be read are skipped."""
        try:
            names = sorted(self.names())
        except OSError:
            return
        for name in names:
            with contextlib.suppress(OSError):
                yield from self._tail(name)

    def lines_in(self, file: BinaryIO) -> Iterator[tuple[dict[str, Any] | None, bytes]]:
        """Each whole line from the file's position on, with its record if it is one of a known version."""
        for line in file:
            try:
                record = json.loads(line.decode())
            except (ValueError, RecursionError):
                if not line.endswith(b"\n"):
                    return  # The line is torn, or still being written.
                record = None
            if not isinstance(record, dict) or not isinstance(record.get("version"), int):
                record = None
            elif record["version"] > self.version:
                self.note_skipped(os.path.basename(file.name), record["version"])
                record = None
            yield record, line

    def note_skipped(self, name: str, version: int) -> None:
        if self.skipped is None:
            self.skipped = name, version
            emit("warning", "newer_format_skipped", file=os.path.join(self.folder, name), version=version)

    def _tail(self, name: str) -> Iterator[tuple[dict[str, Any], bytes]]:
        path = os.path.join(self.folder, name)
        done = self._read.get(name, 0)
        if os.path.getsize(path) <= done:
            return
        with open(path, "rb") as file:
            file.seek(done)
            for record, line in self.lines_in(file):
                done += len(line)
                self._read[name] = done
                if record is not None:
                    yield record, line


def _write(path: str, mode: str, line: bytes) -> None:
    try:
        with open(path, mode) as file:
            file.write(line)
    except OSError:
        with contextlib.suppress(OSError):
            if not os.path.getsize(path):
                os.unlink(path)
        raise
