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
    """The library keeps the decoder, and its peak working memory, for good. These get half of the memory at most."""
    is_essential: bool = False
    """The first such decoder may go beyond that half, as a self-test's must."""


@dataclass(eq=False)
class Entry:
    need: Need
    decoder: Any = None
    """None until the first session to use the entry has created it."""
    is_busy: bool = True


class DecoderPool:
    def __init__(self, limit: int) -> None:
        self._limit, self._permanent_working = limit, 0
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
        is_kept = need.is_permanent
        try:
            yield entry
            is_kept = True
        finally:
            with self._changed:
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
        # What each entry would need once the request is granted, and whether it would be busy.
        after = [(entry.need, entry.is_busy) for entry in self._entries if entry is not idle] + [(need, True)]
        peak = max(
            self._permanent_working,
            sum(one.working_bytes for one, busy in after if busy and one.is_permanent),
        )
        permanent = peak + sum(one.kept_bytes for one, _ in after if one.is_permanent)
        others = sum(one.kept_bytes + busy * one.working_bytes for one, busy in after if not one.is_permanent)
        droppable = [entry for entry in self._droppable() if entry is not idle]
        excess = permanent + others - self._limit
        grows = need.is_permanent and (idle is None or peak > self._permanent_working)
        is_over_share = grows and permanent > self._limit // 2 and (bool(matching) or not need.is_essential)
        if is_over_share or excess > sum(entry.need.kept_bytes for entry in droppable):
            # Waiting helps only if a busy decoder will come free, or give memory back that this one may use.
            busy = [entry.need for entry in self._entries if entry.is_busy]
            if any(one.key == need.key or not (is_over_share or one.is_permanent) for one in busy):
                return None
            message = f"gpu_memory has no room for the {need.kept_bytes + need.working_bytes >> 20} MiB that it needs"
            raise DeviceError(Reason.UNSUPPORTED_SIZE, message)
        self._drop(droppable, excess)
        if idle is None:
            self._entries.append(idle := Entry(need))
        idle.need, idle.is_busy, self._permanent_working = need, True, peak
        return idle

    def _droppable(self) -> list[Entry]:
        return [entry for entry in self._entries if not entry.is_busy and not entry.need.is_permanent]

    def _drop(self, entries: list[Entry], nbytes: int) -> None:
        for entry in entries:
            if nbytes > 0:
                self._entries.remove(entry)
                entry.decoder, nbytes = None, nbytes - entry.need.kept_bytes
