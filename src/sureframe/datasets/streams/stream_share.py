"""Has one rank's stream decoded ahead, and cuts its good rows into batches.

A batch depends only on the rows' order, on which of them fail, and on the seeds. It never depends on timing.
"""

from __future__ import annotations

import math
import re
import zlib
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sureframe.datasets.epochs.plan import SPREAD
from sureframe.datasets.epochs.state import Cursor
from sureframe.datasets.feeds.collating import RowResult
from sureframe.datasets.feeds.feed import LoaderOptions
from sureframe.datasets.feeds.lockstep import Step
from sureframe.datasets.feeds.prefetch import Collated, Decode, Prefetcher, RowToRead, Started
from sureframe.datasets.streams.stream_rows import StreamRow
from sureframe.datasets.streams.stream_source import Pulled, ReadAhead
from sureframe.sampling.request import SampleRequest

if TYPE_CHECKING:
    from sureframe.datasets.streams.stream import VideoStream

_FOLDER_OR_QUERY = re.compile(r"[^:]*/|\?.*")
"""A restarted job may have its files elsewhere, or new signatures in its URLs."""


class _Arrival(NamedTuple):
    """A row that is being decoded. It no longer holds the file's bytes."""

    pulled: Pulled
    started: Started


@dataclass
class _Waiting:
    """A decoded row that has draws left."""

    number: int
    state_before: Any
    draws: list[RowResult]
    given: int


class _Cut(NamedTuple):
    batch: Future[Collated] | None
    """None once the stream has run dry."""
    skipped: list[RowResult]
    cursor: Cursor


