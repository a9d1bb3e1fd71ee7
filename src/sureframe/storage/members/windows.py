"""Reads a remote tar's headers in few requests. Each header gives the place of the next, so they come in turn."""

from __future__ import annotations

from sureframe.errors import StorageError
from sureframe.storage.base import Source

_NARROWEST = 32 << 10
"""Enough for the sidecars between two videos."""
_WIDEST = 4 << 20
SMALL_MEMBER = 256 << 10
"""Reading through a member of up to this many bytes is quicker than another request. A larger one is skipped."""


class Windows:
    """Holds one stretch of a source. The stretches grow for as long as the reader skips little."""

    def __init__(self, source: Source) -> None:
        self.size = source.version().size
        self._source = source
        self._data = b""
        self._start = 0
        self._width = _NARROWEST
        self._position = 0
        """Where the last read ended."""
        self._longest_skip = 0
        """Since the stretch was fetched."""
        self._fault: StorageError | None = None

    def read(self, at: int, count: int) -> bytes:
        end = min(self.size, at + count)
        if at >= end:
            return b""
        self._longest_skip = max(self._longest_skip, at - self._position)
        self._position = end
        if at < self._start or end > self._start + len(self._data):
            self._fetch(at, end)
        return self._data[at - self._start : end - self._start]

    def check(self) -> None:
        """Raise the error of the fetch that failed, if one did."""
        if self._fault is not None:
            raise self._fault

    def _fetch(self, at: int, end: int) -> None:
        self.check()
        if self._data and self._longest_skip <= SMALL_MEMBER:
            self._width = min(_WIDEST, 4 * self._width)
        else:
            self._width = _NARROWEST
        self._longest_skip = 0
        try:
            self._data = self._source.fetch(at, min(self.size, max(end, at + self._width)) - at)
        except StorageError as error:
            self._fault = error
            raise
        self._start = at
