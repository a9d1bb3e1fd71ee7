"""An epoch's batches as a torch sampler or batch sampler gives them, shared out among the ranks."""

from __future__ import annotations

import base64
import itertools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from sureframe.datasets.ranks import Ranks
from sureframe.datasets.schedule import PADDING, Schedule
from sureframe.datasets.transforming import seeded
from sureframe.sampling.timeline import Ints

_MOST_DRAWS = 100_000_000
_SHARD_COUNTS = ("num_replicas", "num_processes", "world_size", "num_shards")


@dataclass(frozen=True, eq=False)
class Order:
    """For each rank: the positions of its rows in the dataset, and the sizes of its batches."""

    positions: list[Ints]
    sizes: list[Ints]

    def packed(self) -> list[list[str]]:
        return [
            [pack(array.astype("<i8").tobytes()) for array in part] for part in (self.positions, self.sizes)
        ]

    @classmethod
    def unpacked(cls, texts: list[list[str]]) -> Order:
        return cls(*([np.frombuffer(unpack(text), "<i8") for text in part] for part in texts))


def pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


@dataclass(frozen=True)
class UserSampler:
    given: Any
    yields_batches: bool
    batch_size: int
    drop_last: bool

    @property
    def layers(self) -> list[Any]:
        """The sampler, and those that it wraps."""
        found = [self.given]
        while len(found) < 4 and (inner := getattr(found[-1], "sampler", None)) is not None:
            found.append(inner)
        return found

    @property
    def is_sharded(self) -> bool:
        """Whether each rank's sampler gives that rank's share already, as DistributedSampler does."""
        return any((getattr(one, name, 1) or 1) > 1 for one in self.layers for name in _SHARD_COUNTS)

    @property
    def is_random(self) -> bool:
        kinds = RandomSampler | SubsetRandomSampler | WeightedRandomSampler
        return any(isinstance(one, kinds) or getattr(one, "shuffle", False) is True for one in self.layers)

    @property
    def generator(self) -> Any:
        """The sampler's own torch generator, if it has one."""
        found = (getattr(one, "generator", None) for one in self.layers)
        return next((one for one in found if hasattr(one, "get_state")), None)

    @property
    def epoch(self) -> int | None:
        """The epoch that the sampler keeps for itself, if it does."""
        return next((one.epoch for one in self.layers if isinstance(getattr(one, "epoch", None), int)), None)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.layers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def steps(self, ranks: int) -> int:
        ranks = 1 if self.is_sharded else ranks
        if not self.yields_batches:
            return Schedule(len(self.given), self.batch_size, False, self.drop_last, ranks).steps
        return -(-len(self.given) // ranks)

    def order(self, ranks: Ranks, rows: int, seed: int, epoch: int) -> Order:
        """Every rank gets the same answer, and the same number of batches. Errors are raised on all of them."""
        own: tuple[Ints, Ints] | Exception
        try:
            with seeded((seed, epoch, ranks.rank * self.is_sharded, 2)):
                own = self._drawn(rows)
        except Exception as error:
            own = (
                error
                if ranks.count == 1 or type(error) in (ValueError, IndexError)
                else RuntimeError(repr(error))
            )
        checksum = None if isinstance(own, Exception) else zlib.crc32(np.sort(own[0]).data)
        is_sent = self.is_sharded or not ranks.rank or checksum is None
        drawn, checksums = zip(*ranks.gather((own if is_sent else None, checksum)), strict=True)
        if errors := [one for one in drawn if isinstance(one, Exception)]:
            raise errors[0]
        draws_from_all = any(isinstance(one, RandomSampler | WeightedRandomSampler) for one in self.layers)
        if len(set(checksums)) > 1 and not (self.is_sharded or draws_from_all):
            raise ValueError(
                "the ranks' samplers give different rows, which the loader would shard again. Give every rank the "
                "same sampler or, if it shards by itself, a num_replicas attribute as DistributedSampler has"
            )
        each = 1 if self.is_sharded else ranks.count
        shares = [
            self._share(one[0], one[1], rank, each)
            for one in drawn
            if one is not None
            for rank in range(each)
        ]
        steps = max(len(sizes) for _, sizes in shares)
        return Order(
            [np.append(positions, np.full(steps - len(sizes), PADDING)) for positions, sizes in shares],
            [np.append(sizes, np.ones(steps - len(sizes), np.int64)) for _, sizes in shares],
        )

    def _drawn(self, rows: int) -> tuple[Ints, Ints]:
        sizes: list[int] = []

        def counted(batch: Iterable[int]) -> list[int]:
            sizes.append(len(listed := list(batch)))
            return listed

        flat = itertools.chain.from_iterable(map(counted, self.given)) if self.yields_batches else self.given
        positions = np.fromiter(itertools.islice(flat, _MOST_DRAWS), np.int64)
        if len(positions) == _MOST_DRAWS or 0 in sizes:
            raise ValueError(
                "the sampler is not allowed: each pass over it must end, and no batch may be empty"
            )
        if len(wrong := positions[(positions < -rows) | (positions >= rows)]):
            raise IndexError(f"the sampler gave row {wrong[0]}, but the dataset has {rows} rows")
        return positions % rows, np.array(sizes, np.int64)

    def _share(self, positions: Ints, sizes: Ints, rank: int, ranks: int) -> tuple[Ints, Ints]:
        if self.yields_batches:
            return positions[np.repeat(np.arange(len(sizes)) % ranks == rank, sizes)], sizes[rank::ranks]
        schedule = Schedule(len(positions), self.batch_size, False, self.drop_last, ranks)
        return np.append(positions, PADDING)[schedule.order(0, 0, rank)], schedule.sizes
