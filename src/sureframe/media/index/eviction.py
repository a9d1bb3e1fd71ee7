"""Keeps the index cache's folder within its bound, by removing the entries that were used longest ago.

No count is shared between processes. A writer now and then measures the part of the cache that it wrote to, and
trims that part to a little under its share. Names are hashes, so the parts fill evenly.
"""

from __future__ import annotations

import contextlib
import os
import random
import re
from pathlib import Path

VARIABLE = "SUREFRAME_INDEX_CACHE_SIZE"
DEFAULT_BYTES = 5 << 30
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_OUR_FILES = re.compile(r"[0-9a-f]{40}\.index|\.[0-9a-f]{8}\.part")
_SUBFOLDERS = 256
_LEAST_SHARE = 32 << 20
_BLOCK = 4096
_FILLED = 7 / 8
_TRIMS_PER_SHARE = 64
"""How often a part is measured, on average, while its share's worth of entries is written."""
_random = random.SystemRandom()


def bound() -> int:
    """The most bytes that a cache may take. Raises ValueError if the environment gives no size."""
    text = os.environ.get(VARIABLE, "").strip()
    if not text:
        return DEFAULT_BYTES
    size = _SIZE.fullmatch(text)
    if size is None:
        raise ValueError(f"{VARIABLE}={text!r} is not allowed: give a size, such as 500MB or 20GiB")
    base = 1000
    if size[3]:
        base = 1024
    power = " kmgt".index((size[2] or " ").lower())
    return int(float(size[1]) * base**power)


class Evictor:
    def __init__(self, folder: str, most_bytes: int) -> None:
        self._folder = folder
        self._parts = min(_SUBFOLDERS, 1 << max(0, (most_bytes // _LEAST_SHARE).bit_length() - 1))
        self._share = most_bytes // self._parts
        # A small cache is quick to measure, so one whose bound was lowered shrinks at the first write.
        self._is_due = self._parts == 1

    def has_room_for(self, size: int) -> bool:
        return _on_disk(size) <= self._share * _FILLED

    def wrote(self, path: Path, size: int) -> None:
        if self._is_due or _random.random() * self._share <= _on_disk(size) * _TRIMS_PER_SHARE:
            self._is_due = False
            self._trim(int(path.parent.name, 16) % self._parts)

    def _trim(self, part: int) -> None:
        files: list[tuple[int, int, str]] = []
        total = 0
        for number in range(part, _SUBFOLDERS, self._parts):
            found = _files_in(os.path.join(self._folder, f"{number:02x}"))
            files += found
            total += sum(size for _, size, _ in found)
            if total > self._share + 2 * _LEAST_SHARE:
                self._is_due = True  # A sample is waiting, so the next write goes on with the rest.
                break
        for _, size, path in sorted(files):
            if total <= self._share * _FILLED:
                return
            total -= size
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                os.unlink(path)


def _files_in(folder: str) -> list[tuple[int, int, str]]:
    """The mtime, size and path of each entry, and of each temporary file that a killed writer may have left."""
    files = []
    with contextlib.suppress(OSError), os.scandir(folder) as listed:
        for file in listed:
            if _OUR_FILES.fullmatch(file.name):
                with contextlib.suppress(OSError):
                    found = file.stat(follow_symlinks=False)
                    files.append((found.st_mtime_ns, _on_disk(found.st_size), file.path))
    return files


def _on_disk(size: int) -> int:
    return max(1, -(-size // _BLOCK)) * _BLOCK
