"""From a source and a request to frames in a NumPy array. The Decoder, the loader, the jobs and the CLI use this."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from sureframe.backends.cuda.process import current_gpu
from sureframe.errors import Reason, SureframeError, VideoError
from sureframe.faults import fails_one_sample
from sureframe.ledger.ledger import Quarantine
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.output import OutputSpec
from sureframe.options.settings import Settings
from sureframe.reading.context import CallOptions, ReadContext
from sureframe.reading.read_loop import complete
from sureframe.reading.sample import Sample
from sureframe.reading.stats import StatsRecorder
from sureframe.reading.verdicts import record_failure, record_success
from sureframe.reading.video_read import Task, VideoRead
from sureframe.routing.fallback import no_backend
from sureframe.routing.grouping import Group, divide
from sureframe.routing.router import Router
from sureframe.routing.shared import SHARED, Runtime
from sureframe.runtime.background import BackgroundTask
from sureframe.runtime.scheduler import Stages
from sureframe.runtime.task_group import TaskGroup
from sureframe.runtime.workers import Worker
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.timeline import Bools
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileIdentity, FileVersion
from sureframe.storage.members.listed import ListedMember
from sureframe.storage.sources import LocalFile, SourceLike, resolve
from sureframe.threads import raise_if_set
from sureframe.worker.protocol.frame_buffer import FrameBuffer, NewArray
from sureframe.worker.protocol.messages import Apply, Plan, WindowBlock

T = TypeVar("T")
Item = TypeVar("Item")

DEFAULT_CALL = CallOptions()
_NEW_ARRAY = NewArray()


class Read(NamedTuple):
    """Frames to take from one source, and where to put them."""

    source: SourceLike | Source
    request: SampleRequest
    buffer: FrameBuffer = _NEW_ARRAY


class Engine:
    """Safe across threads and forks.

    A method that returns ``Stages`` only describes work. Pass the result to ``run``, or to a ``submit``.
    """

    def __init__(
        self, settings: Settings, runtime: Runtime | None = None, ledger: Quarantine | None = None
    ) -> None:
        self.settings = settings
        self.runtime = runtime or Runtime()
        self._owns_runtime = True
        self.stats = StatsRecorder()
        given = ledger or settings.quarantine
        self.ledger = given if isinstance(given, Quarantine) else Quarantine(given)

    @classmethod
    def shared(cls, settings: Settings) -> Engine:
        """An engine on this process's shared workers. Without a ledger, it remembers no verdict."""
        if isinstance(settings.quarantine, str):
            return cls(settings, SHARED, _shared_ledger(settings.quarantine))
        return cls(settings, SHARED)

    def on(self, runtime: Runtime) -> Engine:
        """The same settings, ledger and statistics, on other workers."""
        other = copy.copy(self)
        other.runtime = runtime
        return other

    def with_settings(self, settings: Settings) -> Engine:
        """Other settings on the same workers, ledger and statistics. Closing that engine does nothing."""
        other = copy.copy(self)
        other.settings = settings
        other._owns_runtime = False
        return other

    def run(self, stages: Stages[T]) -> T:
        return self.runtime.scheduler.run(stages)

    def submit(self, stages: Stages[T]) -> BackgroundTask[T]:
        return BackgroundTask(self.runtime.scheduler, self.settings.cpu_claim(), stages)

    def group(self) -> TaskGroup:
        return TaskGroup(self.runtime.scheduler, self.settings.cpu_claim())

    def map(
        self, task: Callable[[Item, CallOptions], Stages[T]], items: Iterable[Item]
    ) -> Generator[T, None, None]:
        """Run a task for each item, and yield the results as they finish."""
        with self.group() as group:
            options = CallOptions(current_gpu(), cancelled=group.cancelled, cpu=group.cpu)
            yield from group.unordered((task(item, options) for item in items), 4 * self.capacity(options))

    def capacity(self, options: CallOptions) -> int:
        """How many requests can be served at once, on the CPU and on the backends that are on."""
        router = self._router(options)
        for backend in self.settings.backends:
            if backend.accelerated and not router.breaker.why_off(backend):
                # All accelerated backends share the GPU's sessions.
                return router.cpu.capacity + router.claim(backend).capacity
        return router.cpu.capacity

    def close(self) -> None:
        if self._owns_runtime:
            self.runtime.close()

    def require_backend(self, gpu: int) -> None:
        attempts = [self.runtime.breaker(gpu).why_off(backend) for backend in self.settings.backends]
        if all(attempts):
            raise no_backend([attempt for attempt in attempts if attempt])

    def index(self, source: SourceLike, options: CallOptions = DEFAULT_CALL) -> Stages[FrameIndex]:
        with self.open(source, options) as video:
            return (yield from video.build_index())

    def sample(
        self,
        source: SourceLike,
        request: SampleRequest,
        options: CallOptions = DEFAULT_CALL,
        buffer: FrameBuffer = _NEW_ARRAY,
    ) -> Stages[Sample]:
        """One read, whose error is raised."""
        results = yield from self._results([Read(source, request, buffer)], options)
        if isinstance(results[0], Sample):
            return results[0]
        # A variable that held the error would form a cycle with its traceback, and keep the source's bytes.
        raise cast(Exception, results.pop())

    def read(
        self, reads: Sequence[Read], options: CallOptions, *, batch_rows: int | None = None
    ) -> Stages[list[Sample | SureframeError]]:
        """Several reads, in as few requests as can be. An error that concerns one of them alone is its result.

        With ``batch_rows``, each is a row of a batch of that many, and may also fail as ``row_error`` says.
        """
        results: list[Sample | SureframeError] = []
        for result in (yield from self._results(reads, options)):
            if isinstance(result, Sample):
                audio_bytes = 0 if result.audio is None else result.audio.nbytes
                error = (
                    None
                    if batch_rows is None
                    else self.row_error(result, result.mask, audio_bytes, batch_rows)
                )
                results.append(error or result)
            elif isinstance(result, SureframeError) and _is_one_reads(result):
                results.append(
                    copy.copy(result)
                )  # A copy has no traceback, which would keep the batch alive.
            else:
                raise result
        return results

    def _results(self, reads: Sequence[Read], options: CallOptions) -> Stages[list[Sample | Exception]]:
        context = self._context(options)
        if context.router.straight_to_cpu is None:
            self.require_backend(options.gpu)
        videos = []
        for source, request, buffer in reads:
            video = VideoRead(context, self._resolve(source), is_single=True)
            videos.append(video)
            try:
                video.open()
                video.begin(request, buffer)
            except SureframeError as error:
                video.fail(error.with_traceback(None))
        yield from complete(context, videos)
        # Whoever gave the reads up may since have closed or deleted their files, which is no fault of those.
        raise_if_set(options.cancelled)
        results = []
        for video in videos:
            result = video.take_result()
            if isinstance(result, Sample):
                record_success(video, self.stats)
            elif isinstance(result, SureframeError):
                result = record_failure(video, result, self.stats)
            results.append(result)
        return results

    def reads_in(self, seconds: float, options: CallOptions) -> int:
        """How many reads one request would serve in that time, going by the latest. It is 1 beside a device."""
        straight = self._router(options).straight_to_cpu
        if straight is None or straight.most_pixels is not None:
            return 1
        return self.runtime.recent_reads.reads_in(seconds)

    def groups(
        self, reads: list[Read], options: CallOptions, seconds: float, at_once: int = 0
    ) -> list[Group]:
        """Divide a batch into tasks of up to about that many seconds. Paths in ``reads`` are resolved in place.

        The batch, or ``at_once`` reads of several, must keep every worker busy. Reads share a task only if
        they are local and will go straight to the CPU. Others gain from waiting side by side, for a server or a device.
        """
        recent = self.runtime.recent_reads
        router = self._router(options)
        straight = router.straight_to_cpu
        groups = []
        by_home: dict[Worker | None, list[tuple[str, int]]] = {}
        known: dict[object, tuple[Source, Worker | None]] = {}
        for row, (source, request, buffer) in enumerate(reads):
            if straight is None or not isinstance(source, (str, PurePath, ListedMember)):
                groups.append(Group([row]))
                continue
            if source in known:
                resolved, home = known[source]
            else:
                resolved = self._resolve(source)
                home = recent.home_of(resolved.key)
                if (
                    type(resolved) is LocalFile
                ):  # Any other source has a state of its own, and serves one read.
                    known[source] = resolved, home
            reads[row] = Read(resolved, request, buffer)
            if resolved.has_latency or (home is None and not straight.takes_unknown_files):
                groups.append(Group([row], home))
            else:
                by_home.setdefault(home, []).append((resolved.key, row))
        longest = min(recent.reads_in(seconds), math.ceil(max(at_once, len(reads)) / router.cpu.capacity))
        groups += divide(by_home, longest)
        return sorted(groups, key=lambda group: group.rows[0])

    def row_error(self, found: Sample, mask: Bools, audio_bytes: int, batch_rows: int) -> VideoError | None:
        """Why those slots of a sample can't be a row of a batch, if they can't. The file is not blamed for it."""
        most = self.settings.max_output_bytes
        if mask.size and not np.count_nonzero(mask):
            reason = found.info.damage or Reason.OUT_OF_RANGE
            cause = "; ".join(found.warnings) or f"the video ends at {found.info.duration:g} s"
            message = f"none of the frames asked for is usable: {cause}"
        elif audio_bytes * batch_rows > most:
            reason = Reason.TOO_LARGE
            message = (
                f"padding {batch_rows} rows to the length of its audio would take {audio_bytes * batch_rows} bytes, "
                f"which is over max_output_bytes={most}"
            )
        else:
            return None
        self.stats.failed(reason)
        return VideoError(reason, message, found.name)

    @contextmanager
    def open(self, source: SourceLike, options: CallOptions) -> Iterator[VideoHandle]:
        """For work of several steps on one video. Whatever becomes of it in the block is recorded once, at the end."""
        context = self._context(options)
        video = VideoRead(context, self._resolve(source), is_single=False)
        try:
            video.open()
            yield VideoHandle(context, video)
        except GeneratorExit:
            if video.backend is not None:  # The caller left a stream of windows early.
                record_success(video, self.stats)
            raise
        except SureframeError as error:
            public = record_failure(video, error, self.stats)
            if public is error:
                raise
            raise public from error.__cause__
        record_success(video, self.stats)

    def _router(self, options: CallOptions) -> Router:
        return Router(self.settings, self.runtime, options.cpu or self.settings.cpu_claim(), options.gpu)

    def _context(self, options: CallOptions) -> ReadContext:
        return ReadContext(self.settings, self.runtime, self.ledger, self.stats, options)

    def _resolve(self, source: object) -> Source:
        return resolve(source, self.settings.retry_policy, self.settings.storage_options)


