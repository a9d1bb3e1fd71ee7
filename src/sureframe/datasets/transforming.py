"""Runs the user's transform under random states that depend on the clip's seeds alone."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from sureframe.forks import Locked

_random_state = Locked()


class Transformed(NamedTuple):
    value: Any
    is_drawn: bool
    """The transform used random numbers."""


def transformed(
    transform: Callable[[torch.Tensor], Any], frames: torch.Tensor, salt: tuple[int, ...]
) -> Transformed:
    with seeded(salt, frames.device) as seed:
        value, after = transform(frames), _next_draws()
        _seed(seed)
        return Transformed(value, after != _next_draws())


@contextmanager
def seeded(salt: tuple[int, ...], device: torch.device | None = None) -> Iterator[int]:
    """Seed the global random states of Python, NumPy and torch for the block, and then restore them."""
    seed, gpus = (
        int(np.random.SeedSequence(salt).generate_state(1)[0]),
        [device] if device and device.type == "cuda" else [],
    )
    with _random_state._lock, torch.random.fork_rng(gpus):
        states = random.getstate(), np.random.get_state()
        _seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        try:
            yield seed
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _next_draws() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand(1, device="cpu").item()