class StreamShare:
    """``cursor`` is the place after the latest step. ``check`` raises if too many rows are skipped for one batch."""

    def __init__(
        self,
        stream: VideoStream,
        options: LoaderOptions,
        prefetcher: Prefetcher,
        cursor: Cursor,
        *,
        seeds: tuple[int, ...],
        skips: bool,
        check: Callable[[list[RowResult]], None],
    ) -> None:
        self.cursor = cursor
        self._stream = stream
        self._options = options
        self._prefetcher = prefetcher
        self._seeds = seeds
        self._skips = skips
        self._check = check
        self._start = cursor
        self._given_before = dict(cursor.waiting)
        """For each row that was waiting in the saved state and has not been read again, how many draws it had given."""
        self._first = cursor.first
        self._after = self._cursor(cursor.source, cursor.source_rows, cursor.taken)
        """The place after the rows that have been admitted, if none of them were waiting."""
        self._waiting: list[_Waiting] = []
        self._skipped: list[RowResult] = []
        self.first_rows: list[str] = []
        """Describes the rows of the first batch, to be compared with other ranks'."""
        self._pool = options.batch_size * (SPREAD if options.repeats > 1 else 1)
        """How many rows a batch is chosen from."""

    def steps(self, pulled: Generator[Pulled, None, None], step: int) -> Generator[Step, None, None]:
        with closing(ReadAhead(self._rows(pulled), self._decode, self._rows_ahead())) as arrivals:
            self._stream._source.reader = arrivals
            ahead: deque[_Cut] = deque()
            while True:
                arrivals.set_limit(self._rows_ahead())
                # If the next batch is decoded too, it is stacked or transformed while this one is in use.
                while len(ahead) < 2 and self._fill(arrivals, waits=not ahead):
                    ahead.append(self._cut(step + len(ahead)))
                cut = ahead.popleft()
                self.cursor = cut.cursor
                step += 1
                if cut.batch is None:
                    yield Step(None, cut.skipped)
                    continue
                finish, results = self._prefetcher.wait_for(cut.batch)
                yield Step(finish(), [*cut.skipped, *results])

    def _rows_ahead(self) -> int:
        size = self._options.batch_size
        if self._options.prefetch is None:
            return self._prefetcher.usual_depth(size) * size
        return math.ceil(self._options.prefetch * size / self._options.repeats)

    def _rows(self, pulled: Generator[Pulled, None, None]) -> Generator[tuple[Pulled, StreamRow], None, None]:
        """It runs in the reading thread. Rows that were used up before a saved state are passed over unread."""
        parser = self._stream._parser()
        waiting = dict(self._start.waiting)
        with closing(pulled):
            for one in pulled:
                is_used_up = one.number < self._start.taken and one.number not in waiting
                if is_used_up and one.number:
                    continue
                row = parser.parse(one.item, one.number)
                if row is None:
                    continue
                if not one.number:
                    self._require_same_first(row)
                if not is_used_up:
                    yield one._replace(item=None), row

    def _require_same_first(self, row: StreamRow) -> None:
        self._first = zlib.crc32(ascii(_FOLDER_OR_QUERY.sub("", row.name)).encode())
        if self._start.first not in (None, self._first):
            raise ValueError(
                "can't resume mid-epoch: the stream starts with another row than when its state was saved. Give "
                "its shuffle a seed, or begin another epoch with set_epoch"
            )

    def _decode(self, found: tuple[Pulled, StreamRow]) -> _Arrival:
        pulled, row = found
        # Each rank, and each of a DataLoader's workers, numbers its rows from 0. The name keeps their draws apart.
        salt = (*self._seeds, pulled.number, zlib.crc32(row.name.encode(errors="surrogatepass")))
        columns = {name: row.values.get(name) for name in self._stream.columns}
        if len(self.first_rows) < self._options.batch_size:
            self.first_rows.append(repr((row.name, row.label, row.segment, columns)))
        to_read = RowToRead(
            id=pulled.number,
            kind=0,
            source=row.source,  # type: ignore[arg-type]
            shown_source=row.name,
            label=row.label,
            request=SampleRequest(
                self._stream._sampler, salt, 0, row.segment, row.values, is_prefetched=True
            ),
            with_columns=lambda outcome: (outcome, columns),
            failed_at_listing=False,
        )
        (started,) = self._prefetcher.start([Decode(to_read, self._options.batch_size)], at_once=1)
        return _Arrival(pulled, started)

    def _fill(self, arrivals: ReadAhead[_Arrival], *, waits: bool) -> bool:
        """Admit rows until the next batch can be chosen. Returns whether it can be."""
        while len(self._waiting) < self._pool or self._given_before:
            arrival = arrivals.peek(waits=waits)
            if arrival is None:
                return waits
            if not waits and not arrival.started.task.done():
                return False
            if not waits and arrival.started.task.exception() is not None:
                return False  # It is raised at the step that needs the row.
            self._prefetcher.wait_for(arrival.started.task)
            arrivals.pop()
            skipped = len(self._skipped)
            self._admit(arrival.pulled, arrival.started.views())
            if waits and len(self._skipped) > skipped:
                self._check(self._skipped)
        return True

    def _admit(self, pulled: Pulled, views: list[RowResult]) -> None:
        is_new = pulled.number >= self._start.taken
        draws = [views[0], *(view._replace(is_counted=False) for view in views[1:])]
        if self._skips:
            if is_new and draws[0].error is not None:
                self._skipped.append(draws[0])
            draws = [draw for draw in draws if draw.error is None]
        given = self._given_before.pop(pulled.number, 0)
        if given < len(draws):
            self._waiting.append(_Waiting(pulled.number, pulled.state_before, draws, given))
        if is_new:
            self._given_before.clear()
            self._after = self._cursor(pulled.state_after, pulled.number + 1, pulled.number + 1)

    def _cut(self, step: int) -> _Cut:
        skipped = self._skipped
        self._skipped = []
        size = min(self._options.batch_size, len(self._waiting))
        if not size or (size < self._options.batch_size and self._options.drop_last):
            return _Cut(None, skipped, self.cursor)
        results = []
        for row in self._chosen(size, step):
            results.append(row.draws[row.given])
            row.given += 1
        self._waiting = [row for row in self._waiting if row.given < len(row.draws)]
        cursor = self._after
        if self._waiting:
            oldest = self._waiting[0]
            waiting = tuple((row.number, row.given) for row in self._waiting)
            cursor = self._cursor(oldest.state_before, oldest.number, cursor.taken, waiting)
        return _Cut(self._prefetcher.collated([], None, lambda: results), skipped, cursor)

    def _chosen(self, size: int, step: int) -> list[_Waiting]:
        if self._options.repeats == 1:
            return self._waiting[:size]
        places = np.random.default_rng([*self._seeds, step]).permutation(len(self._waiting))
        rows = [self._waiting[place] for place in places]
        if len(self._waiting) < self._pool:
            # The stream has run dry. Rows with most draws left go first, so that the last batches are full.
            rows.sort(key=lambda row: row.given - len(row.draws))
        return rows[:size]

    def _cursor(self, state: Any, rows: int, taken: int, waiting: tuple[tuple[int, int], ...] = ()) -> Cursor:
        """A source with no state of its own is read again from its start."""
        return Cursor(state, 0 if state is None else rows, taken, waiting, self._first)
