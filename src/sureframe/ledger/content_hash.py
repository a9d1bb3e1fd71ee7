"""A hash by which a file is known again after it has been copied, when its times no longer tell."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator

from sureframe.storage.base import Source
from sureframe.storage.frame_folder import FOLDER_URL
from sureframe.storage.sources import is_reopenable, is_url

# The largest source that is read whole, and how many spans are read of a larger one. A request costs more than a read.
_LOCAL = (32 << 20, 32)
_REMOTE = (1 << 20, 4)
_SPAN = 32 << 10
_CHUNK = 1 << 20
_FORM = re.compile(r"sha256:(all|[2-9]|[1-9]\d{1,3}):[0-9a-f]{32}")


def content_hash(source: Source, size: int) -> str | None:
    """``sha256:all:…`` of every byte, or ``sha256:N:…`` of N evenly spaced spans. May raise StorageError.

    A source that is not at a path or a URL can't move, and has none.
    """
    if not (is_reopenable(source.key) or is_url(source.key)):
        return None
    if FOLDER_URL.match(source.key):
        return None  # Hashing a folder of frames would read the pictures that nobody asked for.
    most, spans = _LOCAL if source.local else _REMOTE
    if size <= most:
        return _hash(source, size, "all")
    return _hash(source, size, str(spans))


def has_hash(source: Source, size: int, stored: object) -> bool | None:
    """Whether the source has a hash that was stored, or None if that is of no known form. May raise StorageError."""
    form = None
    if isinstance(stored, str):
        form = _FORM.fullmatch(stored)
    if form is None:
        return None
    return _hash(source, size, form[1]) == stored


def covers_all(stored: str) -> bool:
    return stored.startswith("sha256:all:")


def chunks_of(source: Source, size: int) -> Iterator[bytes]:
    return (source.fetch(at, min(_CHUNK, size - at)) for at in range(0, size, _CHUNK))


def _hash(source: Source, size: int, spans: str) -> str:
    digest = hashlib.sha256()
    if spans == "all":
        chunks = chunks_of(source, size)
    else:
        chunks = _spans_of(source, size, int(spans))
    for data in chunks:
        digest.update(data)
    return f"sha256:{spans}:{digest.hexdigest()[:32]}"


def _spans_of(source: Source, size: int, count: int) -> Iterator[bytes]:
    length = min(_SPAN, size)
    return (source.fetch((size - length) * number // (count - 1), length) for number in range(count))
