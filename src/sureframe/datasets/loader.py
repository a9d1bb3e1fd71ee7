"""Batches for training and evaluation that no bad file can stop or skew."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, Literal, NoReturn, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from sureframe import arguments
from sureframe.api.results import Batch
from sureframe.datasets.budget import Budget
from sureframe.datasets.collating import Collator, RowResult
from sureframe.datasets.dataset import fresh_seed
from sureframe.datasets.epoch import Epoch
from sureframe.datasets.members import Members
from sureframe.datasets.prefetch import Prefetcher
from sureframe.datasets.ranks import Ranks
from sureframe.datasets.sampled_order import Order, UserSampler, pack, unpack
from sureframe.datasets.schedule import PADDING, Schedule
from sureframe.datasets.summary import Summary, merged
from sureframe.errors import Reason, SureframeError
from sureframe.events import emit

_STATE_VERSIONS = (1, 2)
"""Version 2 adds a sampler's order. A loader with no sampler writes version 1."""
_SHARED_COUNTS = ["seen", "fatal", "excused", *map(str, Reason)]


@dataclass(frozen=True)
class _Place:
    """What was drawn at the start of the latest pass, which a resumed one must use again."""

    seed: int | None = None
    order: Order | None = None


class VideoLoader:
    """Yields ``Batch`` objects, decoding ahead in the dataset's workers. They depend on the seed and epoch alone.

    Under torch.distributed each rank gets its own share, and all ranks must iterate together.

    Args:
        dataset: A ``VideoDataset``, or a ``Subset`` or ``ConcatDataset`` of them.
        batch_size: The rows in each batch, on each rank.
        shuffle: Take the rows in a new order for each epoch.
        seed: Seeds the order, the replacements, random samplers and crops, and the transform, together with the
            epoch, so call ``set_epoch`` before each. None means the dataset's. If that is None too, each pass draws
            a new seed from torch's generator.
        drop_last: Leave out the rows that don't fill a batch on every rank.
        on_error: A bad row is replaced by another (``"replace"``), given ``ok=False`` (``"mask"``), or raises
            (``"raise"``). None means ``"replace"`` when the order is random or the dataset replaces, else ``"mask"``.
        max_failures: The share of an epoch's samples that may fail. 1.0 allows all. Files that the ledger knew to be
            bad when the epoch began don't count, nor do clips that ``short="skip"`` leaves out.
        prefetch: How many batches are decoded ahead. None means 2, or enough to fill every worker twice.
        distributed: False for a loader that one rank uses alone.
        sampler: Gives the rows of an epoch, as in DataLoader. The loader shards them, unless the sampler has.
        batch_sampler: Gives the rows of each batch, as in DataLoader.
        transform_workers: How many processes run the dataset's transform. With 0, the training thread does.
        collate: ``"stack"``, or ``"list"`` for clips of different shapes.
        process_group: The ranks that share the rows. None means all.

    Raises:
        ValueError: An argument is not allowed or, while iterating, the ranks differ in rows, seed or batch size.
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
        on_error: Literal["replace", "mask", "raise"] | None = None,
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
        self._members = Members(dataset)
        for name, flag in (("shuffle", shuffle), ("drop_last", drop_last), ("distributed", distributed)):
            arguments.one_of(name, flag, (True, False))
        arguments.one_of("collate", collate, ("stack", "list"))
        self.dataset: Any = dataset
        self.shuffle, self.drop_last = shuffle, drop_last
        self.batch_size = arguments.integer("batch_size", batch_size, 1)
        self._sampler = self._checked_sampler(sampler, batch_sampler)
        self._is_random = shuffle or (self._sampler is not None and self._sampler.is_random)
        first = self._members.datasets[0]
        usual = "replace" if self._is_random or first._on_error == "replace" else "mask"
        self.on_error = usual if on_error is None else on_error
        arguments.one_of("on_error", self.on_error, ("replace", "mask", "raise"))
        self.seed = first.seed if seed is None else arguments.integer("seed", seed, 0)
        self.max_failures = arguments.number("max_failures", max_failures, most=1)
        self.epoch = 0
        self.summary: dict[str, Any] | None = None
        """The fields of the last finished epoch's log event."""
        self._prefetch = None if prefetch is None else arguments.integer("prefetch", prefetch, 1)
        self._workers, self._stacks = (
            arguments.integer("transform_workers", transform_workers, 0),
            collate == "stack",
        )
        self._distributed, self._group = distributed, process_group
        self._step, self._resuming, self._has_drawn, self._warned = 0, False, False, False
        self._place, self._is_finished = _Place(), False
        self._budget = Budget(self.max_failures, 0, self._is_random)
        for member in self._members.datasets if self._stacks and self.on_error == "mask" else ():
            member._require_fixed_shape()

    def __len__(self) -> int:
        if self._sampler is None:
            return self._schedule().steps
        order = self._place.order
        is_known = order is not None and self._sampler.is_sharded  # Another rank's share may be longer.
        return len(order.sizes[0]) if order and is_known else self._sampler.steps(self._ranks().count)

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

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order and random draws. Setting the epoch of a loaded state keeps its place.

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
        if arguments.integer("epoch", epoch, 0) != self.epoch:
            self.epoch, self._step, self._resuming = int(epoch), 0, False
            self._place, self._budget = _Place(), Budget(self.max_failures, 0, self._is_random)
        if self._sampler is not None:
            self._sampler.set_epoch(self.epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was yielded, as plain data that is the same on every rank."""
        budget, order = self._budget, self._place.order
        state: dict[str, Any] = {
            "version": 1 if self._sampler is None else 2,
            "seed": self._place.seed if self.seed is None else self.seed,
            "epoch": self.epoch,
            "step": self._step,
            "schedule": asdict(self._schedule()),
            "seen": budget.seen,
            "failures": dict(budget.failures),
            **({"excused": budget.excused} if budget.excused else {}),
        }
        if self._sampler is not None:
            generator = self._sampler.generator
            state["order"] = None if order is None else order.packed()
            state["generator"] = None if generator is None else pack(generator.get_state().numpy().tobytes())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration carry on from a saved place.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            ValueError: The state is of another version, or is from the middle of an epoch that had other rows,
                another batch size or another number of ranks.

        Example:
            >>> loader = sureframe.VideoLoader(sureframe.VideoDataset(["video.mp4"] * 3, 8, crop=112))
            >>> _ = next(iter(loader))
            >>> loader.load_state_dict(loader.state_dict())
            >>> len(list(loader))
            2
        """
        if state.get("version") not in _STATE_VERSIONS:
            raise ValueError(f"the state is of version {state.get('version')!r}; this release reads 1 and 2")
        order = Order.unpacked(state["order"]) if state.get("order") else None
        steps = Schedule(**state["schedule"]).steps if order is None else len(order.sizes[0])
        is_midway, now = 0 < state["step"] < steps, asdict(self._schedule())
        then = {**state["schedule"], "sampler": state["version"] == 2}
        for name, value in {**now, "sampler": self._sampler is not None}.items():
            if is_midway and then[name] != value:
                raise ValueError(
                    f"can't resume mid-epoch: the state has {name}={then[name]}, and this loader {value}"
                )
        if self._sampler is not None:
            self._sampler.set_epoch(state["epoch"])
            if state.get("generator") and (generator := self._sampler.generator) is not None:
                generator.set_state(
                    torch.frombuffer(bytearray(unpack(state["generator"])), dtype=torch.uint8)
                )
        # With no seed, nothing calls set_epoch, so the pass after a finished one is a new one.
        self.epoch, self._resuming = state["epoch"], is_midway or self.seed is not None
        self.seed = self.seed if self.seed is None or state["seed"] is None else state["seed"]
        self._place = _Place(
            state["seed"], order if then["ranks"] == now["ranks"] and self._sampler else None
        )
        self._is_finished = bool(state["step"]) and not is_midway
        self._step = len(self) if self._is_finished and self._sampler is None else state["step"]
        failures, excused = Counter(state["failures"]), state.get("excused", 0)
        self._budget = Budget(self.max_failures, 0, self._is_random, state["seen"], failures, excused)

    def __iter__(self) -> Iterator[Batch]:
        ranks, summary, began = self._ranks(), Summary(), time.time()
        epoch, first = self._begin(ranks)
        budget, example, steps = self._budget, None, len(epoch.sizes)
        with closing(Collator(self._members, stacks=self._stacks, workers=self._workers)) as collator:
            prefetcher = Prefetcher(epoch, collator, replacing=self.on_error == "replace")
            with closing(prefetcher.batches(first, self._prefetch)) as batches:
                for step in range(first, steps):
                    started = time.perf_counter()
                    results: list[RowResult] = []
                    try:
                        batch, results = next(batches)
                        errors = [result.error for result in results if result.error is not None]
                        fatal: Exception | None = errors[0] if errors and self.on_error == "raise" else None
                    except Exception as error:
                        errors, fatal = [], error
                    summary.waited += time.perf_counter() - started
                    summary.add(results)
                    example = errors[0] if errors else example
                    self._has_drawn |= collator.has_drawn or any(
                        getattr(one.outcome, "is_drawn", 0) for one in results
                    )

                    own = Counter(
                        "excused" if _is_excused(error, began) else str(error.reason) for error in errors
                    )
                    own.update(
                        seen=sum(result.asked != PADDING for result in results), fatal=fatal is not None
                    )
                    counts = ranks.total(own, _SHARED_COUNTS)
                    if counts.pop("fatal", 0):
                        _raise_together(ranks, fatal)
                    seen, excused = counts.pop("seen", 0), counts.pop("excused", 0)
                    budget.add(seen, counts, excused)
                    if budget.exceeded:
                        raise budget.error(next(filter(None, ranks.gather(example)), None))
                    if step == steps - 1:
                        # This comes before the last batch, since a trainer that knows the length asks for no more.
                        self.summary = {"epoch": epoch.number, **merged(ranks.gather(summary))}
                        emit("info", "epoch_end", rank=ranks.rank, **self.summary)
                    self._step, self._is_finished = step + 1, step == steps - 1
                    yield batch

    def _begin(self, ranks: Ranks) -> tuple[Epoch, int]:
        """The plan for this pass, and the step at which it starts."""
        if self._sampler is not None and (own := self._sampler.epoch) is not None and not self._resuming:
            # As with a DataLoader, the epoch may have been set on the sampler. With no seed, nobody need set it.
            self.set_epoch(
                own + (self.seed is None and self._is_finished and own == self.epoch and self._step > 0)
            )
        resuming, self._resuming = self._resuming, False
        if not resuming:
            is_repeat = self.seed is not None and self._is_finished and self._step
            if is_repeat and (self._is_random or self._has_drawn) and not self._warned:
                self._warned = True
                fix = "Call set_epoch for a new order and new draws, or give the dataset seed=None."
                emit("warning", "epoch_repeated", epoch=self.epoch, fix=fix)
            self._step, self._place, self._is_finished = 0, _Place(), False
            self._budget = Budget(self.max_failures, 0, self._is_random)
        schedule = self._schedule()
        ranks.start_together(
            {
                "rows": schedule.rows,
                "seed": self.seed,
                "batch_size": self.batch_size,
                "shuffle": self.shuffle,
                "drop_last": self.drop_last,
                "max_failures": self.max_failures,
                "sampler": self._sampler and ("sharded" if self._sampler.is_sharded else "whole"),
                "epoch": self.epoch if self._is_random else None,
                "step": self._step,
            }
        )
        seed, order = self._place.seed if self.seed is None else self.seed, self._place.order
        if seed is None:
            seed = ranks.gather(fresh_seed())[0]
        if self._sampler is not None and order is None:
            order = self._sampler.order(ranks, schedule.rows, seed, self.epoch)
            self._has_drawn |= bool((np.diff(order.positions[0][order.positions[0] != PADDING]) < 0).any())
        self._place = _Place(seed, order)
        epoch = Epoch(self._members, order or schedule, seed, self.epoch, ranks.rank)
        self._budget.samples = epoch.samples
        return epoch, len(epoch.sizes) if self._is_finished and self._step else self._step

    def _checked_sampler(self, sampler: Any, batch_sampler: Any) -> UserSampler | None:
        if batch_sampler is not None and (
            sampler is not None or self.batch_size > 1 or self.shuffle or self.drop_last
        ):
            raise ValueError("batch_sampler is not allowed with sampler, batch_size, shuffle or drop_last")
        if sampler is not None and self.shuffle:
            raise ValueError("sampler is not allowed with shuffle=True")
        given = sampler if batch_sampler is None else batch_sampler
        if given is not None and not isinstance(given, Iterable):
            raise ValueError(
                f"sampler={given!r} is not allowed: give a torch Sampler, which chooses rows and not frames"
            )
        return (
            None
            if given is None
            else UserSampler(given, given is batch_sampler, self.batch_size, self.drop_last)
        )

    def _ranks(self) -> Ranks:
        # The ranks are looked up each time, since a trainer may start torch.distributed after the loader is built.
        return Ranks.current(self._group) if self._distributed else Ranks()

    def _schedule(self) -> Schedule:
        return Schedule(
            self._members.rows, self.batch_size, self.shuffle, self.drop_last, self._ranks().count
        )


def _is_excused(error: SureframeError, began: float) -> bool:
    known_since = getattr(error, "quarantined_at", None)
    return error.reason is Reason.TOO_SHORT or (known_since is not None and known_since < began)


def _raise_together(ranks: Ranks, own: Exception | None) -> NoReturn:
    # Only our own errors are sure to pickle.
    told = (
        own
        if own is None or isinstance(own, SureframeError)
        else RuntimeError(f"rank {ranks.rank} raised {own!r}")
    )
    first = next(error for error in ranks.gather(told) if error is not None)
    raise own or first
