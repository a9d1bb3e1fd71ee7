"""The place in the index cache for what is known of one video's audio."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol


class ByteCache(Protocol):
    """The index cache, as a store of plain bytes. It gives back whole entries of that version only."""

    def get_bytes(self, folder: str, key: str, version: str) -> bytes | None: ...

    def put_bytes(self, folder: str, key: str, version: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class AudioEntry:
    """``folder``, ``key`` and ``version`` are those of the video's frame index."""

    cache: ByteCache
    folder: str
    key: str
    version: str

    def load(self, track: int | None) -> bytes | None:
        return self.cache.get_bytes(self.folder, f"audio:{track}:{self.key}", self.version)

    def store(self, track: int | None, data: bytes) -> None:
        self.cache.put_bytes(self.folder, f"audio:{track}:{self.key}", self.version, data)
