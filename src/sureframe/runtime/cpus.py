"""How many CPU workers this process should keep busy."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import re
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sureframe.backends.cuda.process import loader_worker, visible_gpus
from sureframe.runtime import cgroups

# Set by torchrun, Open MPI, Intel MPI and MPICH, and Slurm.
_RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_WORKER_BYTES = 256 << 20
"""About what a worker takes for 1080p video. Workers get half of a memory limit, and the trainer the rest."""


class LocalRank(NamedTuple):
    """Where a rank runs."""

    host: str
    cpus: frozenset[int]


_agreed: tuple[int, float] | None = None
"""The ranks on this host and this rank's CPUs, once the ranks have told each other their places."""


def fair_share() -> int:
    """The CPUs that affinity and the cgroup allow, divided among the host's ranks and a DataLoader's workers."""
    ranks, cpus = _agreed or _estimate()
    shared, own = cgroups.limits()
    quota = min(shared.cpus / ranks, own.cpus)
    memory = min(shared.memory / ranks, own.memory)
    # Part of a CPU is worth a worker, unless other ranks round up too.
    share = min(cpus, quota + (0.999 if ranks == 1 else 0), memory / 2 / _WORKER_BYTES)
    loader = loader_worker()
    return max(1, int(share + 1e-6) // (1 if loader is None else int(loader.num_workers)))


def own_place() -> LocalRank:
    return LocalRank(socket.gethostname(), frozenset(_allowed()))


def share_among(places: Sequence[LocalRank]) -> None:
    """Take every rank's place. Each CPU is divided among the ranks that may run on it."""
    global _agreed
    own = own_place()
    here = [place for place in places if place.host == own.host]
    users = Counter(cpu for place in here for cpu in place.cpus)
    _agreed = len(here), sum(1 / max(1, users[cpu]) for cpu in own.cpus)


def openmp_places() -> set[int] | None:
    """If torch's OpenMP has bound this thread to one CPU, the CPUs that the process had before."""
    if not any(name in os.environ for name in _OPENMP_BINDING) or "torch._C" not in sys.modules:
        return None
    return _places_in(sys.modules["torch._C"].__file__) or None


@functools.cache
def _places_in(library: str) -> set[int]:
    cpus: set[int] = set()
    with contextlib.suppress(OSError, AttributeError):
        openmp = ctypes.CDLL(library)  # Symbol lookup also searches the libraries that this one links to.
        for place in range(openmp.omp_get_num_places()):
            ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, ids)
            cpus.update(ids)
    return cpus


def _allowed() -> Any:
    return openmp_places() or (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(_machine())
    )


def _estimate() -> tuple[int, float]:
    """The ranks on this host and this rank's CPUs, from what the launcher left in the environment."""
    ranks = _ranks_on_host()
    allowed = len(_allowed())
    if ranks == 1:
        return 1, allowed
    # A launcher may have bound each rank to some of its own CPUs.
    pool = allowed
    if "LOCAL_WORLD_SIZE" in os.environ:
        with contextlib.suppress(OSError):
            pool = len(os.sched_getaffinity(os.getppid()))
    elif any(name in os.environ for name in _RANKS_ON_HOST):
        whole = _number("SLURM_CPUS_ON_NODE") or _machine()
        pool = whole if "SLURM_CPUS_ON_NODE" in os.environ or allowed * ranks <= whole else allowed
    return ranks, min(allowed, max(pool, allowed) / ranks)


def _ranks_on_host() -> int:
    stated = next(filter(None, map(_number, _RANKS_ON_HOST)), 0)
    if stated > 1 or "LOCAL_WORLD_SIZE" in os.environ:
        return max(1, stated)
    # Lightning and torch.multiprocessing.spawn give only the size of the whole job.
    distributed: Any = sys.modules.get("torch.distributed")
    is_started = getattr(distributed, "is_initialized", bool)()
    world = int(distributed.get_world_size()) if is_started else _number("WORLD_SIZE") or 1
    if world == 1 or (stated and _number("SLURM_NTASKS") == world):
        return 1
    hosts = _number("SLURM_JOB_NUM_NODES") or _number("NNODES")
    if hosts or os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return math.ceil(world / (hosts or 1))
    return min(world, visible_gpus() or world)


def _number(name: str) -> int:
    found = re.match(r"\d+", os.environ.get(name, ""))
    return int(found[0]) if found else 0


@functools.cache
def _machine() -> int:
    return os.cpu_count() or 1
