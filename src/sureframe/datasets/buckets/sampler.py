"""Sorts a dataset's rows into buckets by shape and length, and reads each at its bucket's."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import Dataset

from sureframe import arguments
from sureframe.api.results import Batch
from sureframe.datasets.buckets.bucket_row import BucketRow
from sureframe.datasets.buckets.measures import Floats, Measures, measured
from sureframe.datasets.dataset import VideoDataset
from sureframe.datasets.epochs.members import Members
from sureframe.datasets.epochs.order import steps_for
from sureframe.datasets.epochs.plan import Leg, Plan, bucketed
from sureframe.datasets.items import Items
from sureframe.datasets.ranks import Ranks
from sureframe.datasets.shared_memory import SharedInteger
from sureframe.events import emit
from sureframe.media.picture.random_crops import RandomCrop, RandomResizedCrop
from sureframe.sampling.at_fps import AtFps
from sureframe.sampling.global_generators import fresh_seed
from sureframe.sampling.timeline import Ints
from sureframe.sampling.uniform import Uniform
from sureframe.sampling.window import Window
from sureframe.storage.keys.redaction import redact

Shape: TypeAlias = tuple[int, int, int]
"""Frames, height and width."""

_NO_BUCKET = -1
_UNMEASURED = -2
_SAME_ASPECT = math.log(1.05)
"""Sides are rounded to a model's patches, so that 256 x 448 and 480 x 832 both stand for 16:9."""
_MOST_BUCKETS = 2**15 - 1
"""A loader's state keeps each row's bucket in 16 bits."""
_ROUNDING = 1e-3
"""In seconds. Matroska's times are no finer."""


