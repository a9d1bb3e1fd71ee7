"""Has one rank's share of an epoch decoded, a little ahead of the loop."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future

import numpy as np

from sureframe.datasets.epochs.epoch import Draw, Epoch
from sureframe.datasets.epochs.order import PADDING
from sureframe.datasets.epochs.replacing import Replacements
from sureframe.datasets.feeds.collating import Collator, RowResult
from sureframe.datasets.feeds.feed import LoaderOptions
from sureframe.datasets.feeds.lockstep import Step
from sureframe.datasets.feeds.prefetch import Collated, Decode, Prefetcher, RowToRead, Started

_COLLATED_AHEAD = 3


class Share:
    """Starts each decode when the first batch that needs it is near, and holds it until the last has begun."""

    def __init__(
        self,
        epoch: Epoch,
        options: LoaderOptions,
        collator: Collator,
        prefetcher: Prefetcher,
        replacements: Callable[[int], Replacements] | None,
    ) -> None:
        self._epoch = epoch
        self._members = epoch.members
        self._options = options
        self._collator = collator
        self._prefetcher = prefetcher
        self._replacements = replacements
        self._held: dict[int, Started] = {}

    def steps(self, first: int) -> Generator[Step, None, None]:
        """At most ``prefetch`` batches are under way or waiting, besides the one in use."""
        epoch = self._epoch
        repeats = self._options.repeats
        waiting = iter(range(first, epoch.steps))
        started: deque[Callable[[], Future[Collated]]] = deque()
        ahead: deque[Future[Collated]] = deque()
        # Buckets differ in their batch sizes, and the smallest need the most batches ahead.
        usual = max(1, int(np.median(epoch.sizes)))
        collated_ahead = _COLLATED_AHEAD + self._collator.workers // usual

        def top_up() -> None:
            wanted = self._options.prefetch or self._prefetcher.usual_depth(usual) * repeats
            for step in itertools.islice(waiting, max(0, wanted - len(ahead) - len(started))):
                # Half of the rows ahead are to fill the workers, and the other half to wait for them.
                # So requests shrink as the epoch ends, and the workers finish together.
                at_once = min(wanted, epoch.steps - step) * usual // (2 * repeats)
                started.append(self._start(step, at_once))
            # With repeats, many more batches are ahead. Only the next few take memory of their own.
            while started and (repeats == 1 or len(ahead) < collated_ahead):
                ahead.append(started.popleft()())

        top_up()
        while ahead:
            finish, results = self._prefetcher.wait_for(ahead.popleft())
            top_up()
            yield Step(finish(), results)

    def _start(self, step: int, at_once: int) -> Callable[[], Future[Collated]]:
        """Start the batch's decodes. Returns what has it collated."""
        draws = self._epoch.batch(step)
        bucket = self._epoch.bucket(step)
        kind = bucket * len(self._members.datasets)
        buffer = self._collator.buffer(len(draws), kind)
        new = {}
        for place, draw in enumerate(draws):
            if draw.position == PADDING or draw.decode in self._held:
                continue
            new[draw.decode] = Decode(
                row=self._row(draw.row_id, draw, bucket),
                batch_size=int(self._epoch.sizes[draw.step]),
                buffer=None if buffer is None else buffer.row(place),
                replacements=self._others(draw, bucket),
                is_repeat=draw.repeat > 0,
            )
        self._held.update(zip(new, self._prefetcher.start(list(new.values()), at_once), strict=True))
        needed = {draw.decode: self._held[draw.decode] for draw in draws if draw.position != PADDING}
        for draw in draws:
            if draw.is_last:
                self._held.pop(draw.decode, None)

        def result_of(draw: Draw) -> RowResult:
            if draw.position == PADDING:
                return RowResult(PADDING, PADDING, kind, is_counted=False)
            result = needed[draw.decode].views()[draw.view]
            if draw.is_counted:
                return result
            return result._replace(is_counted=False)

        return lambda: self._prefetcher.collated(needed.values(), buffer, lambda: list(map(result_of, draws)))

    def _others(self, draw: Draw, bucket: int) -> Iterator[RowToRead]:
        if self._replacements is not None:
            for row_id in self._replacements(bucket).candidates(draw):
                yield self._row(row_id, draw, bucket)

    def _row(self, row_id: int, draw: Draw, bucket: int) -> RowToRead:
        member, row = self._members.locate(row_id)
        dataset = self._members.datasets[member]
        rows = dataset._packed_rows
        return RowToRead(
            id=row_id,
            kind=bucket * len(self._members.datasets) + member,
            source=rows.sources(row),
            shown_source=rows.shown_sources(row),
            label=rows.labels[row],
            request=dataset._request_for(row, self._epoch.salt(row_id, draw), is_prefetched=True),
            with_columns=functools.partial(dataset._with_columns, row),
            failed_at_listing=self._members.failed_at_listing(row_id),
        )
