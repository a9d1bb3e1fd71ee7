"""The global random generators of Python, NumPy and torch, from which the user's own code may draw."""

from __future__ import annotations

import random
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from sureframe.forks import Locked

_guard = Locked()


def fresh_seed() -> int:
    """A seed from torch's generator, so that it follows ``torch.manual_seed``. Without torch, any seed."""
    torch = sys.modules.get("torch")
    if torch is None:
        return secrets.randbits(62)
    return int(torch.randint(1 << 62, (), device="cpu"))


@contextmanager
def seeded(seeds: Sequence[int], gpu: int | None = None) -> Iterator[None]:
    """Seed the generators for the block, and then restore them.

    All threads share them. So use this in the user's own thread, which can't be drawing from them at the same time.
    """
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    of_torch = []
    torch = sys.modules.get("torch")
    if torch is not None:
        of_torch.append(torch.default_generator)
        if gpu is not None:
            of_torch.append(torch.cuda.default_generators[gpu])
    with _guard._lock:
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch_states = [generator.get_state() for generator in of_torch]
        try:
            random.seed(seed)
            np.random.seed(seed)
            for generator in of_torch:
                generator.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in zip(of_torch, torch_states, strict=True):
                generator.set_state(state)
