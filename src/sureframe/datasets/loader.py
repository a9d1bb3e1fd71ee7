"""Batches for training and evaluation that no bad file can stop or skew."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, Literal, Self

from torch.utils.data import Dataset

from sureframe import arguments
from sureframe.api.results import Batch
from sureframe.datasets.dataset import OnError
from sureframe.datasets.epochs.state import Place, Schedule, State
from sureframe.datasets.feeds.dataset_feed import DatasetFeed
from sureframe.datasets.feeds.feed import Feed, LoaderOptions
from sureframe.datasets.ranks import Ranks
from sureframe.datasets.streams.stream import VideoStream
from sureframe.datasets.streams.stream_feed import StreamFeed
from sureframe.sampling.global_generators import fresh_seed


class VideoLoader:
    """Yields ``Batch`` objects, decoding ahead in the dataset's workers.

    In a random order, each pass is the next epoch. Under torch.distributed each rank gets its own share, and all
    ranks must iterate together.

    Args:
        dataset: A ``VideoDataset``, or a ``Subset`` or ``ConcatDataset`` of them. Or a ``VideoStream``, whose rows
            the loader neither shards nor shuffles, and whose bad rows it skips in place of replacing them.
        batch_size: The rows in each batch, on each rank.
        shuffle: Take the rows in a new order for each epoch.
        seed: Seeds the order, the replacements, random samplers and crops, functions and the transform, together
            with the epoch. None means the dataset's. If that is None too, each pass draws a new seed from torch's
            generator.
        drop_last: Leave out the rows that don't fill a batch on every rank.
        on_error: A bad row is replaced by another (``"replace"``), given ``ok=False`` and the label -100
            (``"mask"``), or raises (``"raise"``). None means the dataset's. If that is None too, it means
            ``"replace"`` when the order is random, and ``"mask"`` when it is sequential.
        max_failures: The share of an epoch's samples that may fail. 1.0 allows all. Rows that were known to be
            bad when the epoch began don't count, nor do clips that ``short="skip"`` leaves out.
        prefetch: How many batches are decoded ahead. None means 2, or enough to fill the CPU's workers and the
            GPU's sessions twice.
        distributed: False for a loader that one rank uses alone.
        sampler: Gives the rows of an epoch, as in DataLoader. The loader shards them, unless the sampler has.
        batch_sampler: Gives the rows of each batch, as in DataLoader. It may be a ``BucketSampler``.
        transform_workers: How many processes run the dataset's transform. With 0, the training thread does.
        collate: ``"stack"``, or ``"list"`` for clips of different shapes.
        process_group: The ranks that share the rows. None means all.
        repeats: How many draws each decode gives, each with its own frames, crop, flip, sound and transform. They
            come in different batches, a few steps apart, and an epoch is that many times as long.

    Raises:
        ValueError: An argument is not allowed, or concatenated datasets don't fit together. While iterating, the
            ranks differ in their rows, the order of those, the seed or the batch size.
        FailureBudgetExceeded: While iterating, more samples failed than ``max_failures`` allows.
        SureframeError: While iterating, no backend works, or a row failed under ``on_error="raise"``.

    Example:
        >>> dataset = sureframe.VideoDataset("train.csv", 8, crop=112)
        >>> with sureframe.VideoLoader(dataset, batch_size=3, max_failures=0.5) as loader:
        ...     [batch.ok.tolist() for batch in loader]
        [[True, False, True]]
    """

    batch_sampler = None
    """Lightning expects this beside ``sampler``."""

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int = 1,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        on_error: OnError | None = None,
        max_failures: float = 0.1,
        *,
        prefetch: int | None = None,
        distributed: bool = True,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        transform_workers: int = 0,
        collate: Literal["stack", "list"] = "stack",
        process_group: Any = None,
        repeats: int = 1,
    ) -> None:
        for name, flag in (("shuffle", shuffle), ("drop_last", drop_last), ("distributed", distributed)):
            arguments.one_of(name, flag, (True, False))
        arguments.one_of("collate", collate, ("stack", "list"))
        arguments.one_of("on_error", on_error, (None, "replace", "mask", "raise"))
        if process_group is not None and not distributed:
            raise ValueError("process_group is not allowed with distributed=False")
        self.dataset: Any = dataset
        self.batch_size = arguments.integer("batch_size", batch_size, 1)
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.max_failures = arguments.number("max_failures", max_failures, most=1)
        self.repeats = arguments.integer("repeats", repeats, 1)
        options = LoaderOptions(
            batch_size=self.batch_size,
            shuffle=shuffle,
            seed=None if seed is None else arguments.integer("seed", seed, 0),
            drop_last=drop_last,
            on_error=on_error,
            max_failures=self.max_failures,
            prefetch=None if prefetch is None else arguments.integer("prefetch", prefetch, 1),
            transform_workers=arguments.integer("transform_workers", transform_workers, 0),
            stacks=collate == "stack",
            repeats=self.repeats,
        )
        self._feed: Feed
        if isinstance(dataset, VideoStream):
            self._feed = StreamFeed(
                dataset, options, has_sampler=sampler is not None or batch_sampler is not None
            )
        else:
            self._feed = DatasetFeed(dataset, options, sampler, batch_sampler)
        self.seed = self._feed.seed
        self._distributed = distributed
        self._group = process_group
        self._place = Place(epoch=0)
        self._is_loaded = False
        """The place comes from a saved state, and no pass has begun since."""
        self._resumes = False
        """The next pass carries on from that place."""

    def __len__(self) -> int:
        return self._feed.length(self._ranks(), self._place)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the dataset's workers. Iterating again starts new ones."""
        self._feed.close()

    @property
    def sampler(self) -> Self:
        """Trainers such as Lightning's call ``loader.sampler.set_epoch``."""
        return self

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass, or the one chosen for the next."""
        return self._place.epoch

    @property
    def on_error(self) -> OnError:
        """What becomes of a bad row."""
        return self._feed.on_error

    @property
    def summary(self) -> dict[str, Any] | None:
        """The fields of the last finished epoch's log event."""
        return self._feed.summary

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Setting the epoch of a loaded state keeps its place.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: ``epoch`` is not such a number.

        Example:
            >>> loader = sureframe.VideoLoader(sureframe.VideoDataset("train.csv", 8, crop=112), shuffle=True)
            >>> loader.set_epoch(3)
            >>> loader.state_dict()["epoch"]
            3
        """
        epoch = arguments.integer("epoch", epoch, 0)
        self._is_loaded = self._is_loaded and epoch == self.epoch
        self._resumes = self._is_loaded
        if not self._resumes:
            self._place = Place(epoch)
        self._feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was yielded, as plain data that is the same on every rank."""
        place = self._place
        if place.seed is None:
            place = replace(place, seed=self.seed)
        if place.schedule is None:
            place = replace(place, schedule=self._feed.schedule())
        generator = None
        if self._feed.generator is not None:
            generator = self._feed.generator.get_state()
        return State(place, self._feed.is_random, generator).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration carry on from a saved place, on any number of ranks and with any batch size.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            ValueError: The state is damaged or of a later version, or is from the middle of an epoch that had
                other rows, another order, other buckets or another ``repeats``.

        Example:
            >>> loader = sureframe.VideoLoader(sureframe.VideoDataset(["video.mp4"] * 3, 8, crop=112))
            >>> _ = next(iter(loader))
            >>> loader.load_state_dict(loader.state_dict())
            >>> len(list(loader))
            2
        """
        saved = State.from_dict(state, has_seed=self.seed is not None)
        place = saved.place
        assert place.schedule is not None
        ranks = self._ranks()
        if place.is_midway:
            _require_same_draws(place.schedule, self._feed.schedule(), place.legs[-1].ranks == ranks.count)
            self._feed.adopt(place, ranks)
        elif place.schedule != self._feed.schedule():
            place.sampled_order = None
        self._place = place
        self._is_loaded = True
        self._resumes = not place.is_over
        if self.seed is not None and place.seed is not None:
            self.seed = place.seed
        self._feed.set_epoch(place.epoch)
        if place.schedule.sampler and self._feed.schedule().sampler:
            if saved.is_random:
                self._feed.is_random = True
            if saved.generator is not None and self._feed.generator is not None:
                self._feed.generator.set_state(saved.generator)

    def __iter__(self) -> Iterator[Batch]:
        process = os.getpid()
        ranks = self._ranks()
        place = self._next_place()
        self._start_together(ranks, place)
        if place.seed is None:
            place.seed = self.seed
        if place.seed is None:
            place.seed = ranks.gather(fresh_seed())[0]
        if not place.step:
            place.schedule = self._feed.schedule()
        if not place.step or place.is_midway:
            with closing(self._feed.batches(ranks, place)) as batches:
                for batch in batches:
                    yield batch
                    if os.getpid() != process:
                        raise RuntimeError(
                            "this pass over the loader began in the parent process, whose threads a fork doesn't "
                            "copy: start a new pass in the child"
                        )
        place.is_over = True

    def _next_place(self) -> Place:
        """Where the pass that is beginning starts."""
        chosen = self._feed.newly_chosen_epoch()
        if chosen is not None:
            self.set_epoch(chosen)
        resumes = self._resumes
        self._is_loaded = False
        self._resumes = False
        is_used = self._place.seed is not None
        if is_used and not resumes:
            epoch = self.epoch
            if self._feed.is_random:
                epoch += 1
            self.set_epoch(epoch)
        return self._place

    def _start_together(self, ranks: Ranks, place: Place) -> None:
        if ranks.count == 1:
            return
        leg = self._feed.leg(ranks)
        settings = asdict(self._feed.schedule())
        del settings["subsets"]  # The digest of the rows says as much.
        settings["batch_size"] = ", ".join(map(str, leg.batch_sizes))
        settings["drop_last"] = leg.drop_last
        settings["the rows' names, labels or order"] = self._feed.digest()
        settings["seed"] = self.seed
        settings["on_error"] = self._feed.chosen_on_error
        settings["max_failures"] = self.max_failures
        settings["epoch"] = place.epoch if self._feed.is_random else None
        settings["step"] = place.step
        ranks.start_together(settings)

    def _ranks(self) -> Ranks:
        # The ranks are looked up each time, since a trainer may start torch.distributed after the loader is built.
        if self._distributed:
            return Ranks.current(self._group)
        return Ranks()


def _require_same_draws(saved: Schedule, own: Schedule, has_same_ranks: bool) -> None:
    names = ["rows", "repeats", "buckets"]
    if has_same_ranks:
        # A job often has a DistributedSampler on several ranks, and shuffle=True on one.
        names += ["shuffle", "sampler"]
    for name in names:
        then = getattr(saved, name)
        now = getattr(own, name)
        if then != now:
            raise ValueError(f"can't resume mid-epoch: the state has {name}={then}, and this loader {now}")
    if saved.subsets not in (None, own.subsets):
        raise ValueError("can't resume mid-epoch: the state is of another subset of the dataset's rows")
