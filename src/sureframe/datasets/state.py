"""A loader's place in its run, and the plain data in which that is saved. docs/formats.md describes the format."""

from __future__ import annotations

import base64
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from sureframe.datasets.budget import FailureCount
from sureframe.datasets.order import Order, steps_for

_VERSION = 3
_FORMER_DEFAULT_SEED = 0


@dataclass(frozen=True)
class Schedule:
    """The settings that give a step its meaning, and so can't change in the middle of an epoch."""

    rows: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    ranks: int
    sampler: bool


@dataclass
class Place:
    """How far one pass has got. The last three fields are settled when it begins."""

    epoch: int
    step: int = 0
    is_over: bool = False
    """The loop has asked for a batch after the last."""
    tally: FailureCount = field(default_factory=FailureCount)
    steps: int | None = None
    seed: int | None = None
    sampled_order: Order | None = None
    """What the user's sampler gave, since it can't be asked to give the same again."""

    @property
    def is_midway(self) -> bool:
        return 0 < self.step < (self.steps or 0)


@dataclass(frozen=True)
class State:
    place: Place
    schedule: Schedule
    is_random: bool
    generator: torch.Tensor | None
    """The state of the sampler's own generator."""

    def to_dict(self) -> dict[str, Any]:
        place = self.place
        order = None
        if place.sampled_order is not None:
            order = _pack_order(place.sampled_order)
        generator = None
        if self.generator is not None:
            generator = _pack(self.generator.numpy().tobytes())
        return {
            "version": _VERSION,
            "seed": place.seed,
            "epoch": place.epoch,
            "step": place.step,
            "steps": place.steps,
            "over": place.is_over,
            "random": self.is_random,
            "schedule": asdict(self.schedule),
            "seen": place.tally.seen,
            "failures": dict(place.tally.failures),
            "excused": place.tally.excused,
            "order": order,
            "generator": generator,
        }

    @classmethod
    def from_dict(cls, state: Mapping[str, Any], *, has_seed: bool) -> State:
        """``has_seed`` is whether the loader that will resume has one."""
        version = state.get("version")
        if version not in range(1, _VERSION + 1):
            raise ValueError(f"the state is of version {version!r}; this release reads 1 to {_VERSION}")
        try:
            if version != _VERSION:
                state = _upgraded(state, has_seed=has_seed)
            return cls._parsed(state)
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise ValueError(f"the state is damaged, or not a VideoLoader's: {error!r}") from None

    @classmethod
    def _parsed(cls, state: Mapping[str, Any]) -> State:
        order = None
        if state["order"]:
            order = _unpack_order(state["order"])
        place = Place(
            epoch=state["epoch"],
            step=state["step"],
            is_over=state["over"],
            tally=FailureCount(state["seen"], Counter(state["failures"]), state["excused"]),
            steps=state["steps"],
            seed=state["seed"],
            sampled_order=order,
        )
        generator = None
        if state["generator"]:
            generator = torch.frombuffer(bytearray(_unpack(state["generator"])), dtype=torch.uint8)
        return cls(place, Schedule(**state["schedule"]), state["random"], generator)


def _upgraded(state: Mapping[str, Any], *, has_seed: bool) -> dict[str, Any]:
    """A loader with a sampler wrote version 2, and any other loader version 1."""
    schedule = Schedule(**state["schedule"], sampler=state["version"] == 2)
    steps = steps_for(schedule.rows, schedule.batch_size, schedule.ranks, drop_last=schedule.drop_last)
    is_random = schedule.shuffle
    if state.get("order"):
        order = _unpack_order(state["order"])
        steps = order.steps
        is_random = not order.without_wrapped_rows().is_sequential
    # After its last batch, a loader with a seed resumed with an empty pass, and one without began a new pass.
    had_seed = has_seed or state["seed"] == _FORMER_DEFAULT_SEED
    return {
        "excused": 0,
        "order": None,
        "generator": None,
        **state,
        "steps": steps,
        "over": state["step"] >= steps and not had_seed,
        "random": is_random,
        "schedule": asdict(schedule),
    }


def _pack_order(order: Order) -> list[list[str]]:
    parts = (order.positions, order.sizes)
    return [[_pack(array.astype("<i8").tobytes()) for array in part] for part in parts]


def _unpack_order(texts: list[list[str]]) -> Order:
    positions, sizes = ([np.frombuffer(_unpack(text), "<i8") for text in part] for part in texts)
    return Order(positions, sizes)


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
