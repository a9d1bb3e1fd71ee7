"""Sums and gathers values across the ranks of a torch.distributed job."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from sureframe.runtime import cpus

T = TypeVar("T")

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job. Every rank must make the same calls in the same order."""

    rank: int = 0
    count: int = 1
    group: Any = None
    """The user's process group. None is the whole job."""

    @classmethod
    def current(cls, group: Any = None) -> Ranks:
        if distributed.is_available() and distributed.is_initialized():
            rank = distributed.get_rank(group)
            if rank < 0:
                raise ValueError("process_group is not allowed: this rank is not in it")
            return cls(rank, distributed.get_world_size(group), group)
        if group is not None:
            raise ValueError("process_group is not allowed: torch.distributed is not initialised")
        return cls()

    def total(self, counts: Mapping[str, int], names: list[str]) -> Counter[str]:
        if self.count == 1:
            return +Counter(counts)
        values = torch.tensor([counts.get(name, 0) for name in names])
        distributed.all_reduce(values, group=_cpu_group(self.group))
        return +Counter(dict(zip(names, values.tolist(), strict=True)))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=_cpu_group(self.group))
        return values

    def start_together(self, settings: Mapping[str, object]) -> None:
        """Raise ValueError on every rank unless all have these settings. Also share out each host's CPUs."""
        gathered = self.gather((dict(settings), cpus.own_place()))
        if self.count == distributed.get_world_size():
            cpus.share_among([place for _, place in gathered])
        differences = []
        for name in settings:
            first_with = {other[name]: rank for rank, (other, _) in reversed(list(enumerate(gathered)))}
            if len(first_with) > 1:
                examples = sorted(first_with.items(), key=lambda item: item[1])[:4]
                differences.append(
                    f"{name} ({', '.join(f'{value} on rank {rank}' for value, rank in examples)})"
                )
        if differences:
            raise ValueError(
                f"the ranks' loaders differ in {' and '.join(differences)}. The loader shards by itself, so give "
                "every rank the whole dataset, in one order, and the same settings, or set distributed=False"
            )


def _cpu_group(group: Any = None) -> Any:
    """Return a separate CPU group, so that these calls neither wait for the GPU nor mix with gradients."""
    world = distributed.group.WORLD
    if group not in (None, world):
        if "gloo" in distributed.get_backend(group):
            return group
        if group not in _cpu_groups:  # Ranks outside the group take no part in making this one.
            members = distributed.get_process_group_ranks(group)
            timeout = _timeout_of(group)
            _cpu_groups[group] = distributed.new_group(
                members, timeout, "gloo", use_local_synchronization=True
            )
        return _cpu_groups[group]
    if world not in _cpu_groups:
        _cpu_groups[world] = distributed.new_group(backend="gloo", timeout=_timeout_of(world))
    return _cpu_groups[world]


def _timeout_of(group: Any) -> timedelta:
    """The job's own timeout, if it is above the 30 minutes that a new group gets. torch has no public way to ask."""
    found: list[timedelta] = []
    for device in getattr(group, "_device_types", ()):
        with contextlib.suppress(AttributeError, RuntimeError):
            found.append(group._get_backend(device).options._timeout)
    return max([*found, timedelta(minutes=30)])
