"""Takes in the body of a reply, within the limits on its length."""

from __future__ import annotations

import re
import tempfile
import threading
import time
import weakref
from collections.abc import AsyncIterable
from dataclasses import dataclass

from sureframe.errors import Reason, SourceChanged, StorageError
from sureframe.storage.stalls import StallTimer

_GIB = 1 << 30
_MOST_IN_MEMORY = 32 << 20
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,20})-(\d{1,20})(?:/(\d{1,20}))?")


@dataclass(frozen=True)
class ReplyLimits:
    """For a reply that holds a whole object. A range is never longer than what was asked for."""

    stated_bytes: int = 64 * _GIB
    unstated_bytes: int = _GIB
    """For a reply that states no length, and so may never end."""
    unstated_seconds: float = 600.0


LIMITS = ReplyLimits()


@dataclass(frozen=True)
class ContentRange:
    start: int
    end: int
    total: int | None

    @classmethod
    def parse(cls, header: str | None) -> ContentRange | None:
        found = _CONTENT_RANGE.match(header or "")
        if found is None:
            return None
        total = None
        if found[3]:
            total = int(found[3])
        return cls(int(found[1]), int(found[2]) + 1, total)


class WholeObject:
    """An object that came in one reply. A large one is kept in a temporary file, and not in memory.

    ``expected`` is the size that was stated, or 0 if none was.
    """

    def __init__(self, expected: int) -> None:
        if expected > LIMITS.stated_bytes:
            raise _past_limit(
                f"the server ignores ranges, and the file's {expected} bytes are over the limit of "
                f"{LIMITS.stated_bytes / _GIB:g} GiB for one reply"
            )
        self.size = 0
        self.may_be_cut = False
        """Whether only the closing of the connection marked its end."""
        self._expected = expected
        self._deadline = time.monotonic() + LIMITS.unstated_seconds
        self._lock = threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115 (it lasts as long as this object)
        weakref.finalize(self, self._file.close)

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if not self._expected:
            self._require_within_limits()
        self._file.write(chunk)

    async def fill(self, chunks: AsyncIterable[bytes], timer: StallTimer) -> None:
        """Stops early if more comes than was expected."""
        async for chunk in chunks:
            timer.received(len(chunk))
            self.add(chunk)
            if self._expected and self.size > self._expected:
                return

    def read(self, at: int, count: int) -> bytes:
        with self._lock:
            self._file.seek(at)
            return self._file.read(count)

    def _require_within_limits(self) -> None:
        if self.size > LIMITS.unstated_bytes:
            limit = f"{LIMITS.unstated_bytes / _GIB:g} GiB"
        elif time.monotonic() > self._deadline:
            limit = f"{LIMITS.unstated_seconds:g} s"
        else:
            return
        self._file.close()  # An error may be kept for long, and its traceback keeps this object.
        raise _past_limit(
            f"the reply states no length, and went on past the limit of {limit} for such a reply"
        )


async def collect(chunks: AsyncIterable[bytes], wanted: int, timer: StallTimer) -> bytes:
    """The body of a range. It is read no further than it takes to show that it is longer than ``wanted``."""
    parts = []
    size = 0
    async for chunk in chunks:
        timer.received(len(chunk))
        parts.append(chunk)
        size += len(chunk)
        if size > wanted:
            break
    return b"".join(parts)


def wrong_length(stated: int) -> SourceChanged:
    """The source is then described anew, which mends it if the file was replaced meanwhile."""
    message = f"the server gave the file's length as {stated} bytes, and then sent a file of another length"
    return SourceChanged(Reason.UNREACHABLE, message)


def range_header(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}"}


def _past_limit(message: str) -> StorageError:
    """Another try would only meet the limit again."""
    return StorageError(Reason.UNREACHABLE, message)
