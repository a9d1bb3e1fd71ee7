"""Batches for training and evaluation that no bad file can stop or skew."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, Literal, NoReturn, Self

import numpy as np
from torch.utils.data import Dataset

from sureframe import arguments
from sureframe.api.results import Batch
from sureframe.datasets.budget import Budget
from sureframe.datasets.collating import Collator, RowResult
from sureframe.datasets.dataset import OnError
from sureframe.datasets.epoch import Epoch
from sureframe.datasets.members import Members
from sureframe.datasets.order import PADDING, Order, steps_for
from sureframe.datasets.prefetch import Prefetcher
from sureframe.datasets.ranks import Ranks
from sureframe.datasets.replacing import Replacements
from sureframe.datasets.state import Place, Schedule, State
from sureframe.datasets.summary import Summary, merged
from sureframe.datasets.user_sampler import UserSampler
from sureframe.errors import Reason, SureframeError
from sureframe.events import emit
from sureframe.sampling.global_generators import fresh_seed

_SHARED_COUNTS = ["seen", "fatal", "excused", *map(str, Reason)]


class VideoLoader:
    """Yields ``Batch`` objects, decoding ahead in the dataset's workers.

    In a random order, each pass is the next epoch. Under torch.distributed each rank gets its own share, and all
    ranks must iterate together.

    Args:
        dataset: A ``VideoDataset``, or a ``Subset`` or ``ConcatDataset`` of them.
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
        batch_sampler: Gives the rows of each batch, as in DataLoader.
        transform_workers: How many processes run the dataset's transform. With 0, the training thread does.
        collate: ``"stack"``, or ``"list"`` for clips of different shapes.
        process_group: The ranks that share the rows. None means all.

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
        self.summary: dict[str, Any] | None = None
        """The fields of the last finished epoch's log event."""
        self._prefetch = None
        if prefetch is not None:
            self._prefetch = arguments.integer("prefetch", prefetch, 1)
        self._workers = arguments.integer("transform_workers", transform_workers, 0)
        self._stacks = collate == "stack"
        self._distributed = distributed
        self._group = process_group
        self._sampler = self._checked_sampler(sampler, batch_sampler)
        self._is_random = shuffle or (self._sampler is not None and self._sampler.says_it_is_random)

        self._members = Members(dataset)
        self._members.require_alike(stacks=self._stacks)
        datasets = self._members.datasets
        self._on_error = on_error or self._members.chosen("on_error", (one._on_error for one in datasets))
        if seed is None:
            self.seed = self._members.chosen("seed", (one.seed for one in datasets))
        else:
            self.seed = arguments.integer("seed", seed, 0)
        # With a sampler, rows may be grouped by shape, and whether the order is random may show only later.
        if self._stacks and self._sampler is None and self.on_error == "mask":
            for member in datasets:
                member._require_fixed_shape()

        self._place = Place(epoch=0)
        self._is_loaded = False
        """The place comes from a saved state, and no pass has begun since."""
        self._resumes = False
        """The next pass carries on from that place."""
        self._epochs_chosen = [0] * len(datasets)

    def __len__(self) -> int:
        ranks = self._ranks().count
        if self._sampler is None:
            return steps_for(self._members.rows, self.batch_size, ranks, drop_last=self.drop_last)
        order = self._place.sampled_order
        if order is not None and self._sampler.is_sharded:
            return order.steps  # Another rank's share may be longer than this one's.
        return self._sampler.steps(ranks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the dataset's workers. Iterating again starts new ones."""
        for dataset in self._members.datasets:
            dataset.close()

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
        if self._on_error is not None:
            return self._on_error
        return "replace" if self._is_random else "mask"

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
        self._share_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was yielded, as plain data that is the same on every rank."""
        place = self._place
        if place.seed is None:
            place = replace(place, seed=self.seed)
        generator = None if self._sampler is None else self._sampler.generator
        of_generator = None
        if generator is not None:
            of_generator = generator.get_state()
        return State(place, self._schedule(), self._is_random, of_generator).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration carry on from a saved place.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            ValueError: The state is damaged or of a later version, or is from the middle of an epoch that had
                other rows, another batch size or another number of ranks.

        Example:
            >>> loader = sureframe.VideoLoader(sureframe.VideoDataset(["video.mp4"] * 3, 8, crop=112))
            >>> _ = next(iter(loader))
            >>> loader.load_state_dict(loader.state_dict())
            >>> len(list(loader))
            2
        """
        saved = State.from_dict(state, has_seed=self.seed is not None)
        place = saved.place
        then = asdict(saved.schedule)
        for name, value in asdict(self._schedule()).items():
            if then[name] == value:
                continue
            if place.is_midway:
                raise ValueError(
                    f"can't resume mid-epoch: the state has {name}={then[name]}, and this loader {value}"
                )
            place.sampled_order = None
        self._place = place
        self._is_loaded = True
        self._resumes = not place.is_over
        if self.seed is not None and place.seed is not None:
            self.seed = place.seed
        self._share_epoch()
        if self._sampler is not None and saved.schedule.sampler:
            if saved.is_random:
                self._is_random = True
            if saved.generator is not None and self._sampler.generator is not None:
                self._sampler.generator.set_state(saved.generator)

    def __iter__(self) -> Iterator[Batch]:
        ranks = self._ranks()
        place = self._next_place()
        self._start_together(ranks, place)
        if not place.step or place.is_midway:
            yield from self._batches(ranks, place)
        place.is_over = True

    def _next_place(self) -> Place:
        """Where the pass that is beginning starts."""
        for dataset, known in zip(self._members.datasets, self._epochs_chosen, strict=True):
            if dataset._epochs_chosen != known:
                self.set_epoch(dataset._epoch.get())
                break
        of_sampler = None
        if self._sampler is not None:
            of_sampler = self._sampler.newly_chosen_epoch()
        if of_sampler is not None:
            self.set_epoch(of_sampler)
        resumes = self._resumes
        self._is_loaded = False
        self._resumes = False
        is_used = self._place.seed is not None
        if is_used and not resumes:
            epoch = self.epoch
            if self._is_random:
                epoch += 1
            self.set_epoch(epoch)
        return self._place

    def _share_epoch(self) -> None:
        """Tell the sampler. An epoch that was chosen on a dataset before now no longer counts."""
        self._epochs_chosen = [dataset._epochs_chosen for dataset in self._members.datasets]
        if self._sampler is not None:
            self._sampler.set_epoch(self.epoch)

    def _start_together(self, ranks: Ranks, place: Place) -> None:
        if ranks.count == 1:
            return
        settings = asdict(self._schedule())
        settings["sampler"] = None
        if self._sampler is not None:
            settings["sampler"] = "sharded" if self._sampler.is_sharded else "whole"
        settings["the rows' names, labels or order"] = self._members.digest
        settings["seed"] = self.seed
        settings["on_error"] = self._on_error
        settings["max_failures"] = self.max_failures
        settings["epoch"] = place.epoch if self._is_random else None
        settings["step"] = place.step
        ranks.start_together(settings)

    def _plan(self, ranks: Ranks, place: Place) -> tuple[Epoch, Replacements | None]:
        """Settle the place's seed and order, where a saved state hasn't."""
        if place.seed is None:
            if self.seed is None:
                place.seed = ranks.gather(fresh_seed())[0]
            else:
                place.seed = self.seed
        rows = self._members.rows
        if self._sampler is None:
            pool = np.arange(rows)
            positions = pool
            if self.shuffle:
                positions = np.random.default_rng([place.seed, place.epoch]).permutation(rows)
            order = Order.of_rows(positions, self.batch_size, ranks.count, drop_last=self.drop_last)
        else:
            if place.sampled_order is None:
                place.sampled_order, is_sequential = self._sampler.order(ranks, rows, place.seed, place.epoch)
                if not is_sequential:
                    self._is_random = True
            order = place.sampled_order
            pool = order.drawn
        place.steps = order.steps
        epoch = Epoch(self._members, self._evened_out(order), place.seed, place.epoch, ranks.rank)
        if self.on_error != "replace":
            return epoch, None
        return epoch, Replacements(epoch, pool, has_buckets=self._has_buckets())

    def _evened_out(self, order: Order) -> Order:
        """Training wants a real row in every place, and evaluation wants none twice."""
        sampler = self._sampler
        is_sharded = sampler is not None and sampler.is_sharded
        is_training = self.on_error == "replace" or (self.on_error == "raise" and self._is_random)
        if not is_training:
            if is_sharded:
                return order.without_wrapped_rows()
            return order
        if is_sharded or (sampler is not None and sampler.yields_batches):
            return order.with_real_batches()
        return order.with_real_rows()

    def _has_buckets(self) -> bool:
        """Whether a row from another batch might not fit."""
        if self._sampler is None:
            return False
        shapes_vary = not all(dataset._has_fixed_shape for dataset in self._members.datasets)
        return self._sampler.chooses_batches or (
            self._sampler.may_group_rows and self._stacks and shapes_vary
        )

    def _batches(self, ranks: Ranks, place: Place) -> Iterator[Batch]:
        process = os.getpid()
        began = time.time()
        epoch, replacements = self._plan(ranks, place)
        budget = Budget(self.max_failures, len(epoch.order.drawn), self._is_random)
        summary = Summary()
        example = None
        with (
            closing(Collator(self._members, stacks=self._stacks, workers=self._workers)) as collator,
            closing(Prefetcher(epoch, collator, replacements).batches(place.step, self._prefetch)) as batches,
        ):
            for step in range(place.step, epoch.order.steps):
                started = time.perf_counter()
                results: list[RowResult] = []
                fatal: Exception | None = None
                try:
                    batch, results = next(batches)
                except Exception as error:
                    fatal = error
                summary.waited += time.perf_counter() - started
                summary.add(results)
                errors = [result.error for result in results if result.error is not None]
                if errors:
                    example = errors[0]
                if errors and self.on_error == "raise":
                    fatal = errors[0]

                counts = ranks.total(self._counts(results, fatal, began), _SHARED_COUNTS)
                if counts.pop("fatal", 0):
                    _raise_together(ranks, fatal)
                seen = counts.pop("seen", 0)
                excused = counts.pop("excused", 0)
                place.tally.add(seen, counts, excused)
                if budget.is_exceeded(place.tally):
                    raise budget.error(place.tally, next(filter(None, ranks.gather(example)), None))
                place.step = step + 1
                if place.step == epoch.order.steps:
                    # This comes before the last batch, since a trainer that knows the length asks for no more.
                    self.summary = {"epoch": epoch.number, **merged(ranks.gather(summary))}
                    emit("info", "epoch_end", rank=ranks.rank, **self.summary)
                yield batch
                if os.getpid() != process:
                    raise RuntimeError(
                        "this pass over the loader began in the parent process, whose threads a fork doesn't copy: "
                        "start a new pass in the child"
                    )

    def _counts(self, results: list[RowResult], fatal: Exception | None, began: float) -> Counter[str]:
        """This rank's part of one step's ``_SHARED_COUNTS``."""
        counts: Counter[str] = Counter()
        if fatal is not None:
            counts["fatal"] = 1
        for result in results:
            if result.asked != PADDING:
                counts["seen"] += 1
            if result.error is None:
                continue
            if self._is_excused(result, began):
                counts["excused"] += 1
            else:
                counts[str(result.error.reason)] += 1
        return counts

    def _is_excused(self, result: RowResult, began: float) -> bool:
        """Whether a failure is no news, and so doesn't count against ``max_failures``."""
        error = result.error
        assert error is not None
        if error.reason is Reason.TOO_SHORT or self._members.failed_at_listing(result.asked):
            return True
        # A sampler may draw one bad row many times. The replacement shows that storage still works.
        if result.is_repeat and result.row != result.asked:
            return True
        known_since = getattr(error, "quarantined_at", None)
        return known_since is not None and known_since < began

    def _checked_sampler(self, sampler: Any, batch_sampler: Any) -> UserSampler | None:
        has_other_order = sampler is not None or self.batch_size > 1 or self.shuffle or self.drop_last
        if batch_sampler is not None and has_other_order:
            raise ValueError("batch_sampler is not allowed with sampler, batch_size, shuffle or drop_last")
        if sampler is not None and self.shuffle:
            raise ValueError("sampler is not allowed with shuffle=True")
        if sampler is None and batch_sampler is None:
            return None
        given = sampler if batch_sampler is None else batch_sampler
        return UserSampler(
            given,
            yields_batches=batch_sampler is not None,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
        )

    def _ranks(self) -> Ranks:
        # The ranks are looked up each time, since a trainer may start torch.distributed after the loader is built.
        if self._distributed:
            return Ranks.current(self._group)
        return Ranks()

    def _schedule(self) -> Schedule:
        return Schedule(
            rows=self._members.rows,
            batch_size=self.batch_size,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
            ranks=self._ranks().count,
            sampler=self._sampler is not None,
        )


def _raise_together(ranks: Ranks, own: Exception | None) -> NoReturn:
    # Only our own errors are sure to pickle.
    told = own
    if own is not None and not isinstance(own, SureframeError):
        told = RuntimeError(f"rank {ranks.rank} raised {own!r}")
    first = next(error for error in ranks.gather(told) if error is not None)
    raise own or first
