"""Lends workers to one sample at a time."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from sureframe.engine.workers import InProcessWorker, SubprocessWorker, Worker
from sureframe.forks import Locked


class WorkerPool(Locked):
    """Workers start when first needed. After ``close``, or in a forked child, new ones do."""

    def __init__(self) -> None:
        super().__init__()
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition(self._lock)
        self._all: weakref.WeakSet[SubprocessWorker] = weakref.WeakSet()
        self._idle: dict[int | None, list[SubprocessWorker]] = {}
        self._holders: dict[int | None, list[int]] = {}

    def _after_fork(self) -> None:
        super()._after_fork()
        self._reset()

    @property
    def busy(self) -> int:
        """How many samples are on the CPU workers."""
        return len(self._holders.get(None, ()))

    @contextmanager
    def worker(
        self, *, isolate: bool, limit: int, gpu: int | None = None, queue: bool = True
    ) -> Iterator[Worker]:
        """Wait for one of ``limit`` seats. Each GPU has seats of its own.

        With ``queue=False`` the seat is an extra one, which may be held for as long as the caller likes.
        """
        me = threading.get_ident()
        with (changed := self._changed):
            holders, idle = self._holders.setdefault(gpu, []), self._idle.setdefault(gpu, [])
            if queue:
                # A sampler function may itself use the decoder.
                changed.wait_for(lambda: len(holders) < limit or me in holders)
                holders.append(me)
            isolated = (idle.pop() if idle else SubprocessWorker()) if isolate else None
            if isolated is not None:
                self._all.add(isolated)
        worker = isolated or InProcessWorker()
        try:
            yield worker
        finally:
            try:
                worker.close_file()
            finally:
                with changed:
                    if queue:
                        holders.remove(me)
                    if isolated is not None and not isolated.retired and len(idle) < limit:
                        idle.append(isolated)
                        isolated = None
                    changed.notify_all()
                if isolated is not None:
                    isolated.retire()

    def close(self) -> None:
        with self._changed:
            workers = list(self._all)
            for worker in workers:
                worker.retired = True
            for idle in self._idle.values():
                idle.clear()
        for worker in workers:
            worker.retire()
