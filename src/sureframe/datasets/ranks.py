"""Sums and gathers values across the ranks of a torch.distributed job."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job. Every rank must make the same calls in the same order."""

    rank: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> Ranks:
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        return cls()

    def total(self, counts: Mapping[str, int], names: list[str]) -> Counter[str]:
        values = torch.tensor([counts.get(name, 0) for name in names])
        if self.count > 1:
            distributed.all_reduce(values, group=_cpu_group())
        return +Counter(dict(zip(names, values.tolist(), strict=True)))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=_cpu_group())
        return values


def _cpu_group() -> Any:
    """Return a separate CPU group, so that these calls neither wait for the GPU nor mix with gradients."""
    world = distributed.group.WORLD
    if world not in _cpu_groups:
        _cpu_groups[world] = distributed.new_group(backend="gloo")
    return _cpu_groups[world]
