"""What a loader asks of the thing that it loads, which is a dataset or a stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sureframe.api.results import Batch
from sureframe.datasets.dataset import OnError
from sureframe.datasets.epochs.plan import Leg
from sureframe.datasets.epochs.state import Place, Schedule
from sureframe.datasets.items import Items
from sureframe.datasets.ranks import Ranks
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.uniform import Uniform
from sureframe.sampling.views import Views
from sureframe.sampling.window import Window


@dataclass(frozen=True)
class LoaderOptions:
    """``VideoLoader``'s arguments, once checked."""

    batch_size: int
    shuffle: bool
    seed: int | None
    drop_last: bool
    on_error: OnError | None
    max_failures: float
    prefetch: int | None
    transform_workers: int
    stacks: bool
    repeats: int


class Feed(ABC):
    seed: int | None
    chosen_on_error: OnError | None
    """The loader's, or else the dataset's."""
    is_random: bool
    """Whether each pass is a new epoch."""
    summary: dict[str, Any] | None = None
    generator: torch.Generator | None = None
    """The sampler's own."""

    @property
    def on_error(self) -> OnError:
        if self.chosen_on_error is not None:
            return self.chosen_on_error
        return "replace" if self.is_random else "mask"

    @abstractmethod
    def schedule(self) -> Schedule: ...

    @abstractmethod
    def leg(self, ranks: Ranks) -> Leg: ...

    @abstractmethod
    def length(self, ranks: Ranks, place: Place) -> int: ...

    @abstractmethod
    def digest(self) -> str | None:
        """It must be the same on every rank."""

    @abstractmethod
    def set_epoch(self, epoch: int) -> None:
        """Tell the sampler or the source. An epoch that was chosen on a dataset before now no longer counts."""

    @abstractmethod
    def newly_chosen_epoch(self) -> int | None:
        """The epoch, if somebody has chosen one on the dataset, the sampler or the source."""

    @abstractmethod
    def adopt(self, place: Place, ranks: Ranks) -> None:
        """Check a place that was saved mid-epoch, and fill in what its state doesn't say."""

    @abstractmethod
    def batches(self, ranks: Ranks, place: Place) -> Generator[Batch, None, None]:
        """The rest of the pass. The place moves on before each batch is yielded."""

    @abstractmethod
    def close(self) -> None: ...


def require_fresh_draws(kinds: Sequence[Items], repeats: int) -> None:
    """Refuse ``repeats`` where it would only give the same clip again."""
    if repeats > 1 and not any(map(_is_random, kinds)):
        raise ValueError(
            f"repeats={repeats} is not allowed, since nothing is random, and a row's draws would all be the same: "
            "use Window, Uniform(rule='random'), a random crop or a transform"
        )


def _is_random(kind: Items) -> bool:
    settings = kind.reader.engine.settings
    # Nothing shows whether the user's own code is random.
    if kind.transform is not None or isinstance(kind.sampler, UserFunction):
        return True
    return settings.framing.crop is not None or _draws_frames(kind.sampler)


def _draws_frames(sampler: object) -> bool:
    if isinstance(sampler, Views):
        is_placed_evenly = isinstance(sampler.sampler, Window) and not sampler.independent
        return not is_placed_evenly and _draws_frames(sampler.sampler)
    if isinstance(sampler, Window):
        return sampler.at == "random"
    return isinstance(sampler, Uniform) and sampler.rule == "random"
