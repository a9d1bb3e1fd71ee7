"""The global random generators of Python, NumPy and torch, from which the user's own code may draw."""

from __future__ import annotations

import random
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from sureframe.forks import Locked

_guard = Locked()
_are_lent = ContextVar("are_lent", default=False)


def fresh_seed() -> int:
    """A seed from torch's generator, so that it follows ``torch.manual_seed``. Without torch, any seed."""
    torch = sys.modules.get("torch")
    if torch is None:
        return secrets.randbits(62)
    return int(torch.randint(1 << 62, (), device="cpu"))


@contextmanager
def seeded(seeds: Sequence[int], gpu: int | None = None) -> Iterator[None]:
    """Seed the generators for the block, and then restore them.

    All threads share them. So use this only where the user's thread can't be drawing from them at the same time.
    """
    # NumPy's generator and torch's are one algorithm, so from one seed they would give the same numbers.
    seed, numpy_seed = np.random.SeedSequence(seeds).generate_state(2).tolist()
    with ExitStack() as stack:
        if gpu is not None or not _are_lent.get():
            stack.enter_context(lent(gpu))
        random.seed(seed)
        np.random.seed(numpy_seed)
        for generator in _of_torch(gpu):
            generator.manual_seed(seed)
        token = _are_lent.set(False)  # The states matter again, to the code in the block.
        try:
            yield
        finally:
            _are_lent.reset(token)


@contextmanager
def lent(gpu: int | None = None) -> Iterator[None]:
    """Restore the generators after the block. That costs far more than seeding, so ``seeded`` skips it inside one."""
    of_torch = _of_torch(gpu)
    with _guard._lock:
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch_states = [generator.get_state() for generator in of_torch]
        token = _are_lent.set(True)
        try:
            yield
        finally:
            _are_lent.reset(token)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in zip(of_torch, torch_states, strict=True):
                generator.set_state(state)


def _of_torch(gpu: int | None) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    if gpu is None:
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[gpu]]
