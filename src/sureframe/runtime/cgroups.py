"""The CPU and memory limits of this process's control group, and of those above it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    """Each is infinite if nothing sets it."""

    cpus: float = math.inf
    memory: float = math.inf


@functools.cache
def limits(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> tuple[Limits, Limits]:
    """The limits that the host's ranks share, and those of the group that Slurm makes for one task."""
    found = {False: Limits(), True: Limits()}
    for folder in _folders(root, membership):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        memory = [number for name in names for number in _numbers(folder, name)]
        is_own = folder.name.startswith("task_")
        so_far = found[is_own]
        cpus = quota[0] / quota[1] if len(quota) == 2 and min(quota) > 0 else math.inf
        found[is_own] = Limits(min(so_far.cpus, cpus), min([so_far.memory, *memory]))
    return found[False], found[True]


def _folders(root: Path, membership: Path) -> Iterator[Path]:
    """Version 1 has a tree for each controller. In a container, the root may be the container's own group."""
    lines = ["0::/", "1:cpu:/", "2:memory:/"]
    with contextlib.suppress(OSError):
        lines += membership.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        for tree in {"", "cpu", "memory"} & set(controllers.split(",")):
            group = Path(path.lstrip("/"))
            yield from (root / tree / part for part in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Empty if a file is missing, or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
