"""Bytes under a name of the caller's choosing, or the name of the table cell that holds them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sureframe.errors import StorageError
from sureframe.storage.base import Source
from sureframe.storage.keys.redaction import redact, scrub
from sureframe.storage.local_file import FileVersion
from sureframe.storage.retry import storage_error


@dataclass(frozen=True, repr=False)
class Named:
    """Gives bytes a name for the ledger, logs and errors. Without one, they are known by their hash.

    A verdict under the name lapses when the bytes change.

    Args:
        source: Bytes, or anything else with the buffer protocol, a uint8 tensor, or a binary file object.
        name: Any text that tells the video from the others.

    Raises:
        ValueError: ``name`` is not text, or is empty.

    Example:
        >>> sureframe.probe(sureframe.Named(b"", "clip 7"))
        Traceback (most recent call last):
        sureframe.errors.VideoError: 'clip 7': the file is empty (0 bytes) [empty]
    """

    source: Any
    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name={self.name!r} is not allowed: give some text")

    def __repr__(self) -> str:
        return f"Named(<{type(self.source).__name__}>, {_key(self.name)!r})"


@dataclass(frozen=True)
class Cell:
    """A video inside a table. It holds no bytes, so a dataset may keep one for each row."""

    name: str
    load: Callable[[], bytes]


class Loaded(Source):
    """Bytes that are loaded whole when first needed."""

    def __init__(self, name: str, load: Callable[[], bytes]) -> None:
        self.key = self.display_name = _key(name)
        if self.key != name:
            self.former_keys = (name,)
        self._name = name
        self._load = load
        self._loaded: tuple[bytes, FileVersion] | None = None

    def version(self) -> FileVersion:
        return self._content()[1]

    def fetch(self, at: int, count: int) -> bytes:
        return self._content()[0][at : at + count]

    def _content(self) -> tuple[bytes, FileVersion]:
        if self._loaded is None:
            try:
                data = self._load()
            except (OSError, ValueError, LookupError) as error:
                found = storage_error(error, lambda text: scrub(text, self._name))
                raise StorageError(found.reason, found.message) from None
            self._loaded = data, FileVersion(len(data), hashlib.sha256(data).hexdigest()[:32])
        return self._loaded


def _key(name: str) -> str:
    """A name is often the URL that the bytes came from."""
    if "://" in name:
        return redact(name)
    return name
