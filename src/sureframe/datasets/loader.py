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
from sureframe.datasets.prefetch import Prefetcher, Slot
from sureframe.datasets.ranks import Ranks
from sureframe.datasets.schedule import PADDING, Schedule
from sureframe.datasets.summary import Summary, merged
from sureframe.errors import Reason, SureframeError
from sureframe.events import emit

STATE_VERSION = 1
_SHARED_COUNTS = ["seen", "fatal", *map(str, Reason)]


class VideoLoader:
    """Yields Batches, decoding ahead in the dataset's workers. They depend on the seed and epoch alone.

    Under torch.distributed each rank gets its own share, and all must iterate together. For a loader
    that one rank uses alone, pass ``distributed=False``.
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
        self.dataset.close()

    @property
    def sampler(self) -> Self:
        """Trainers such as Lightning's call ``loader.sampler.set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Call before each epoch. Setting the epoch that a loaded state is in keeps its place."""
        if arguments.integer("epoch", epoch, 0) != self.epoch:
            self.epoch, self._step, self._resuming = int(epoch), 0, False
            self._budget = self._new_budget()

    def state_dict(self) -> dict[str, Any]:
        """Plain data, the same on every rank: the place after the last batch that was yielded."""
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
        """Make the next iteration carry on from that place."""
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
        budget, example = self._budget, None
        order = schedule.order(self.seed, epoch, ranks.rank)[first * self.batch_size :]
        depth = self._prefetch or max(2, -(-2 * self.dataset.decoder._engine.workers // self.batch_size))
        prefetcher = Prefetcher(
            self.dataset, schedule, self.seed, epoch, replacing=self.on_error == "replace"
        )
        with closing(prefetcher.batches(order, depth)) as batches:
            for step in range(first, schedule.steps):
                started = time.perf_counter()
                slots: list[Slot] = []
                try:
                    batch, slots = next(batches)
                    errors = [slot.error for slot in slots if slot.error is not None]
                    fatal: Exception | None = errors[0] if errors and self.on_error == "raise" else None
                except Exception as error:
                    errors, fatal = [], error
                summary.waited += time.perf_counter() - started
                summary.add(slots)
                example = errors[0] if errors else example

                own = Counter(str(error.reason) for error in errors)
                own.update(seen=sum(slot.asked != PADDING for slot in slots), fatal=fatal is not None)
                counts = ranks.total(own, _SHARED_COUNTS)
                if counts.pop("fatal", 0):
                    _raise_together(ranks, fatal)
                budget.add(counts.pop("seen", 0), counts)
                if budget.exceeded:
                    raise budget.error(next(filter(None, ranks.gather(example)), None))
                if step == schedule.steps - 1:
                    # Before the last batch, since a trainer that knows the length may not ask for another.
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
        # Asked each time, since a trainer may start torch.distributed after the loader is built.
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
