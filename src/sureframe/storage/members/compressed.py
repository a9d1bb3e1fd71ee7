"""Reads a compressed file at any offset of its content."""

from __future__ import annotations

import bisect
import bz2
import lzma
import zlib
from typing import IO, Any, NamedTuple

from sureframe.forks import Locked

MOST_CHECKPOINTS = 2048
"""Each takes about 50 KB."""
_CLOSEST_CHECKPOINTS = 128 << 10
_INPUT_CHUNK = 16 << 10
_OUTPUT_CHUNK = 64 << 10
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


class _Checkpoint(NamedTuple):
    """A place from which a gzip file can be inflated."""

    content_offset: int
    file_offset: int
    inflater: Any


class Checkpoints(Locked):
    """The checkpoints of every gzip file that this process has read.

    When there are too many, every other one is dropped. So a large dataset's reads get slower evenly, where an LRU
    cache would leave a shuffled epoch to inflate most shards from their start.
    """

    def __init__(self, most: int = MOST_CHECKPOINTS) -> None:
        super().__init__()
        self._most = most
        self._spacing = _CLOSEST_CHECKPOINTS
        self._count = 0
        self._files: dict[object, list[_Checkpoint]] = {}

    def before(self, file: object, offset: int) -> _Checkpoint | None:
        with self._lock:
            points = self._files.get(file, [])
            place = bisect.bisect_right(points, offset, key=lambda point: point.content_offset)
            return points[place - 1] if place else None

    def offer(self, file: object, point: _Checkpoint) -> None:
        """Keep a copy, if it is far enough past the file's last one."""
        with self._lock:
            points = self._files.get(file)
            last = points[-1].content_offset if points else 0
            if point.content_offset < last + self._spacing:
                return
            self._files.setdefault(file, []).append(point._replace(inflater=point.inflater.copy()))
            self._count += 1
            if self._count > self._most:
                self._spacing *= 2
                self._files = {name: kept[1::2] for name, kept in self._files.items() if len(kept) > 1}
                self._count = sum(map(len, self._files.values()))


_checkpoints = Checkpoints()


class Content:
    """The bytes of a file. A read past the end, or past damage to a compressed stream, comes back short."""

    is_compressed = False
    fault: str | None = None
    """Why a compressed stream ended early, once a read has got there."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, at: int, count: int) -> bytes:
        self._file.seek(at)
        return self._file.read(count)


def content_of(file: IO[bytes], version: object | None, checkpoints: Checkpoints = _checkpoints) -> Content:
    """The compression is told by the first bytes. ``version`` names these very bytes, or is None if nothing does."""
    file.seek(0)
    head = file.read(10)
    file.seek(0)
    if head.startswith(b"\x1f\x8b\x08"):
        return _Gzip(file, version, Checkpoints() if version is None else checkpoints)
    if head.startswith(b"BZh") and head[4:] == b"1AY&SY":
        return _Sequential(bz2.BZ2File(file))
    if head.startswith(b"\xfd7zXZ\0"):
        return _Sequential(lzma.LZMAFile(file))
    return Content(file)


class _Sequential(Content):
    """These decoders can't be copied, so each new reader starts from the beginning."""

    is_compressed = True

    def read(self, at: int, count: int) -> bytes:
        try:
            return super().read(at, count)
        except (EOFError, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None) is not None:
                raise  # It is the disk's error, and not the stream's.
            self.fault = f"its compressed data is cut off or damaged ({error})"
            return b""


class _Gzip(Content):
    is_compressed = True

    def __init__(self, file: IO[bytes], version: object, checkpoints: Checkpoints) -> None:
        super().__init__(file)
        self._version = version
        self._checkpoints = checkpoints
        self._restart(None)

    def read(self, at: int, count: int) -> bytes:
        nearest = self._checkpoints.before(self._version, at)
        if at < self._offset or (nearest is not None and nearest.content_offset > self._offset):
            self._restart(nearest)
        while self._offset < at:
            if not self._inflate(at - self._offset):
                return b""
        parts = []
        while self._offset < at + count:
            parts.append(self._inflate(at + count - self._offset))
            if not parts[-1]:
                break
        return b"".join(parts)

    def _restart(self, point: _Checkpoint | None) -> None:
        point = point or _Checkpoint(0, 0, zlib.decompressobj(_GZIP_WINDOW))
        self._offset = point.content_offset
        self._file_offset = point.file_offset
        self._inflater = point.inflater.copy()
        self._pending = b""
        """Bytes that have been read from the file, and not yet inflated."""

    def _inflate(self, most: int) -> bytes:
        """The next bytes, or none at the end."""
        while True:
            is_at_end = not self._pending and not self._take_input()
            if self._inflater.eof:
                # Another gzip stream may follow, as after `cat`, or padding.
                self._pending = self._pending.lstrip(b"\0")
                if is_at_end:
                    return b""
                if not self._pending:
                    continue
                self._inflater = zlib.decompressobj(_GZIP_WINDOW)
            try:
                data: bytes = self._inflater.decompress(self._pending, min(most, _OUTPUT_CHUNK))
            except zlib.error as error:
                self.fault = f"its compressed data is damaged ({error})"
                return b""
            self._pending = (
                self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
            )
            self._offset += len(data)
            if data:
                point = _Checkpoint(self._offset, self._file_offset - len(self._pending), self._inflater)
                self._checkpoints.offer(self._version, point)
                return data
            if is_at_end and not self._inflater.eof:
                self.fault = "it is cut off"
                return b""

    def _take_input(self) -> bool:
        self._file.seek(self._file_offset)
        self._pending = self._file.read(_INPUT_CHUNK)
        self._file_offset += len(self._pending)
        return bool(self._pending)