class BucketSampler:
    """A ``batch_sampler`` whose batches each have one of a few shapes, the same on every rank. It shards by itself.

    Of the buckets whose frames a row can fill, it goes to those of the nearest aspect ratio, then the nearest size,
    and then to the longest. A video goes to a bucket of one frame only if it can fill no other. The row comes out at
    its bucket's size, as ``fit`` says, and the bucket's length takes the place of the sampler's.

    Sizes and lengths come from the manifest's ``height`` and ``width`` with its ``num_frames``, ``duration`` and
    ``fps``, else from a scan in the dataset's quarantine folder. Any other file is probed now. A file that can't be
    probed goes to the fullest bucket, where it is replaced or masked as any bad row is.

    Args:
        dataset: A ``VideoDataset``, or a ``Subset`` or ``ConcatDataset`` of them. Its sampler is a count, a
            ``Window``, a ``Uniform`` or an ``AtFps``. A random crop is scaled to each bucket. A plain DataLoader
            needs the ``VideoDataset`` itself.
        buckets: The batch size on each rank, for each ``(frames, height, width)``.
        shuffle: Mix the rows, and the buckets' batches, anew for each epoch.
        drop_last: Leave out each bucket's rows that don't fill a batch on every rank.

    Attributes:
        counts: How many rows each bucket has.
        left_out: The rows that are too short for every bucket. A ``rows_left_out`` warning counts them.

    Raises:
        ValueError: An argument is not allowed, the dataset has a ``size`` or a centre crop, or no row fits a bucket.

    Example:
        >>> dataset = sureframe.VideoDataset(["video.mp4"] * 3, sureframe.Window(1, stride=2))
        >>> buckets = sureframe.BucketSampler(dataset, {(17, 64, 112): 3, (33, 64, 112): 2, (17, 64, 64): 4})
        >>> [batch.frames.shape for batch in sureframe.VideoLoader(dataset, batch_sampler=buckets)]
        [torch.Size([3, 17, 3, 64, 112])]
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        buckets: Mapping[Shape, int],
        shuffle: bool = True,
        *,
        drop_last: bool = False,
    ) -> None:
        arguments.one_of("shuffle", shuffle, (True, False))
        arguments.one_of("drop_last", drop_last, (True, False))
        self.dataset = dataset
        self.buckets = _checked(buckets)
        self.shuffle = shuffle
        self.drop_last = drop_last
        self._members = Members(dataset)
        self._kinds()  # It refuses a dataset's options before any file is opened.
        self._bucket_of = self._sorted_rows()
        self._epoch = SharedInteger()
        self._epochs_chosen = 0  # A loader watches this count.
        self._has_warned = False
        if self.left_out:
            count = len(self.left_out)
            message = f"{count} of {self._members.rows} rows are too short for every bucket, and are left out"
            emit("warning", "rows_left_out", count=count, message=message)

    def __len__(self) -> int:
        return self._steps(Ranks.current())

    def __iter__(self) -> Iterator[list[int]]:
        """This rank's batches, for a plain DataLoader. Real rows even out the ranks, as in DistributedSampler."""
        if not isinstance(self.dataset, VideoDataset):
            raise TypeError(
                f"a {type(self.dataset).__name__} would not tell its datasets of each row's bucket: give this "
                "BucketSampler to a VideoLoader, or choose the rows with VideoDataset.select"
            )
        ranks = Ranks.current()
        seed = self.dataset.seed
        if seed is None:
            seed = ranks.gather(fresh_seed())[0]
        seeds = (seed, self._epoch.get())
        if self.shuffle:
            self._epoch.set(self._epoch.get() + 1)
        bucket_of = self._agreed(ranks)
        leg = self._leg(ranks)
        plan = Plan(
            bucketed(bucket_of, leg, seeds, shuffle=self.shuffle), seeds, bucket_of=bucket_of, fills=True
        )
        shapes = list(self.buckets)
        for positions in plan.order([leg]).mapped(plan.positions_of).batches(ranks.rank):
            in_bucket = functools.partial(_in_bucket, shape=shapes[bucket_of[positions[0]]])
            rows = list(map(BucketRow, positions))
            for row in rows:
                row.in_bucket = in_bucket
            yield list(rows)

    @property
    def counts(self) -> dict[Shape, int]:
        counts = np.bincount(self._bucket_of[self._bucket_of >= 0], minlength=len(self.buckets))
        return dict(zip(self.buckets, counts.tolist(), strict=True))

    @property
    def left_out(self) -> list[int]:
        rows: list[int] = np.flatnonzero(self._bucket_of == _NO_BUCKET).tolist()
        return rows

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: ``epoch`` is not such a number.

        Example:
            >>> sureframe.BucketSampler(sureframe.VideoDataset(["video.mp4"], 1), {(9, 64, 112): 2}).set_epoch(1)
        """
        self._epoch.set(arguments.integer("epoch", epoch, 0))
        self._epochs_chosen += 1

    def _leg(self, ranks: Ranks) -> Leg:
        return Leg(ranks.count, tuple(self.buckets.values()), self.drop_last)

    def _steps(self, ranks: Ranks) -> int:
        return sum(
            steps_for(rows, self.buckets[shape], ranks.count, drop_last=self.drop_last)
            for shape, rows in self.counts.items()
        )

    def _agreed(self, ranks: Ranks) -> Ints:
        """Each row's bucket. The first rank's holds, since storage may have failed one rank's probe alone."""
        if len(set(ranks.gather(zlib.crc32(self._bucket_of.data)))) > 1:
            self._bucket_of = ranks.gather(self._bucket_of[: None if ranks.rank == 0 else 0])[0]
        return self._bucket_of

    def _at_least_as_long(self, bucket: int) -> list[int]:
        lengths = [frames for frames, _, _ in self.buckets]
        return [other for other, frames in enumerate(lengths) if frames >= lengths[bucket]]

    def _warn_if_unfilled(self, batch: Batch) -> None:
        """A column in the wrong unit would otherwise pad most clips, and nobody would be told."""
        if self._has_warned or isinstance(batch.mask, dict):
            return
        for source, info, mask in zip(batch.sources, batch.infos, batch.mask, strict=True):
            if mask.numpy().all() or info is None or info.damage is not None:
                continue
            self._has_warned = True
            message = (
                f"the clip fills {int(mask.sum())} of its bucket's {len(mask)} frames, and is padded. Its length in "
                "the manifest or the scan is wrong: a duration is in seconds. Other such clips are not reported"
            )
            emit("warning", "bucket_not_filled", source=redact(str(source)), message=message)
            return

    def _kinds(self) -> list[Items]:
        """For each bucket, the options of each dataset."""
        return [_in_bucket(one, shape)._items for shape in self.buckets for one in self._members.datasets]

    def _sorted_rows(self) -> Ints:
        members = self._members
        ids = members.ids(np.arange(members.rows))
        shapes = np.array(list(self.buckets))
        bucket_of = np.empty(members.rows, np.int64)
        cause = "all are too short"
        for number, dataset in enumerate(members.datasets):
            is_own = members.member_numbers(ids) == number
            rows = np.array([members.locate(row_id)[1] for row_id in ids[is_own].tolist()], np.int64)
            rate = getattr(dataset._sampler, "fps", None)
            found = measured(dataset, np.unique(rows).tolist(), by_time=rate is not None)
            most = _most_frames(found, rate, getattr(dataset._sampler, "stride", 1))
            bucket_of[is_own] = _nearest(found.height[rows], found.width[rows], most[rows], shapes)
            if found.first_error is not None:
                cause = f"they are too short or can't be read, as for {found.first_error}"
        if not (bucket_of >= 0).any():
            raise ValueError(f"none of the {members.rows} rows fits a bucket: {cause}")
        bucket_of[bucket_of == _UNMEASURED] = np.bincount(bucket_of[bucket_of >= 0]).argmax()
        return bucket_of


