"""A source's bytes, read by range and cached in blocks."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence

import cachetools

from sureframe.errors import StorageError
from sureframe.storage.heartbeat import Heartbeat

BLOCK = 32 * 1024
_KEPT_BLOCKS = 512
_WINDOW = 1024
"""The most expected blocks that are fetched at once."""
_WIDEST_GAP = 8
"""Fetching this many unwanted blocks costs less than another request."""
_FINGERPRINT_SPAN = 16 * 1024
FINGERPRINTED_BYTES = 2 * _FINGERPRINT_SPAN
_ZERO_STRIDE = 128
_ZEROS = re.compile(b"\0\0\0\0+")

Fetch = Callable[[int, int], bytes]
"""Returns exactly the bytes at an offset and of a length, or raises StorageError."""
FetchAll = Callable[[Sequence[tuple[int, int]]], list[bytes]]
"""The same for several offsets and lengths at once."""


class BlockCache:
    """A thread-safe LRU cache with read-ahead.

    After one fetch fails, all later fetches fail, so that an error is never taken for the end of the file.
    ``fetch_all`` is given for storage that is slow to answer, and makes ``expect`` take effect.
    """

    def __init__(
        self,
        fetch: Fetch,
        size: int,
        heartbeat: Heartbeat,
        *,
        remote: bool,
        fetch_all: FetchAll | None = None,
    ) -> None:
        self.size = size
        self.heartbeat = heartbeat
        self.remote = remote
        self.fault: StorageError | None = None
        self.zero_spans: set[tuple[int, int]] = set()
        """Roughly where the bytes read so far may hold a sector of zeros. Only some bytes are looked at."""
        self._fetch = fetch
        self._fetch_all = fetch_all
        self.plans_reads = fetch_all is not None
        self._expected: list[range] = []
        if fetch_all is None:
            capacity = _KEPT_BLOCKS
        else:
            capacity = 2 * _WINDOW
        self._blocks: cachetools.LRUCache[int, bytes] = cachetools.LRUCache(capacity)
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
            if at >= end:
                return b""
            return b"".join(
                self._block(number, end)[max(0, at - number * BLOCK) : end - number * BLOCK]
                for number in range(at // BLOCK, -(-end // BLOCK))
            )

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        """Say which bytes will be read, as starts and ends. When one is first missed, they are fetched together."""
        if not self.plans_reads:
            return
        merged: list[range] = []
        for start, end in sorted(spans):
            blocks = range(max(0, start) // BLOCK, -(-min(end, self.size) // BLOCK))
            if merged and blocks.start <= merged[-1].stop + _WIDEST_GAP:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, blocks.stop))
            elif blocks:
                merged.append(blocks)
        with self._lock:
            step = _WINDOW // 2
            self._expected = [
                blocks[at : at + step] for blocks in merged for at in range(0, len(blocks), step)
            ]

    def prefetch(self, span: tuple[int, int]) -> None:
        """Fetch those bytes now, as far as they fit the window. What was expected before still is."""
        earlier = self._expected
        self.expect([span])
        with self._lock:
            self.check()
            if self._expected:
                missing = self._take_expected(self._expected[0].start)
                if missing:
                    self._load(missing)
            self._expected += earlier

    def read_once(self, at: int, count: int) -> bytes:
        """Just those bytes, which must lie within the source, past the cache."""
        self.heartbeat.set_waiting(True)
        try:
            return self._fetch(at, count)
        finally:
            self.heartbeat.set_waiting(False)

    def read_each(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """As ``read_once`` for each offset and length. Where storage is slow to answer, they are fetched together."""
        if self._fetch_all is None or not ranges:
            return [self.read_once(*one) for one in ranges]
        self.heartbeat.set_waiting(True)
        try:
            return self._fetch_all(ranges)
        finally:
            self.heartbeat.set_waiting(False)

    def clear(self) -> None:
        """Free the blocks."""
        with self._lock:
            self._blocks.clear()
            self.zero_spans.clear()
            self._next = -1
            self._fetched = 0

    def check(self) -> None:
        """Raise the error of the fetch that failed, if one did."""
        if self.fault is not None:
            raise self.fault

    def _block(self, number: int, wanted_end: int) -> bytes:
        if number not in self._blocks:
            self.check()
            self._load(self._take_expected(number) or [self._read_ahead(number, wanted_end)])
        return self._blocks[number]

    def _read_ahead(self, number: int, wanted_end: int) -> range:
        growing = min(self._most_ahead, self._ahead + (self._ahead + 1) // 2)
        self._ahead = growing if number == self._next else self._least_ahead
        count = min(_KEPT_BLOCKS, max(self._ahead, -(-wanted_end // BLOCK) - number))
        count = next((step for step in range(count) if number + step in self._blocks), count)
        return range(number, number + count)

    def _take_expected(self, number: int) -> list[range]:
        """The missing blocks of the expected span that holds this one, and of as many others as fit the window."""
        first = next((place for place, blocks in enumerate(self._expected) if number in blocks), None)
        if first is None:
            return []
        taken = []
        room = _WINDOW
        for blocks in self._expected[first:] + self._expected[:first]:
            room -= len(blocks)
            if room < 0:
                break
            self._expected.remove(blocks)
            missing = [one for one in blocks if one not in self._blocks]
            if missing:
                taken.append(range(missing[0], missing[-1] + 1))
        return taken

    def _load(self, spans: list[range]) -> None:
        wanted = [(one.start * BLOCK, min(one.stop * BLOCK, self.size) - one.start * BLOCK) for one in spans]
        self.heartbeat.set_waiting(True)
        try:
            if self._fetch_all is None:
                parts = [self._fetch(*wanted[0])]
            else:
                parts = self._fetch_all(wanted)
        except StorageError as error:
            self.fault = error
            raise
        finally:
            # A demuxer that reads the same bytes for ever is not making progress.
            self._fetched += sum(map(len, spans)) * BLOCK
            if self._fetched <= 16 * self.size:
                self.heartbeat.beat_without_stopping()
            self.heartbeat.set_waiting(False)
        for blocks, data in zip(spans, parts, strict=True):
            self._next = blocks.stop
            at = blocks.start * BLOCK
            for run in _ZEROS.finditer(data[::_ZERO_STRIDE]):
                self.zero_spans.add((at + _ZERO_STRIDE * (run.start() - 1), at + _ZERO_STRIDE * run.end()))
            for step, number in enumerate(blocks):
                self._blocks[number] = data[step * BLOCK : (step + 1) * BLOCK]


class BlockCacheFile:
    """The file object that FFmpeg reads. It has no name, so only the content decides the format.

    A failed read looks like the end of the file. Callers must use ``BlockCache.check`` to tell the two apart.
    ``patch`` is an offset, and the bytes that FFmpeg is to find there in place of the file's own.
    """

    def __init__(self, content: BlockCache, patch: tuple[int, bytes] | None = None) -> None:
        self._content = content
        self._patch = patch
        self._at = 0

    def read(self, count: int) -> bytes:
        try:
            data = self._content.read(self._at, min(count, BLOCK - self._at % BLOCK))
        except StorageError:
            return b""
        if self._patch is not None:
            start = self._patch[0] - self._at
            new = self._patch[1]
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
    ends = b""
    if span:
        ends = fetch(0, span) + fetch(size - span, span)
    return hashlib.sha256(ends).hexdigest()[:32]
