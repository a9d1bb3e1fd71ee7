"""Lets one sample's requests to a server overlap, within a limit for the whole process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from sureframe.forks import Locked
from sureframe.threads import TaskThread, own_cancellation, raise_if_set, settle

Item = TypeVar("Item")
T = TypeVar("T")

_TICK = 0.1


class _ExtraRequests(Locked):
    """S3's client has 10 connections, and a request that waits long for one would count as stalled."""

    _MOST = 8

    def __init__(self) -> None:
        super().__init__()
        self._free = self._MOST

    def take(self, wanted: int) -> int:
        with self._lock:
            taken = max(0, min(wanted, self._free))
            self._free -= taken
            return taken

    def give_back(self, count: int) -> None:
        with self._lock:
            self._free = min(self._MOST, self._free + count)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._free = self._MOST


_extra = _ExtraRequests()


def overlapping_map(call: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """The results in order. The first error cancels the other calls, and is raised."""
    extra = _extra.take(len(items) - 1)
    if not extra:
        return [call(item) for item in items]
    numbered = enumerate(items)
    results = dict[int, T]()
    cancelled = threading.Event()

    def work() -> None:
        for number, item in numbered:
            raise_if_set(cancelled)
            results[number] = call(item)

    try:
        pending = {futures.Future[None]() for _ in range(1 + extra)}
        for future in pending:
            thread = TaskThread(target=settle, args=(future, work), daemon=True, name="sureframe")
            thread.cancelled = cancelled
            thread.start()
        while pending:
            raise_if_set(own_cancellation())
            done, pending = futures.wait(pending, _TICK, futures.FIRST_EXCEPTION)
            for future in done:
                future.result()
    finally:
        cancelled.set()
        _extra.give_back(extra)
    return [results[number] for number in range(len(items))]