class VideoHandle:
    """Call ``build_index`` first. The video stays open in its worker until the task claims another."""

    def __init__(self, context: ReadContext, video: VideoRead) -> None:
        self.context = context
        self._video = video

    @property
    def index(self) -> FrameIndex:
        """Decoding may correct it."""
        assert self._video.index is not None
        return self._video.index

    @property
    def version(self) -> FileIdentity | FileVersion:
        return self._video.pinned.version

    def build_index(self) -> Stages[FrameIndex]:
        if self._video.index is None:
            yield from self._complete(None)
        return self.index

    def sample(self, request: SampleRequest, buffer: FrameBuffer = _NEW_ARRAY) -> Stages[Sample]:
        return self._complete(request, buffer)

    def decode(self, plan: Plan, buffer: FrameBuffer, block: WindowBlock) -> Stages[Sample | None]:
        """None means that the index has changed: call ``build_index``, and plan again."""
        return self._complete(plan, buffer, block)

    def apply(self, function: Callable[[Video], T]) -> Stages[T]:
        """Run a picklable function of the open video in a CPU worker."""
        return self._complete(Apply(function))

    def has_device(self, output: OutputSpec, frames: list[int]) -> bool:
        return self._video.has_device(output, frames)

    def _complete(
        self, task: Task, buffer: FrameBuffer = _NEW_ARRAY, block: WindowBlock | None = None
    ) -> Stages[Any]:
        self._video.begin(task, buffer, block)
        yield from complete(self.context, [self._video])
        is_failure = self._video.has_failed
        result = self._video.take_result()
        if is_failure:
            raise result
        return result


def _is_one_reads(error: SureframeError) -> bool:
    return error.reason is not Reason.CANCELLED and fails_one_sample(error)


_shared_ledger = functools.lru_cache(maxsize=8)(Quarantine)
