"""A source's bytes, read by range and cached in blocks."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable

from sureframe.errors import StorageError
from sureframe.storage.heartbeat import Heartbeat

BLOCK = 32 * 1024
_KEPT_BLOCKS = 512
_FINGERPRINT_SPAN = 16 * 1024
_ZERO_STRIDE, _ZEROS = 128, re.compile(b"\0\0\0\0+")

Fetch = Callable[[int, int], bytes]
"""Returns exactly the bytes at an offset and of a length, or raises StorageError."""


class BlockCache:
    """A thread-safe LRU cache with read-ahead.

    After one fetch fails, all later fetches fail, so that an error is never taken for the end of the file.
    """

    def __init__(self, fetch: Fetch, size: int, heartbeat: Heartbeat, *, remote: bool) -> None:
        self.size = size
        self.heartbeat = heartbeat
        self.remote = remote
        self.fault: StorageError | None = None
        self.zero_spans: set[tuple[int, int]] = set()
        """Roughly where the bytes read so far may hold a sector of zeros. Only some bytes are looked at."""
        self._fetch = fetch
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._lock = threading.Lock()
        self._ahead = self._least_ahead = 2 if remote else 1
        self._most_ahead = 64 if remote else 4
        self._next = -1
        self._fetched = 0

    def read(self, at: int, count: int) -> bytes:
        end = min(self.size, at + count)
        with self._lock:
            number, start = divmod(at, BLOCK)
            if at < end <= at - start + BLOCK:
                return self._block(number, end)[start : start + end - at]
            return b"".join(
                self._block(number, end)[max(0, at - number * BLOCK) : end - number * BLOCK]
                for number in range(at // BLOCK, -(-end // BLOCK) if at < end else 0)
            )

    def check(self) -> None:
        """Raise the error of the fetch that failed, if one did."""
        if self.fault is not None:
            raise self.fault

    def _block(self, number: int, wanted_end: int) -> bytes:
        if number not in self._blocks:
            self.check()
            growing = min(self._most_ahead, self._ahead + (self._ahead + 1) // 2)
            self._ahead = growing if number == self._next else self._least_ahead
            count = min(_KEPT_BLOCKS, max(self._ahead, -(-wanted_end // BLOCK) - number))
            count = next((step for step in range(count) if number + step in self._blocks), count)
            self._load(number, count)
        self._blocks.move_to_end(number)
        return self._blocks[number]

    def _load(self, number: int, count: int) -> None:
        self.heartbeat.set_waiting(True)
        try:
            data = self._fetch(number * BLOCK, min(count * BLOCK, self.size - number * BLOCK))
        except StorageError as error:
            self.fault = error
            raise
        finally:
            # A demuxer that reads the same bytes for ever is not making progress.
            self._fetched += count * BLOCK
            if self._fetched <= 16 * self.size:
                self.heartbeat.beat()
            self.heartbeat.set_waiting(False)
        self._next, at = number + count, number * BLOCK
        for run in _ZEROS.finditer(data[::_ZERO_STRIDE]):
            self.zero_spans.add((at + _ZERO_STRIDE * (run.start() - 1), at + _ZERO_STRIDE * run.end()))
        for step in range(count):
            self._blocks[number + step] = data[step * BLOCK : (step + 1) * BLOCK]
        while len(self._blocks) > _KEPT_BLOCKS:
            self._blocks.popitem(last=False)


class BlockCacheFile:
    """The file object that FFmpeg reads. It has no name, so only the content decides the format.

    A failed read looks like the end of the file. Callers must use ``BlockCache.check`` to tell the two apart.
    ``patch`` is an offset, and the bytes that FFmpeg is to find there in place of the file's own.
    """

    def __init__(self, content: BlockCache, patch: tuple[int, bytes] | None = None) -> None:
        self._content, self._patch = content, patch
        self._at = 0

    def read(self, count: int) -> bytes:
        try:
            data = self._content.read(self._at, min(count, BLOCK - self._at % BLOCK))
        except StorageError:
            return b""
        if self._patch is not None:
            start, new = self._patch[0] - self._at, self._patch[1]
            if -len(new) < start < len(data):
                data = (data[: max(0, start)] + new[max(0, -start) :] + data[start + len(new) :])[: len(data)]
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (0, self._at, self._content.size)[whence]
        if not 0 <= at < 1 << 62:
            return -1
        self._at = at
        return at

    def tell(self) -> int:
        return self._at


def fingerprint(fetch: Fetch, size: int) -> str:
    """A hash of the source's first and last 16 KiB."""
    span = min(size, _FINGERPRINT_SPAN)
    ends = fetch(0, span) + fetch(size - span, span) if span else b""
    return hashlib.sha256(ends).hexdigest()[:32]
