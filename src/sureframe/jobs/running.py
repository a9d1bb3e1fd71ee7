"""Runs a job's per-file function on this machine's workers or on Ray, with the same results."""

from __future__ import annotations

import errno
import functools
import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from sureframe import arguments, threads
from sureframe.engine import cpus
from sureframe.engine.breaker import CircuitBreaker
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions
from sureframe.engine.pool import WorkerPool
from sureframe.engine.settings import Settings
from sureframe.jobs.store import Record
from sureframe.quarantine.entry import Entry
from sureframe.quarantine.ledger import Quarantine

EngineName = Literal["local", "ray"]
Work = Callable[[Engine, Record, CallOptions], Record]
"""Takes an item with a ``source`` and its ``name``. It must pickle."""
Progress = Callable[[int, int], None]
"""Given the files done and the files in all."""


@dataclass(frozen=True)
class JobPlacement:
    """Where a job runs, and which of the files this run takes."""

    engine: EngineName = "local"
    address: str | None = None
    shard: tuple[int, int] = (0, 1)

    def __post_init__(self) -> None:
        arguments.one_of("engine", self.engine, get_args(EngineName))
        if self.address is not None and self.engine != "ray":
            raise ValueError("address is not allowed without engine='ray'")
        if len(self.shard) != 2 or not 0 <= self.shard[0] < self.shard[1]:
            raise ValueError(f"shard={self.shard!r} is not allowed: give I and N, with I from 0 to N - 1")

    def takes(self, name: str) -> bool:
        """By a hash of the name, so that shards agree even if files come and go between their starts."""
        return zlib.crc32(name.encode(errors="surrogatepass")) % self.shard[1] == self.shard[0]


def require_writable(folder: str) -> None:
    """A job's results are its purpose, so it fails before the work and not after."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if error.errno == errno.EEXIST else error.strerror
        raise OSError(error.errno, f"can't write to the folder ({cause})", folder) from None


def run(work: Work, items: Iterable[Record], settings: Settings, placement: JobPlacement) -> Iterator[Record]:
    """Results in any order. Only this process writes the ledger, so Ray's nodes need not share its folder."""
    ledger = Quarantine(settings.quarantine)
    jobs = ((item, ledger.latest(item["name"])) for item in items)
    with closing(WorkerPool()) as pool:
        if placement.engine == "ray":
            from sureframe.jobs.ray_data import on_ray

            results = on_ray(
                functools.partial(_on_node, work, replace(settings, workers=1)), jobs, placement.address
            )
        else:
            one = functools.partial(_one, work, settings, pool)
            results = threads.unordered(one, jobs, settings.workers or cpus.fair_share())
        for result, entry in results:
            if entry is not None and ledger.folder is not None:
                ledger.record(entry)
            yield result


def _one(
    work: Work, settings: Settings, pool: WorkerPool, job: Any, cancelled: threading.Event | None = None
) -> tuple[Record, Entry | None]:
    """The result, and the file's ledger entry if that changed."""
    item, earlier = job
    notebook = Quarantine(None)
    if earlier is not None:
        notebook.record(earlier)
    before = notebook.latest(item["name"])
    result = work(
        Engine(settings, pool, _breaker, notebook), item, CallOptions(cancelled=cancelled, may_spread=False)
    )
    after = notebook.latest(item["name"])
    return result, None if after == before else after


def _on_node(work: Work, settings: Settings, job: Any) -> tuple[Record, Entry | None]:
    return _one(work, settings, _node_pool, job)


_node_pool, _breaker = WorkerPool(), CircuitBreaker()
