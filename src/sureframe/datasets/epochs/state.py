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

from sureframe.datasets.epochs.budget import FailureCount
from sureframe.datasets.epochs.order import Order, steps_for
from sureframe.datasets.epochs.plan import Leg
from sureframe.sampling.timeline import Ints

_VERSION = 3
_FORMER_DEFAULT_SEED = 0


@dataclass(frozen=True)
class Schedule:
    """The settings that give an epoch its draws. A loader that finishes the epoch takes them from its state."""

    rows: int | None
    """None for a stream."""
    repeats: int = 1
    subsets: str | None = None
    """Tells subsets of equal length apart. A released state doesn't say."""
    buckets: str | None = None
    """The shapes of a BucketSampler."""
    shuffle: bool = False
    sampler: bool = False
    sharded: bool | None = None
    keeps_batches: bool | None = None
    """What ``Plan`` needs to know of the sampler. A released state says neither."""


@dataclass(frozen=True)
class Cursor:
    """How far one rank has got in its stream. Rows are numbered from 0 in each pass."""

    source: Any = None
    """The source's own state after ``source_rows`` rows, or None for the start of the pass."""
    source_rows: int = 0
    taken: int = 0
    """The rows before this one are used up, except those in ``waiting``."""
    waiting: tuple[tuple[int, int], ...] = ()
    """The number of each row that has draws left, and how many it has given."""
    first: int | None = None
    """A checksum of the first row's name. It shows whether rows that are read again come in the same order."""


@dataclass
class Place:
    """How far one pass has got. The fields from ``steps`` on are settled when it begins."""

    epoch: int
    step: int = 0
    is_over: bool = False
    """The loop has asked for a batch after the last."""
    tally: FailureCount = field(default_factory=FailureCount)
    steps: int | None = None
    """Of a stream, only once it has ended."""
    seed: int | None = None
    schedule: Schedule | None = None
    legs: list[Leg] = field(default_factory=list)
    sampled_order: Order | None = None
    """What the user's sampler gave, since it can't be asked to give the same again."""
    bucket_of: Ints | None = None
    """Each row's bucket, since a file that couldn't be measured once may be the next time."""
    cursors: list[Cursor] | None = None
    """One for each rank, if the stream can be resumed."""

    @property
    def is_midway(self) -> bool:
        return self.step > 0 and (self.steps is None or self.step < self.steps)


@dataclass(frozen=True)
class State:
    place: Place
    is_random: bool
    generator: torch.Tensor | None
    """The state of the sampler's own generator."""

    def to_dict(self) -> dict[str, Any]:
        place = self.place
        assert place.schedule is not None
        state = {
            "version": _VERSION,
            "seed": place.seed,
            "epoch": place.epoch,
            "step": place.step,
            "steps": place.steps,
            "over": place.is_over,
            "random": self.is_random,
            "schedule": asdict(place.schedule),
            "legs": [{**asdict(leg), "batch_sizes": list(leg.batch_sizes)} for leg in place.legs],
            "seen": place.tally.seen,
            "failures": dict(place.tally.failures),
            "excused": place.tally.excused,
            **dict.fromkeys(_OPTIONAL),
        }
        if place.sampled_order is not None:
            state["order"] = _pack_order(place.sampled_order)
            state["dropped"] = _pack_array(place.sampled_order.dropped)
        if self.generator is not None:
            state["generator"] = _pack(self.generator.numpy().tobytes())
        if place.bucket_of is not None:
            state["bucket_of"] = _pack_array(place.bucket_of, "<i2")
        if place.cursors is not None:
            state["cursors"] = [
                {**asdict(one), "waiting": list(map(list, one.waiting))} for one in place.cursors
            ]
        return state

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
        place = Place(
            epoch=state["epoch"],
            step=state["step"],
            is_over=state["over"],
            tally=FailureCount(state["seen"], Counter(state["failures"]), state["excused"]),
            steps=state["steps"],
            seed=state["seed"],
            schedule=Schedule(**state["schedule"]),
            legs=[Leg(**{**leg, "batch_sizes": tuple(leg["batch_sizes"])}) for leg in state["legs"]],
        )
        if place.step and not place.legs:
            raise ValueError("it has steps and no leg")
        if state["order"]:
            place.sampled_order = _unpack_order(state["order"], state["dropped"])
        if state["bucket_of"]:
            place.bucket_of = _unpack_array(state["bucket_of"], "<i2")
        if state["cursors"]:
            place.cursors = [
                Cursor(**{**one, "waiting": tuple(map(tuple, one["waiting"]))}) for one in state["cursors"]
            ]
        generator = None
        if state["generator"]:
            generator = torch.frombuffer(bytearray(_unpack(state["generator"])), dtype=torch.uint8)
        return cls(place, state["random"], generator)


_OPTIONAL = ("order", "dropped", "generator", "bucket_of", "cursors")


def _upgraded(state: Mapping[str, Any], *, has_seed: bool) -> dict[str, Any]:
    """A loader with a sampler wrote version 2, and any other loader version 1."""
    old = state["schedule"]
    batch_size = old["batch_size"]
    steps = steps_for(old["rows"], batch_size, old["ranks"], drop_last=old["drop_last"])
    is_random = old["shuffle"]
    if state.get("order"):
        order = _unpack_order(state["order"], None)
        steps = order.steps
        is_random = not order.without_wrapped_rows().is_sequential
    # After its last batch, a loader with a seed resumed with an empty pass, and one without began a new pass.
    had_seed = has_seed or state["seed"] == _FORMER_DEFAULT_SEED
    return {
        "excused": 0,
        **dict.fromkeys(_OPTIONAL),
        **state,
        "steps": steps,
        "over": state["step"] >= steps and not had_seed,
        "random": is_random,
        "schedule": {"rows": old["rows"], "shuffle": old["shuffle"], "sampler": state["version"] == 2},
        "legs": [{"ranks": old["ranks"], "batch_sizes": [batch_size], "drop_last": old["drop_last"]}],
    }


def _pack_order(order: Order) -> list[list[str]]:
    return [list(map(_pack_array, part)) for part in (order.positions, order.sizes)]


def _unpack_order(texts: list[list[str]], dropped: str | None) -> Order:
    positions, sizes = (list(map(_unpack_array, part)) for part in texts)
    if dropped is None:
        return Order(positions, sizes)
    return Order(positions, sizes, _unpack_array(dropped))


def _pack_array(values: Ints, stored_as: str = "<i8") -> str:
    return _pack(values.astype(stored_as).tobytes())


def _unpack_array(text: str, stored_as: str = "<i8") -> Ints:
    return np.frombuffer(_unpack(text), stored_as).astype(np.int64)


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
