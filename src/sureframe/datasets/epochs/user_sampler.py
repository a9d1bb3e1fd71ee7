"""A torch sampler or batch sampler of the user's, from which the loader takes an epoch's order."""

from __future__ import annotations

import array
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from sureframe import arguments
from sureframe.datasets.epochs.order import Order, is_ascending, steps_for
from sureframe.datasets.ranks import Ranks
from sureframe.sampling.global_generators import seeded
from sureframe.sampling.timeline import Ints

_MOST_DRAWS = 100_000_000
_MOST_DRAWS_WITHOUT_LENGTH = 10_000_000
"""Such a sampler may be endless, which shows only by reading it. Both limits grow to ten draws for each row."""
_CHUNK = 1 << 16
_SHARD_COUNTS = ("num_replicas", "num_processes", "world_size", "num_shards")
_RANDOM_KINDS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_UNGROUPED_KINDS = (*_RANDOM_KINDS, SequentialSampler, DistributedSampler)


class UserSampler:
    def __init__(self, given: Any, *, yields_batches: bool, batch_size: int, drop_last: bool) -> None:
        if not isinstance(given, Iterable):
            raise ValueError(
                f"sampler={given!r} is not allowed: give a torch Sampler, which chooses rows and not frames"
            )
        self._given: Any = given
        self.yields_batches = yields_batches
        self.batch_size = batch_size
        self.drop_last = drop_last
        if yields_batches and isinstance(given, BatchSampler) and not self.chooses_batches:
            self.batch_size = given.batch_size
            self.drop_last = given.drop_last
        self._known_epoch: int | None = 0

    @property
    def is_sharded(self) -> bool:
        """Whether each rank's sampler gives that rank's share already, as DistributedSampler does."""
        return any((getattr(one, name, 1) or 1) > 1 for one in self._layers for name in _SHARD_COUNTS)

    @property
    def says_it_is_random(self) -> bool:
        """Any other sampler counts as random once it has given rows out of sequence."""
        return any(
            isinstance(one, _RANDOM_KINDS) or getattr(one, "shuffle", False) is True for one in self._layers
        )

    @property
    def chooses_batches(self) -> bool:
        """torch's own BatchSampler only cuts another sampler's rows into batches."""
        return self.yields_batches and type(self._given) is not BatchSampler

    @property
    def may_group_rows(self) -> bool:
        """None of torch's samplers puts rows side by side for a reason."""
        if type(self._given) is BatchSampler:
            sampler = self._given.sampler
        else:
            sampler = self._given
        return type(sampler) not in _UNGROUPED_KINDS

    @property
    def generator(self) -> torch.Generator | None:
        """The sampler's own torch generator, if it has one."""
        found = (getattr(one, "generator", None) for one in self._layers)
        return next((one for one in found if isinstance(one, torch.Generator)), None)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._layers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        self._known_epoch = self._own_epoch

    def newly_chosen_epoch(self) -> int | None:
        """The epoch, if somebody else has set a new one on the sampler, as one does with a DataLoader."""
        return None if self._own_epoch == self._known_epoch else self._own_epoch

    def steps(self, ranks: int) -> int:
        if self.is_sharded:
            ranks = 1
        if self.yields_batches:
            return -(-len(self._given) // ranks)
        return steps_for(len(self._given), self.batch_size, ranks, drop_last=self.drop_last)

    def order(self, ranks: Ranks, rows: int, seed: int, epoch: int) -> tuple[Order, bool]:
        """The order, and whether it is sequential. Every rank gets the same answer, or raises the same error."""
        drawn = self._drawn_by_all(ranks, rows, seed, epoch)
        if not self.is_sharded:
            positions, sizes = drawn[0]
            return self._dealt(positions, sizes, ranks.count), is_ascending(positions)
        order = Order.of_shares([self._dealt(positions, sizes, 1) for positions, sizes in drawn])
        # Without the other ranks' shares, the row that evens out this one would look like a shuffle.
        is_unshuffled = type(self._layers[-1]) is DistributedSampler and not self.says_it_is_random
        is_sequential = is_unshuffled and not self.may_group_rows
        return order, is_sequential or order.without_wrapped_rows().is_sequential

    @property
    def _layers(self) -> list[Any]:
        """The sampler, and those that it wraps."""
        found = [self._given]
        while len(found) < 4 and getattr(found[-1], "sampler", None) is not None:
            found.append(found[-1].sampler)
        return found

    @property
    def _own_epoch(self) -> int | None:
        epochs = (getattr(one, "epoch", None) for one in self._layers)
        return next((int(epoch) for epoch in epochs if arguments.is_integer(epoch)), None)  # type: ignore[arg-type]

    def _dealt(self, positions: Ints, sizes: Ints, ranks: int) -> Order:
        if self.yields_batches:
            return Order.of_batches(positions, sizes, ranks)
        return Order.of_rows(positions, self.batch_size, ranks, drop_last=self.drop_last)

    def _drawn_by_all(self, ranks: Ranks, rows: int, seed: int, epoch: int) -> list[tuple[Ints, Ints]]:
        """Each rank's positions and batch sizes if the sampler shards, and otherwise the first rank's alone."""
        message: tuple[Ints, Ints] | Exception | None
        checksum = None
        shard = ranks.rank if self.is_sharded else 0
        try:
            with seeded((seed, epoch, shard, 2)):
                message = self._drawn(rows)
            checksum = zlib.crc32(np.sort(message[0]).data)
            if ranks.rank != shard:
                message = None
        except Exception as error:
            message = error
            if ranks.count > 1 and type(error) not in (ValueError, IndexError):
                message = RuntimeError(repr(error))  # It might not pickle.
        messages, checksums = zip(*ranks.gather((message, checksum)), strict=True)
        for one in messages:
            if isinstance(one, Exception):
                raise one
        draws_from_all = any(isinstance(one, RandomSampler | WeightedRandomSampler) for one in self._layers)
        if len(set(checksums)) > 1 and not (self.is_sharded or draws_from_all):
            raise ValueError(
                "the ranks' samplers give different rows, which the loader would shard again. Give every rank the "
                "same sampler or, if it shards by itself, a num_replicas attribute as DistributedSampler has"
            )
        return [one for one in messages if one is not None]

    def _drawn(self, rows: int) -> tuple[Ints, Ints]:
        """One pass over the sampler: its positions and, from a batch sampler, the size of each batch."""
        length = arguments.stated_length(self._given)
        most = _MOST_DRAWS if length else _MOST_DRAWS_WITHOUT_LENGTH
        most = max(most, 10 * rows)
        too_many = ValueError(
            f"the sampler is not allowed: a pass over it must end within {most:,} rows, since it is read whole"
        )
        if length > most:
            raise too_many
        sizes = array.array("q")
        if self.yields_batches:
            draws = _rows_of(self._given, sizes)
        else:
            draws = iter(self._given)
        chunks = [_next_chunk(draws, rows)]
        while len(chunks[-1]) == _CHUNK and len(chunks) * _CHUNK <= most:
            chunks.append(_next_chunk(draws, rows))
        if sum(map(len, chunks)) > most:
            raise too_many
        if isinstance(self._given, Iterator) and not len(chunks[0]):
            raise ValueError(
                "the sampler is an iterator, and is used up: give one that can be read in every epoch"
            )
        return np.concatenate(chunks), np.array(sizes, np.int64)


def _rows_of(batches: Iterable[Iterable[int]], sizes: array.array[int]) -> Iterator[int]:
    for batch in batches:
        if not isinstance(batch, Iterable):
            raise ValueError(f"the batch_sampler gave {batch!r}, which is not a batch of rows")
        sizes.append(0)
        for position in batch:
            sizes[-1] += 1
            yield position
        if not sizes[-1]:
            raise ValueError("the batch_sampler is not allowed: no batch may be empty")


def _next_chunk(draws: Iterator[Any], rows: int) -> Ints:
    chunk = list(itertools.islice(draws, _CHUNK))
    try:
        positions = np.fromiter(map(operator.index, chunk), np.int64)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"the sampler gave something other than a row's number: {error}") from None
    wrong = positions[(positions < -rows) | (positions >= rows)]
    if len(wrong):
        raise IndexError(f"the sampler gave row {wrong[0]}, but the dataset has {rows} rows")
    return positions % rows
