"""Runs a job's per-file function on this machine's workers or on Ray, with the same results."""

from __future__ import annotations

import errno
import functools
import os
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar, get_args

from sureframe import arguments
from sureframe.audit.on_ray import connected, on_ray
from sureframe.audit.outcomes import FAILED, Verdict, failure
from sureframe.audit.prepare.output_record import OutputRecord
from sureframe.audit.prepare.parts import Part
from sureframe.audit.scan.row import ScanRow
from sureframe.backends.cuda.process import current_gpu
from sureframe.errors import StorageError, SureframeError
from sureframe.ledger.entry import Entry
from sureframe.ledger.ledger import Quarantine
from sureframe.options.settings import Settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine
from sureframe.routing.shared import SHARED, Runtime
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.request import Segment
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileVersion
from sureframe.storage.sources import SourceLike, is_url, resolve

EngineName = Literal["local", "ray"]
R = TypeVar("R", ScanRow, OutputRecord)
"""What a job stores about a file."""


@dataclass(frozen=True)
class JobItem(Generic[R]):
    """One file of a job. It crosses to Ray's workers by pickle."""

    source: SourceLike
    key: str
    previous: R | None
    """The record that an earlier run made of this file."""
    output: str = ""
    """For ``prepare``, the path within the output folder."""
    span: Segment | None = None
    """For ``prepare``, the only span that is wanted."""


@dataclass(frozen=True)
class JobOutput(Generic[R]):
    record: R
    unchanged: bool = False
    """The item's previous record still holds, so no work was done."""


Work = Callable[[Engine, JobItem[R], CallOptions], Stages[JobOutput[R]]]
"""A job's function of one file. It must pickle."""
Run = Callable[[Work[R], Iterable[JobItem[R]]], Iterator[JobOutput[R]]]
_Job = tuple[JobItem[R], Entry | None]
"""An item with its latest ledger entry, which travels with it."""
_Done = tuple[JobOutput[R], Entry | None]
"""An output with the file's entry, if that changed."""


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

    def takes(self, key: str) -> bool:
        """A hash of the key decides, so that shards agree even if files come and go between their starts."""
        return zlib.crc32(key.encode(errors="surrogatepass")) % self.shard[1] == self.shard[0]

    def share_of(self, skipped: Mapping[str, int]) -> Mapping[str, int]:
        """The first shard counts what was skipped, so that the shards' results add up."""
        return skipped if self.shard[0] == 0 else {}


def require_writable(folder: str) -> None:
    """Raise OSError now, so that a job doesn't do its work and then fail to store it."""
    try:
        os.makedirs(folder, exist_ok=True)
        probe = os.path.join(folder, f".{secrets.token_hex(6)}.part")
        open(probe, "wb").close()
        with suppress(OSError):  # A mounted bucket may allow no deleting.
            os.unlink(probe)
    except OSError as error:
        cause = "it is a file" if error.errno == errno.EEXIST else error.strerror
        raise OSError(error.errno, f"can't write to the folder ({cause})", folder) from None


def quick_source(source: SourceLike, settings: Settings) -> Source:
    """The source with no retries, for a look that the job can do without."""
    return resolve(source, replace(settings.retry_policy, retries=0), settings.storage_options)


def version_of(source: SourceLike, settings: Settings) -> FileVersion | None:
    """None if storage fails, which opening the video then retries and reports."""
    try:
        return quick_source(source, settings).version()
    except StorageError:
        return None


def verdict_on(error: SureframeError, engine: Engine, key: str) -> Verdict:
    """A file is called quarantined only if the ledger has it so."""
    verdict = failure(error)
    entry = engine.ledger.latest(key)
    if verdict["status"] == "quarantined" and (entry is None or entry.status != "quarantined"):
        verdict["status"] = FAILED  # The request was at fault, or the file changed meanwhile.
    return verdict


@contextmanager
def workers(settings: Settings, placement: JobPlacement, kind: type[R]) -> Iterator[Run[R]]:
    """Yield a function that runs work, and gives results in any order. The workers last until the block ends.

    Only this process writes the ledger, so Ray's nodes need not see it.
    """

    def lost(job: _Job[R], error: SureframeError) -> _Done[R]:
        item, _ = job
        return JobOutput(kind(source=Part(item.key, item.span).name, **failure(error))), None

    with ExitStack() as stack:
        engine = stack.enter_context(closing(Engine(settings)))
        if placement.engine == "ray":
            stack.enter_context(connected(placement.address))

        def run(work: Work[R], items: Iterable[JobItem[R]]) -> Iterator[JobOutput[R]]:
            jobs = ((item, _entry_for(item.source, item.key, engine)) for item in items)
            if placement.engine == "ray":
                call = functools.partial(_run_on_node, work, replace(settings, workers=1))
                results = on_ray(call, jobs, lost, most_at_once=settings.workers)
            else:
                results = engine.map(functools.partial(_one_file, work, settings, engine.runtime), jobs)
            for output, entry in stack.enter_context(closing(results)):
                # Even with no folder, a bad file's other spans need not be tried.
                if entry is not None and (settings.quarantine is not None or entry.status == "quarantined"):
                    engine.ledger.record(entry)
                yield output

        yield run


def _entry_for(location: SourceLike, key: str, engine: Engine) -> Entry | None:
    """The file's latest entry. One under a former key that is shown to be its own is stored under its present key."""
    ledger = engine.ledger
    entry = ledger.latest(key)
    if entry is not None or not is_url(key):
        return entry
    source = quick_source(location, engine.settings)
    former = ledger.latest_for(source)
    try:
        if former is None or former.size is None or not former.describes(source):
            return None
    except StorageError:
        return None
    ledger.record(replace(former, source=key))
    # A report would otherwise count the file under both keys.
    ledger.record(Entry(source=former.source, status="released"))
    return ledger.latest(key)


def _one_file(
    work: Work[R], settings: Settings, runtime: Runtime, job: _Job[R], options: CallOptions
) -> Stages[_Done[R]]:
    """Do the work with a ledger in memory, so that each of its reads sees what the earlier ones found."""
    item, earlier = job
    ledger = Quarantine(None)
    if earlier is not None:
        ledger.record(earlier)
    before = ledger.latest(item.key)
    engine = Engine(settings, runtime, ledger)
    output = yield from work(engine, item, replace(options, may_use_idle_cpus=False))
    after = ledger.latest(item.key)
    if after == before:
        return output, None
    return output, after


def _run_on_node(work: Work[R], settings: Settings, job: _Job[R]) -> _Done[R]:
    return SHARED.scheduler.run(_one_file(work, settings, SHARED, job, CallOptions(current_gpu())))
