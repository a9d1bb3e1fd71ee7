"""A folder of append-only JSON Lines files, one for each writer. It needs no lock, so it is safe on NFS."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from sureframe.events import emit


class Journal:
    """Not thread-safe. Every line carries ``version``; lines of a later one are skipped, with a warning."""

    def __init__(self, folder: str, prefix: str, version: int) -> None:
        self.folder, self._prefix, self._version = folder, prefix, version
        self._own: tuple[int, str] | None = None
        self._read: dict[str, int] = {}
        self._warned_of_version = False

    def append(self, record: Mapping[str, Any]) -> None:
        """Once this returns the line survives the process. Closing the file is what sends it over NFS."""
        line, own, self._own = self.encode(record), self._own, None
        if own is not None and own[0] == os.getpid():
            # After an error the line may be torn, or the mount may allow no appending, so a new file takes it.
            with contextlib.suppress(OSError):
                _write(own[1], "ab", line)
                self._own = own
        if self._own is None:
            os.makedirs(self.folder, exist_ok=True)
            path = os.path.join(self.folder, f"{self._prefix}-{os.getpid()}-{secrets.token_hex(6)}.jsonl")
            _write(path, "wb", line)
            self._own = os.getpid(), path
        with contextlib.suppress(OSError):
            os.utime(self.folder)  # Readers watch the folder's mtime.

    def encode(self, record: Mapping[str, Any]) -> bytes:
        return json.dumps({"version": self._version, **record}, separators=(",", ":")).encode() + b"\n"

    def new_records(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Yield each record not yet returned, with its line. Files and lines that can't be read are skipped."""
        try:
            names = sorted(os.listdir(self.folder))
        except OSError:
            return
        for name in names:
            if name.startswith(f"{self._prefix}-") and name.endswith(".jsonl"):
                with contextlib.suppress(OSError):
                    yield from self._tail(name)

    def _tail(self, name: str) -> Iterator[tuple[dict[str, Any], bytes]]:
        path, done = os.path.join(self.folder, name), self._read.get(name, 0)
        if os.path.getsize(path) <= done:
            return
        with open(path, "rb") as file:
            file.seek(done)
            for line in file:
                try:
                    record = json.loads(line.decode())
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n"):
                        return  # The line is torn, or still being written.
                    record = None
                self._read[name] = done = done + len(line)
                if not isinstance(record, dict) or not isinstance(record.get("version"), int):
                    continue
                if record["version"] <= self._version:
                    yield record, line
                elif not self._warned_of_version:
                    self._warned_of_version = True
                    emit("warning", "newer_format_skipped", file=path, version=record["version"])


def _write(path: str, mode: str, line: bytes) -> None:
    try:
        with open(path, mode) as file:
            file.write(line)
    except OSError:
        with contextlib.suppress(OSError):
            if not os.path.getsize(path):
                os.unlink(path)
        raise
