"""Keeps hardware decoders for reuse by any session, within a bound on their GPU memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sureframe.errors import DeviceError, Reason


@dataclass(frozen=True)
class Need:
    key: Hashable
    """Streams with equal keys can use the same decoder."""
    kept_bytes: int
    """What the decoder holds for as long as it exists."""
    working_bytes: int
    """What decoding holds only until it ends."""
    is_permanent: bool = False
    """The library keeps the decoder until the process ends. Such decoders get at most half of the memory."""


@dataclass(eq=False)
class Entry:
    need: Need
    decoder: Any = None
    """None until the first session to use the entry has created it."""
    is_busy: bool = True


class DecoderPool:
    def __init__(self, limit: int) -> None:
        self._limit, self._working = limit, 0
        self._entries: list[Entry] = []
        """The least recently used comes first."""
        self._changed = threading.Condition()

    @contextmanager
    def lease(self, need: Need, on_wait: Callable[[], None]) -> Iterator[Entry]:
        """An idle decoder with that key, or room for a new one. Waits while busy decoders hold the memory.

        A decoder is dropped after an error, since its state is then unknown.
        """
        with self._changed:
            while (entry := self._admit(need)) is None:
                self._changed.wait(0.1)
                on_wait()
            self._working += need.working_bytes
        is_kept = need.is_permanent
        try:
            yield entry
            is_kept = True
        finally:
            with self._changed:
                self._working -= need.working_bytes
                self._entries.remove(entry)
                entry.is_busy = False
                if is_kept:
                    self._entries.append(entry)
                else:
                    entry.decoder = None
                self._changed.notify_all()

    def drop_idle(self) -> None:
        with self._changed:
            self._drop(self._droppable(), self._limit)

    def _admit(self, need: Need) -> Entry | None:
        matching = [entry for entry in self._entries if entry.need.key == need.key]
        idle = next((entry for entry in reversed(matching) if not entry.is_busy), None)
        permanent = sum(entry.need.kept_bytes for entry in self._entries if entry.need.is_permanent)
        if need.is_permanent and idle is None and permanent + need.kept_bytes > self._limit // 2:
            if matching:
                return None
            raise DeviceError(
                Reason.UNSUPPORTED_SIZE, "its share of gpu_memory has no room for another decoder"
            )
        alone = permanent + need.working_bytes + (0 if need.is_permanent and matching else need.kept_bytes)
        if alone > self._limit:
            message = (
                f"the sample needs {alone >> 20} MiB, and gpu_memory leaves {self._limit >> 20} for decoders"
            )
            raise DeviceError(Reason.UNSUPPORTED_SIZE, message)
        wanted = need.working_bytes + (need.kept_bytes if idle is None else 0)
        excess = sum(entry.need.kept_bytes for entry in self._entries) + self._working + wanted - self._limit
        droppable = [entry for entry in self._droppable() if entry is not idle]
        if excess > sum(entry.need.kept_bytes for entry in droppable):
            return None
        self._drop(droppable, excess)
        if idle is None:
            self._entries.append(idle := Entry(need))
        idle.is_busy = True
        return idle

    def _droppable(self) -> list[Entry]:
        return [entry for entry in self._entries if not entry.is_busy and not entry.need.is_permanent]

    def _drop(self, entries: list[Entry], nbytes: int) -> None:
        for entry in entries:
            if nbytes > 0:
                self._entries.remove(entry)
                entry.decoder, nbytes = None, nbytes - entry.need.kept_bytes
