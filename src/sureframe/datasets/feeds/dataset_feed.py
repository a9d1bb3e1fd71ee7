"""Settles the plan of each epoch over a map-style dataset, and has this rank's share of it decoded."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from sureframe.api.results import Batch
from sureframe.datasets.buckets.sampler import BucketSampler
from sureframe.datasets.epochs.budget import Budget
from sureframe.datasets.epochs.epoch import Epoch
from sureframe.datasets.epochs.members import Members
from sureframe.datasets.epochs.order import Order, steps_for
from sureframe.datasets.epochs.plan import Leg, Plan, bucketed
from sureframe.datasets.epochs.replacing import Replacements
from sureframe.datasets.epochs.state import Place, Schedule
from sureframe.datasets.epochs.user_sampler import UserSampler
from sureframe.datasets.feeds.collating import Collator
from sureframe.datasets.feeds.feed import Feed, LoaderOptions, require_fresh_draws
from sureframe.datasets.feeds.lockstep import Lockstep
from sureframe.datasets.feeds.prefetch import Prefetcher
from sureframe.datasets.feeds.reused_memory import ReusedMemory
from sureframe.datasets.feeds.share import Share
from sureframe.datasets.ranks import Ranks


class DatasetFeed(Feed):
    def __init__(self, dataset: object, options: LoaderOptions, sampler: Any, batch_sampler: Any) -> None:
        self._options = options
        self._memory = ReusedMemory()
        self._sampler: UserSampler | None = None
        self._buckets: BucketSampler | None = None
        self._take_sampler(dataset, sampler, batch_sampler)
        self._members = Members(dataset)
        self._members.require_alike(stacks=options.stacks)
        datasets = self._members.datasets
        self.chosen_on_error = options.on_error or self._members.chosen(
            "on_error", (one._on_error for one in datasets)
        )
        self.seed = options.seed
        if options.seed is None:
            self.seed = self._members.chosen("seed", (one.seed for one in datasets))
        self.is_random = self._shuffles
        if self._sampler is not None:
            self.is_random = self._sampler.says_it_is_random
            self.generator = self._sampler.generator
        # With a sampler, rows may be grouped by shape, and whether the order is random may show only later.
        if options.stacks and sampler is None and batch_sampler is None and self.on_error == "mask":
            for member in datasets:
                member._items.require_fixed_shape()
        require_fresh_draws([member._items for member in datasets], options.repeats)
        self._epochs_chosen = [0] * len(self._choosers)

    def close(self) -> None:
        self._memory.clear()
        for dataset in self._members.datasets:
            dataset.close()

    def schedule(self) -> Schedule:
        shapes = None
        if self._buckets is not None:
            shapes = " ".join("x".join(map(str, shape)) for shape in self._buckets.buckets)
        return Schedule(
            rows=self._members.rows,
            repeats=self._options.repeats,
            subsets=self._members.subsets,
            buckets=shapes,
            shuffle=self._shuffles,
            sampler=self._sampler is not None,
            sharded=self._sampler is not None and self._sampler.is_sharded,
            keeps_batches=self._keeps_batches(),
        )

    def leg(self, ranks: Ranks) -> Leg:
        if self._buckets is not None:
            return self._buckets._leg(ranks)
        batching = self._sampler or self._options
        return Leg(ranks.count, (batching.batch_size,), batching.drop_last)

    def digest(self) -> str:
        return self._members.digest

    def length(self, ranks: Ranks, place: Place) -> int:
        steps = self._steps_of_whole_epoch(ranks, place) * self._options.repeats
        if not place.is_midway:
            return steps
        if self._set_leg(ranks, place):
            place.steps = place.legs[-1].first_step + self._plan(place).order(place.legs).steps
        # A trainer counts on from the step that it saved, and may keep this length for later epochs too.
        return max(steps, place.steps or 0)

    def set_epoch(self, epoch: int) -> None:
        self._epochs_chosen = [one._epochs_chosen for one in self._choosers]
        if self._sampler is not None:
            self._sampler.set_epoch(epoch)

    def newly_chosen_epoch(self) -> int | None:
        for one, known in zip(self._choosers, self._epochs_chosen, strict=True):
            if one._epochs_chosen != known:
                return int(one._epoch.get())
        if self._sampler is None:
            return None
        return self._sampler.newly_chosen_epoch()

    def adopt(self, place: Place, ranks: Ranks) -> None:
        assert place.schedule is not None
        own = self.schedule()
        leg = self.leg(ranks)
        first = place.legs[0]
        if place.schedule.sharded is None:
            # On other ranks, the same job may have another sampler. Only a sharded one ends its shares with repeats.
            sharded = own.sharded or (place.schedule.sampler and first.ranks != ranks.count)
            keeps_batches = own.keeps_batches and place.schedule.sampler
            place.schedule = replace(place.schedule, sharded=sharded, keeps_batches=keeps_batches)
            # Beside torch's BatchSampler, such a state has the loader's own batch size.
            if self._sampler is not None and self._sampler.yields_batches and not keeps_batches:
                assert place.sampled_order is not None
                size = int(place.sampled_order.sizes[0].max())
                place.legs[0] = Leg(first.ranks, (size,), leg.drop_last)
        if place.schedule.keeps_batches and first.batch_sizes != leg.batch_sizes:
            raise ValueError(
                f"can't resume mid-epoch with batch_size={leg.batch_sizes[0]}: the state's sampler may have grouped "
                f"its rows by shape, for batch_size={first.batch_sizes[0]}"
            )

    def batches(self, ranks: Ranks, place: Place) -> Generator[Batch, None, None]:
        options = self._options
        self._set_leg(ranks, place)
        self._draw_rows(ranks, place)
        plan = self._plan(place)
        epoch = Epoch(self._members, plan, plan.order(place.legs), ranks.rank)
        first_step = place.legs[-1].first_step
        place.steps = first_step + epoch.steps
        budget = Budget(options.max_failures, plan.samples, self.is_random)
        lockstep = Lockstep(ranks, place.tally, budget, raises=self.on_error == "raise")
        replacements = None
        if self.on_error == "replace":
            replacements = functools.cache(functools.partial(self._replacements, epoch, place))
        with closing(self._collator()) as collator, Prefetcher(collator, options.repeats) as prefetcher:
            share = Share(epoch, options, collator, prefetcher, replacements)
            with closing(share.steps(place.step - first_step)) as steps:
                while place.step < place.steps:
                    batch = lockstep.next(steps)
                    assert batch is not None
                    if self._buckets is not None:
                        self._buckets._warn_if_unfilled(batch)
                    place.step += 1
                    if place.step == place.steps:
                        # This comes before the last batch, since a trainer that knows the length asks for no more.
                        self.summary = lockstep.finish(place.epoch)
                    yield batch

    @property
    def _shuffles(self) -> bool:
        if self._buckets is None:
            return self._options.shuffle
        return self._buckets.shuffle

    @property
    def _choosers(self) -> list[Any]:
        """What the user may call ``set_epoch`` on, besides a sampler of their own."""
        if self._buckets is None:
            return self._members.datasets
        return [*self._members.datasets, self._buckets]

    def _take_sampler(self, dataset: object, sampler: Any, batch_sampler: Any) -> None:
        options = self._options
        has_other_order = (
            sampler is not None or options.batch_size > 1 or options.shuffle or options.drop_last
        )
        if batch_sampler is not None and has_other_order:
            raise ValueError("batch_sampler is not allowed with sampler, batch_size, shuffle or drop_last")
        if sampler is not None and options.shuffle:
            raise ValueError("sampler is not allowed with shuffle=True")
        if isinstance(sampler, BucketSampler):
            raise ValueError("a BucketSampler is not allowed as sampler: give it as batch_sampler")
        if isinstance(batch_sampler, BucketSampler):
            if batch_sampler.dataset is not dataset:
                raise ValueError("the BucketSampler is not allowed, since it was made for another dataset")
            self._buckets = batch_sampler
        elif sampler is not None or batch_sampler is not None:
            self._sampler = UserSampler(
                sampler if batch_sampler is None else batch_sampler,
                yields_batches=batch_sampler is not None,
                batch_size=options.batch_size,
                drop_last=options.drop_last,
            )

    def _keeps_batches(self) -> bool:
        """Whether a row from another batch might not fit."""
        if self._sampler is None:
            return False
        shapes_vary = not all(dataset._items.has_fixed_shape for dataset in self._members.datasets)
        return self._sampler.chooses_batches or (
            self._sampler.may_group_rows and self._options.stacks and shapes_vary
        )

    def _steps_of_whole_epoch(self, ranks: Ranks, place: Place) -> int:
        options = self._options
        if self._buckets is not None:
            return self._buckets._steps(ranks)
        if self._sampler is None:
            return steps_for(self._members.rows, options.batch_size, ranks.count, drop_last=options.drop_last)
        order = place.sampled_order
        if order is not None and self._sampler.is_sharded and place.legs[0] == self.leg(ranks):
            return order.steps  # Another rank's share may be longer than this one's.
        return self._sampler.steps(ranks.count)

    def _set_leg(self, ranks: Ranks, place: Place) -> bool:
        """Make the place go on with these ranks and batch sizes. Returns whether that changes it."""
        leg = replace(self.leg(ranks), first_step=place.step)
        if place.legs and place.legs[-1] == leg:
            return False
        if not place.step:
            place.sampled_order = None
        place.legs = [one for one in place.legs if one.first_step < place.step]
        if not place.legs or place.legs[-1] != leg:
            place.legs.append(leg)
        return True

    def _draw_rows(self, ranks: Ranks, place: Place) -> None:
        """Settle what a sampler says of the epoch, where a saved state hasn't."""
        assert place.seed is not None
        if place.step:
            return
        if self._buckets is not None:
            place.bucket_of = self._buckets._agreed(ranks)
        if self._sampler is not None and place.sampled_order is None:
            rows = self._members.rows
            place.sampled_order, is_sequential = self._sampler.order(ranks, rows, place.seed, place.epoch)
            if not is_sequential:
                self.is_random = True

    def _plan(self, place: Place) -> Plan:
        schedule = place.schedule
        assert schedule is not None and place.seed is not None
        seeds = (place.seed, place.epoch)
        first = place.legs[0]
        if place.sampled_order is not None:
            rows = place.sampled_order
        elif place.bucket_of is not None:
            rows = bucketed(place.bucket_of, first, seeds, shuffle=schedule.shuffle)
        else:
            positions = np.arange(self._members.rows)
            if schedule.shuffle:
                positions = np.random.default_rng(seeds).permutation(self._members.rows)
            rows = Order.of_rows(positions, first.batch_sizes[0], first.ranks, drop_last=first.drop_last)
        return Plan(
            rows,
            seeds,
            schedule.repeats,
            bucket_of=place.bucket_of,
            shuffle=schedule.shuffle,
            keeps_batches=bool(schedule.keeps_batches),
            is_sharded=bool(schedule.sharded),
            fills=self.on_error == "replace" or (self.on_error == "raise" and self.is_random),
        )

    def _replacements(self, epoch: Epoch, place: Place, bucket: int) -> Replacements:
        assert place.schedule is not None
        spare = np.zeros(0, np.int64)
        if place.sampled_order is not None:
            pool = place.sampled_order.drawn
        elif place.bucket_of is not None:
            assert self._buckets is not None
            pool = np.flatnonzero(place.bucket_of == bucket)
            # A rare bucket may have no good row. Any row that is long enough can be read at its shape.
            spare = np.flatnonzero(np.isin(place.bucket_of, self._buckets._at_least_as_long(bucket)))
        else:
            pool = np.arange(self._members.rows)
        return Replacements(epoch, pool, spare, has_buckets=bool(place.schedule.keeps_batches))

    def _collator(self) -> Collator:
        options = self._options
        datasets = self._members.datasets
        kinds = [dataset._items for dataset in datasets]
        if self._buckets is not None:
            kinds = self._buckets._kinds()
        return Collator(
            kinds,
            itertools.chain.from_iterable(dataset.columns for dataset in datasets),
            has_float_labels=any(dataset.labels.dtype == np.float32 for dataset in datasets),
            stacks=options.stacks,
            workers=options.transform_workers,
            is_uniform=len(datasets) == 1,
            in_place=options.repeats == 1,
            memory=self._memory,
        )
