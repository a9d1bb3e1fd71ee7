"""Batches for training and evaluation that no bad file can stop or skew."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any, Literal, NoReturn, Self

from sureframe import arguments
from sureframe.api.results import Batch
from sureframe.datasets.budget import Budget
from sureframe.datasets.dataset import VideoDataset
from sureframe.datasets.prefetch import Prefetcher, RowResult
from sureframe.datasets.ranks import Ranks
from sureframe.datasets.schedule import PADDING, Schedule
from sureframe.datasets.summary import Summary, merged
from sureframe.errors import Reason, SureframeError
from sureframe.events import emit

STATE_VERSION = 1
_SHARED_COUNTS = ["seen", "fatal", *map(str, Reason)]


class VideoLoader:
    """Yields ``Batch`` objects, decoding ahead in the dataset's workers. They depend on the seed and epoch alone.

    Under torch.distributed each rank gets its own share, and all ranks must iterate together.

    Args:
        dataset: A ``VideoDataset``.
        batch_size: The rows in each batch, on each rank.
        shuffle: Take the rows in a new order for each epoch. Call ``set_epoch`` before each.
        seed: Seeds the order, the replacements, random samplers and the transform. None means the dataset's.
        drop_last: Leave out the rows that don't fill a batch on every rank.
        on_error: A bad row is replaced by another (``"replace"``), given ``ok=False`` (``"mask"``), or raises
            (``"raise"``). None means ``"replace"`` when shuffling, and otherwise ``"mask"``.
        max_failures: The share of an epoch's samples that may fail. 1.0 allows all.
        prefetch: How many batches are decoded ahead. None means 2, or enough to fill every worker twice.
        distributed: False for a loader that one rank uses alone.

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
        dataset: VideoDataset,
        batch_size: int = 1,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        on_error: Literal["replace", "mask", "raise"] | None = None,
        max_failures: float = 0.1,
        *,
        prefetch: int | None = None,
        distributed: bool = True,
    ) -> None:
        if not isinstance(dataset, VideoDataset):
            raise ValueError(f"a {type(dataset).__name__} is not allowed as dataset: give a VideoDataset")
        for name, flag in (("shuffle", shuffle), ("drop_last", drop_last), ("distributed", distributed)):
            arguments.one_of(name, flag, (True, False))
        self.on_error = ("replace" if shuffle else "mask") if on_error is None else on_error
        arguments.one_of("on_error", self.on_error, ("replace", "mask", "raise"))
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.batch_size = arguments.integer("batch_size", batch_size, 1)
        self.seed = dataset.seed if seed is None else arguments.integer("seed", seed, 0)
        self.max_failures = arguments.number("max_failures", max_failures, most=1)
        self.epoch = 0
        self.summary: dict[str, Any] | None = None
        """The fields of the last finished epoch's log event."""
        self._prefetch = None if prefetch is None else arguments.integer("prefetch", prefetch, 1)
        self._distributed = distributed
        self._step, self._resuming, self._warned = 0, False, False
        self._budget = self._new_budget()
        if self.on_error == "mask" and dataset._on_error != "mask":
            dataset._require_fixed_shape()

    def __len__(self) -> int:
        return self._schedule().steps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the dataset's workers. Iterating again starts new ones."""
        self.dataset.close()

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
            self._budget = self._new_budget()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was yielded, as plain data that is the same on every rank."""
        budget = self._budget
        return {
            "version": STATE_VERSION,
            "seed": self.seed,
            "epoch": self.epoch,
            "step": self._step,
            "schedule": asdict(self._schedule()),
            "seen": budget.seen,
            "failures": dict(budget.failures),
        }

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
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                f"the state is of version {state.get('version')!r}; this release reads {STATE_VERSION}"
            )
        now, is_midway = asdict(self._schedule()), 0 < state["step"] < Schedule(**state["schedule"]).steps
        for name, then in state["schedule"].items():
            if is_midway and now[name] != then:
                raise ValueError(
                    f"can't resume mid-epoch: the state has {name}={then}, and this loader {now[name]}"
                )
        self.seed, self.epoch, self._resuming = state["seed"], state["epoch"], True
        self._step = state["step"] if is_midway or not state["step"] else len(self)
        self._budget = self._new_budget()
        self._budget.seen, self._budget.failures = state["seen"], Counter(state["failures"])

    def __iter__(self) -> Iterator[Batch]:
        ranks, schedule, epoch, summary = self._ranks(), self._schedule(), self.epoch, Summary()
        first = self._begin(schedule)
        ranks.start_together(
            {
                "rows": schedule.rows,
                "seed": self.seed,
                "batch_size": self.batch_size,
                "shuffle": self.shuffle,
                "drop_last": self.drop_last,
                "max_failures": self.max_failures,
                "epoch": epoch if self.shuffle else None,
                "step": first,
            }
        )
        budget, example = self._budget, None
        order = schedule.order(self.seed, epoch, ranks.rank)[first * self.batch_size :]
        prefetcher = Prefetcher(
            self.dataset, schedule, self.seed, epoch, replacing=self.on_error == "replace"
        )
        with closing(prefetcher.batches(order, self._prefetch)) as batches:
            for step in range(first, schedule.steps):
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

                own = Counter(str(error.reason) for error in errors)
                own.update(seen=sum(result.asked != PADDING for result in results), fatal=fatal is not None)
                counts = ranks.total(own, _SHARED_COUNTS)
                if counts.pop("fatal", 0):
                    _raise_together(ranks, fatal)
                budget.add(counts.pop("seen", 0), counts)
                if budget.exceeded:
                    raise budget.error(next(filter(None, ranks.gather(example)), None))
                if step == schedule.steps - 1:
                    # This comes before the last batch, since a trainer that knows the length asks for no more.
                    self.summary = {"epoch": epoch, **merged(ranks.gather(summary))}
                    emit("info", "epoch_end", rank=ranks.rank, **self.summary)
                self._step = step + 1
                yield batch

    def _begin(self, schedule: Schedule) -> int:
        if not self._resuming:
            if self.shuffle and self._step == schedule.steps > 0 and not self._warned:
                self._warned = True
                emit("warning", "epoch_repeated", epoch=self.epoch, fix="Call set_epoch for a new order.")
            self._step, self._budget = 0, self._new_budget()
        self._resuming = False
        return self._step

    def _ranks(self) -> Ranks:
        # The ranks are looked up each time, since a trainer may start torch.distributed after the loader is built.
        return Ranks.current() if self._distributed else Ranks()

    def _schedule(self) -> Schedule:
        return Schedule(len(self.dataset), self.batch_size, self.shuffle, self.drop_last, self._ranks().count)

    def _new_budget(self) -> Budget:
        return Budget(self.max_failures, self._schedule().samples, self.shuffle)


def _raise_together(ranks: Ranks, own: Exception | None) -> NoReturn:
    # Only our own errors are sure to pickle.
    told = (
        own
        if own is None or isinstance(own, SureframeError)
        else RuntimeError(f"rank {ranks.rank} raised {own!r}")
    )
    first = next(error for error in ranks.gather(told) if error is not None)
    raise own or first