def _checked(buckets: object) -> dict[Shape, int]:
    """In the order of their shapes, so that a saved state doesn't depend on how they were written."""
    usage = "give a dict from (frames, height, width) to a batch size"
    if not isinstance(buckets, Mapping) or not 0 < len(buckets) <= _MOST_BUCKETS:
        raise ValueError(f"buckets is not allowed: {usage}, with 1 to {_MOST_BUCKETS} entries")
    checked = {}
    for shape, size in buckets.items():
        if not isinstance(shape, tuple) or len(shape) != 3:
            raise ValueError(f"the bucket {shape!r} is not allowed: {usage}")
        frames, height, width = (arguments.integer("a bucket's side or length", one, 1) for one in shape)
        checked[frames, height, width] = arguments.integer("a bucket's batch size", size, 1)
    return dict(sorted(checked.items()))


def _most_frames(found: Measures, rate: float | None, stride: int) -> Floats:
    """How many slots each row can fill."""
    length = found.num_frames
    if rate is not None:
        on_grid = np.ceil((found.duration - _ROUNDING) * float(rate))
        length = np.where(found.num_frames == 1, 1, on_grid)  # A still picture has no duration to speak of.
    most: Floats = np.ceil(length / stride)
    return most


def _nearest(height: Floats, width: Floats, most_frames: Floats, shapes: Ints) -> Ints:
    """Each row's bucket. Most rows of a large dataset are alike, so each distinct kind is placed once."""
    lengths = np.unique(shapes[:, 0])
    is_measured = np.isfinite(height + width + most_frames)
    filled = np.searchsorted(lengths, most_frames, side="right")
    table = np.stack([height, width, filled], axis=1)[is_measured]
    kinds, kind_of = np.unique(table, axis=0, return_inverse=True)
    of_kind = [_bucket_for(rows, columns, lengths[: int(count)], shapes) for rows, columns, count in kinds]
    bucket_of = np.full(len(height), _UNMEASURED)
    bucket_of[is_measured] = np.array(of_kind, np.int64)[kind_of.ravel()]
    return bucket_of


def _bucket_for(height: float, width: float, lengths: Ints, shapes: Ints) -> int:
    """``lengths`` are the buckets' lengths that the row can fill, in order."""
    if not len(lengths):
        return _NO_BUCKET
    frames, heights, widths = shapes.T
    fits = frames <= lengths[-1]
    if lengths[-1] > 1:
        fits &= frames > 1
    aspect = np.abs(np.log(widths / heights * height / width))
    fits &= aspect <= aspect[fits].min() + _SAME_ASPECT
    size = np.abs(np.log(heights * widths / (height * width)))
    return int(np.lexsort((aspect, -frames, size, ~fits))[0])


def _in_bucket(dataset: VideoDataset, shape: Shape) -> VideoDataset:
    frames, height, width = shape
    sampler = _of_length(dataset._sampler, frames)
    picture = dataset._settings.result_groups[0]
    crop = picture.crop
    if isinstance(crop, RandomResizedCrop):
        own_height, own_width = arguments.sides("size", crop.size)
        stretch = width / height * own_height / own_width
        crop = replace(crop, size=(height, width), ratio=[ratio * stretch for ratio in crop.ratio])
        return dataset.with_options(sampler, crop=crop)
    if isinstance(crop, RandomCrop):
        short_side: Any = crop.short_side or picture.size
        if short_side is not None:
            scale = min(height, width) / min(arguments.sides("size", crop.size))
            short_side = [round(side * scale) for side in arguments.sides("short_side", short_side)]
        crop = replace(crop, size=(height, width), short_side=short_side)
        return dataset.with_options(sampler, size=None, crop=crop)
    if picture.size is not None or crop is not None:
        raise ValueError(
            "a dataset with size= or a centre crop is not allowed, since each bucket has its own size: leave those out"
        )
    return dataset.with_options(sampler, size=(height, width))


def _of_length(sampler: object, frames: int) -> Window | Uniform | AtFps:
    if isinstance(sampler, Window):
        return replace(sampler, n=frames)
    if isinstance(sampler, Uniform) and sampler.start is None and sampler.end is None:
        return replace(sampler, n=frames)
    if isinstance(sampler, AtFps) and sampler == AtFps(
        sampler.fps, sampler.max_frames, overflow=sampler.overflow
    ):
        return replace(sampler, max_frames=frames)
    raise ValueError(
        f"the dataset's sampler {sampler!r} is not allowed, since each bucket has its own length: give a count, "
        "a Window, a Uniform with no bounds, or an AtFps with only fps, max_frames and overflow"
    )
