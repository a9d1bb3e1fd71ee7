"""Divides a batch into requests. What it goes by are only hints, so a wrong one costs nothing but time."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from sureframe.forks import Locked
from sureframe.runtime.workers import Worker

T = TypeVar("T")

_MOST_FILES = 2000


class Group(NamedTuple):
    rows: list[int]
    worker: Worker | None = None
    """A worker that may have their files open."""


class RecentReads(Locked):
    def __init__(self) -> None:
        super().__init__()
        self._seconds = 0.0
        """About how much CPU time a worker has lately taken for a read."""
        self._homes: OrderedDict[str, weakref.ref[Worker]] = OrderedDict()

    def home_of(self, key: str) -> Worker | None:
        """The worker that served the source's latest read, if that was a small one."""
        home = self._homes.get(key)
        return None if home is None else home()

    def note_home(self, key: str, worker: Worker | None) -> None:
        with self._lock:
            if worker is None:
                self._homes.pop(key, None)
                return
            self._homes[key] = weakref.ref(worker)
            self._homes.move_to_end(key)
            if len(self._homes) > _MOST_FILES:
                self._homes.popitem(last=False)

    def note_time(self, seconds: float) -> None:
        earlier = self._seconds or seconds
        self._seconds = 0.75 * earlier + 0.25 * seconds

    def reads_in(self, seconds: float) -> int:
        """How many reads a worker gets through in that time, and at least one."""
        return max(1, int(seconds / self._seconds)) if self._seconds else 1


def divide(by_home: dict[Worker | None, list[tuple[str, int]]], longest: int) -> list[Group]:
    """Each worker's rows, in groups of about equal length and of at most ``longest``. A row comes with its key."""
    rows_of: dict[Worker | None, list[int]] = {}
    for worker, keyed in by_home.items():
        if worker is not None:
            keyed.sort()  # The rows of a kept file stay together, so that few workers need it open.
        rows_of[worker] = [row for _, row in keyed]
    _even_out(list(rows_of.values()), longest)
    groups = []
    for worker, rows in rows_of.items():
        size = math.ceil(len(rows) / math.ceil(len(rows) / longest))
        groups += [Group(rows[at : at + size], worker) for at in range(0, len(rows), size)]
    return groups


def _even_out(shares: list[list[int]], longest: int) -> None:
    """Rows beyond one request's worth would go to an idle worker anyway. So they join a request that has room."""
    too_long = [rows for rows in shares if len(rows) > longest]
    for rows in shares:
        while too_long and len(rows) < longest:
            rows.append(too_long[-1].pop())
            if len(too_long[-1]) == longest:
                too_long.pop()


def in_row_order(groups: Sequence[Group], results: Sequence[Sequence[T]]) -> list[T]:
    """The results of each group's rows, as one list for the batch."""
    by_row: dict[int, T] = {}
    for group, found in zip(groups, results, strict=True):
        by_row.update(zip(group.rows, found, strict=True))
    return [by_row[row] for row in range(len(by_row))]
