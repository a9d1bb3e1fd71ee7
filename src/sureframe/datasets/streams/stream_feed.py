"""Runs each pass over a stream, with all ranks in step."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from sureframe.api.results import Batch
from sureframe.datasets.epochs.budget import Budget, FailureCount
from sureframe.datasets.epochs.plan import Leg
from sureframe.datasets.epochs.state import Cursor, Place, Schedule
from sureframe.datasets.feeds.collating import Collator, RowResult
from sureframe.datasets.feeds.feed import Feed, LoaderOptions, require_fresh_draws
from sureframe.datasets.feeds.lockstep import Lockstep
from sureframe.datasets.feeds.prefetch import Prefetcher
from sureframe.datasets.feeds.reused_memory import ReusedMemory
from sureframe.datasets.ranks import Ranks
from sureframe.datasets.streams.stream_share import StreamShare
from sureframe.errors import FailureBudgetExceeded, Reason
from sureframe.events import emit
from sureframe.media.audio.options import require_stackable

if TYPE_CHECKING:
    from sureframe.datasets.streams.stream import VideoStream

_MOST_SKIPPED = 100_000
"""For one batch. Rows that are known to be bad cost no budget, and an endless stream may have no others."""
_CHECK_EVERY = 20
"""Skipped rows between two looks at the budget."""


class StreamFeed(Feed):
    def __init__(self, stream: VideoStream, options: LoaderOptions, *, has_sampler: bool) -> None:
        if options.shuffle or has_sampler:
            raise ValueError(
                "shuffle, sampler and batch_sampler are not allowed with a VideoStream, whose rows come in their "
                "own order: shuffle those, with WebDataset or Hugging Face's datasets"
            )
        self._stream = stream
        self._options = options
        self._memory = ReusedMemory()
        self.seed = stream.seed if options.seed is None else options.seed
        self.chosen_on_error = options.on_error or stream._on_error
        # Nothing shows whether a stream is shuffled. Masking is for evaluation, which repeats its pass.
        self.is_random = self.chosen_on_error != "mask"
        if options.stacks:
            require_stackable(stream._items.reader.engine.settings.audio)
        if options.stacks and self.on_error == "mask":
            stream._items.require_fixed_shape()
        require_fresh_draws([stream._items], options.repeats)
        self._known_of_stream = (0, 0)
        self._known_of_source = 0

    def close(self) -> None:
        self._memory.clear()
        self._stream.close()

    def schedule(self) -> Schedule:
        return Schedule(rows=None, repeats=self._options.repeats)

    def leg(self, ranks: Ranks) -> Leg:
        return Leg(ranks.count, (self._options.batch_size,), self._options.drop_last)

    def length(self, ranks: Ranks, place: Place) -> int:
        raise TypeError("a loader of a VideoStream has no len()")

    def digest(self) -> None:
        return None

    def set_epoch(self, epoch: int) -> None:
        """The source is told when the pass begins, since an earlier pass may be reading it now."""
        self._known_of_stream = self._of_stream()
        self._known_of_source = self._stream._source.epoch

    def newly_chosen_epoch(self) -> int | None:
        if self._of_stream() != self._known_of_stream:
            return self._stream._epoch.get()
        of_source = self._stream._source.epoch
        return None if of_source == self._known_of_source else of_source

    def adopt(self, place: Place, ranks: Ranks) -> None:
        if place.cursors is None:
            return
        if len(place.cursors) != ranks.count:
            raise ValueError(
                f"can't resume a stream mid-epoch on {ranks.count} ranks: the state has the place in each of "
                f"{len(place.cursors)} ranks' rows, which only their source could shard again"
            )
        source = self._stream._source
        has_states = any(cursor.source is not None for cursor in place.cursors)
        if not source.is_resumable or (has_states and not source.has_state):
            raise ValueError("can't resume mid-epoch: the state is of another kind of stream")

    def batches(self, ranks: Ranks, place: Place) -> Generator[Batch, None, None]:
        options = self._options
        assert place.seed is not None
        place.legs = [self.leg(ranks)]
        budget = Budget(options.max_failures, math.inf, shuffled=False)
        lockstep = Lockstep(ranks, place.tally, budget, raises=self.on_error == "raise")
        seeds: tuple[int, ...] = (place.seed, place.epoch, ranks.rank)
        cursor = Cursor()
        if place.cursors is not None:
            cursor = place.cursors[ranks.rank]
            if self._stream._source.is_replayed:
                message = (
                    f"a shuffle buffer has no saved state, so {cursor.taken} rows are read again, but not decoded, "
                    "before the next batch. A shuffle with buffer_size=1 mixes only shards, and resumes at once"
                )
                emit("warning", "stream_replayed", epoch=place.epoch, rows=cursor.taken, message=message)
        elif place.step:
            seeds += (place.step,)
            message = "the stream's rows have no state_dict, so this epoch reads them again from their start"
            emit("warning", "stream_restarted", epoch=place.epoch, step=place.step, message=message)
        pulled = self._stream._source.begin(place.epoch, cursor)
        self._known_of_source = self._stream._source.epoch
        with closing(self._collator()) as collator, Prefetcher(collator, options.repeats) as prefetcher:
            share = StreamShare(
                self._stream,
                options,
                prefetcher,
                cursor,
                seeds=seeds,
                skips=self.on_error == "replace",
                check=_Skipping(lockstep, budget, place.tally).check,
            )
            with closing(share.steps(pulled, place.step)) as steps:
                for batch in iter(lambda: lockstep.next(steps), None):
                    if not place.step:
                        self._require_shards(ranks, share.first_rows)
                    if self._stream._source.is_resumable:
                        place.cursors = ranks.gather(share.cursor)
                    place.step += 1
                    yield batch
        place.steps = place.step
        place.cursors = None
        lockstep.require_within(replace(budget, samples=place.tally.seen))
        if not place.step:
            message = "the pass had no step, since a rank's rows gave no batch. Does every rank have a shard?"
            emit("warning", "stream_empty", epoch=place.epoch, message=message)
        self.summary = lockstep.finish(place.epoch)

    def _of_stream(self) -> tuple[int, int]:
        """A DataLoader's persistent worker shares the epoch, but not the count."""
        return self._stream._epochs_chosen, self._stream._epoch.get()

    def _require_shards(self, ranks: Ranks, first_rows: list[str]) -> None:
        digest = hashlib.sha256(ascii(first_rows).encode()).digest()
        if ranks.count == 1 or len(set(ranks.gather(digest))) > 1:
            return
        message = (
            "every rank's stream starts with the same rows, and the loader doesn't shard a stream: use WebDataset's "
            "split_by_node or datasets.distributed.split_dataset_by_node, or set distributed=False"
        )
        if not self._stream._source.may_resample:
            raise ValueError(message)
        emit("warning", "stream_not_sharded", message=message)

    def _collator(self) -> Collator:
        return Collator(
            [self._stream._items],
            self._stream.columns,
            has_float_labels=False,
            stacks=self._options.stacks,
            workers=self._options.transform_workers,
            is_uniform=True,
            in_place=False,
            memory=self._memory,
        )


class _Skipping:
    """A rank that finds only bad rows never gets to the step at which the ranks share their counts."""

    def __init__(self, lockstep: Lockstep, budget: Budget, shared: FailureCount) -> None:
        self._lockstep = lockstep
        self._budget = budget
        self._shared = shared
        self._skipped: list[RowResult] = []
        self._tally = shared
        self._counted = 0

    def check(self, skipped: list[RowResult]) -> None:
        """``skipped`` is one list for each batch, which grows between calls."""
        if skipped is not self._skipped:
            self._skipped = skipped
            self._tally = copy.deepcopy(self._shared)
            self._counted = 0
        if len(skipped) < self._counted + _CHECK_EVERY:
            return
        self._tally.add_counts(self._lockstep.counts(skipped[self._counted :]))
        self._counted = len(skipped)
        if self._budget.is_exceeded(self._tally):
            raise self._budget.error(self._tally, skipped[-1].error)
        if len(skipped) >= _MOST_SKIPPED:
            message = (
                f"{len(skipped)} rows failed without filling one batch. For example: {skipped[-1].error}"
            )
            raise FailureBudgetExceeded(Reason.FAILURE_BUDGET, message)
