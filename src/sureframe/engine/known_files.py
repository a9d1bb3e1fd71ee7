"""The intact local files that were lately read in small pieces, with their indexes, in the caller's process."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from cachetools import LRUCache

from sureframe.container.demuxer import StreamLimits
from sureframe.engine.workers import Worker
from sureframe.forks import Locked
from sureframe.index.frame_index import FrameIndex
from sureframe.ipc.messages import KeptFile

_MOST_PACKETS = 1_000_000
"""About 72 MB of indexes."""
_LEAST_PACKETS_EACH = 500

Key = tuple[str, StreamLimits, str | None]
"""A source's key, which of its streams is read under what limits, and the index cache that has its index."""


@dataclass(eq=False)
class KnownFile:
    key: Key
    name: str
    token: int
    """Workers keep the file under this number, which is new for each version and each index."""
    file: KeptFile
    packets: int = 0
    pixels: int = 0
    """The packets that the latest read decoded, and the pixels that it decoded and converted."""
    home: weakref.ref[Worker] | None = None

    @property
    def index(self) -> FrameIndex:
        return self.file.index

    @property
    def worker(self) -> Worker | None:
        """The first worker that opened the file, if it has it open still."""
        worker = None if self.home is None else self.home()
        return worker if worker is not None and self.token in worker.kept_tokens else None


class KnownFiles(Locked):
    """The files read longest ago are forgotten first."""

    def __init__(self) -> None:
        super().__init__()
        self._files: LRUCache[Key, KnownFile] = LRUCache(_MOST_PACKETS, _weight)

    def __bool__(self) -> bool:
        return bool(self._files)

    def get(self, key: Key) -> KnownFile | None:
        with self._lock:
            return self._files.get(key)

    def add(self, known: KnownFile) -> None:
        with self._lock:
            self._files[known.key] = known

    def forget(self, key: Key) -> None:
        with self._lock:
            self._files.pop(key, None)


def _weight(known: KnownFile) -> int:
    """A file that is over the bound by itself is kept, alone."""
    return min(_MOST_PACKETS, max(_LEAST_PACKETS_EACH, len(known.index.packets)))
