"""How many CPUs this process should keep busy."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import Path

from sureframe.gpu.process import loader_worker

_RANKS_ON_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def fair_share() -> int:
    """The CPUs that affinity and the cgroup allow, divided among the node's ranks and a DataLoader's workers."""
    machine = _machine()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    counts = (re.match(r"[1-9]\d*", text) for name in _RANKS_ON_NODE if (text := os.environ.get(name)))
    ranks = next((int(count[0]) for count in counts if count), 1)
    # Slurm and MPI may have bound each rank to CPUs of its own. torchrun's ranks share theirs.
    is_bound = allowed * ranks <= machine and "LOCAL_WORLD_SIZE" not in os.environ
    share = min(allowed if is_bound else allowed // ranks, (_quota() or machine * ranks) // ranks)
    loader = loader_worker()
    return max(1, share // (1 if loader is None else int(loader.num_workers)))


@functools.cache
def _machine() -> int:
    return os.cpu_count() or 1


@functools.cache
def _quota(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None
