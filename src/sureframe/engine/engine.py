"""From a source and a request to frames in a NumPy array. The Decoder, the loader, the jobs and the CLI use this."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from sureframe.engine.cached_frames import CachedFrames
from sureframe.engine.fallback import no_backend
from sureframe.engine.open_video import CallOptions, OpenVideo, Rejected
from sureframe.engine.router import Router
from sureframe.engine.runtime import SHARED, Runtime
from sureframe.engine.sample import Sample
from sureframe.engine.scheduler import Stages
from sureframe.engine.selection import select_in_turn
from sureframe.engine.settings import Settings
from sureframe.engine.small_reads import Row, SmallReads, has_no_verdict
from sureframe.engine.stats import FROM_CACHE, StatsRecorder
from sureframe.engine.task_group import TaskGroup
from sureframe.errors import Reason, SourceChanged, SureframeError, UnsatisfiableRequest, VideoError
from sureframe.events import emit
from sureframe.faults import Owner, backend_fault, fails_one_sample, fault_of
from sureframe.gpu.process import current_gpu
from sureframe.index.frame_index import FrameIndex
from sureframe.ipc.frame_buffer import FrameBuffer, NewArray
from sureframe.quarantine.ledger import Quarantine
from sureframe.quarantine.recorder import LedgerRecorder
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.timeline import Bools
from sureframe.storage.sources import SourceLike, resolve

T = TypeVar("T")
Item = TypeVar("Item")

DEFAULT_CALL = CallOptions()
_NEW_ARRAY = NewArray()


class Engine:
    """Safe across threads and forks.

    A method that returns ``Stages`` only describes work. Pass the result to ``run``, or to a group's ``submit``.
    """

    def __init__(
        self, settings: Settings, runtime: Runtime | None = None, ledger: Quarantine | None = None
    ) -> None:
        self.settings = settings
        self.runtime = runtime or Runtime()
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

    @property
    def small_reads(self) -> SmallReads:
        return SmallReads(self.settings, self.runtime, self.ledger, self.stats)

    def run(self, stages: Stages[T]) -> T:
        return self.runtime.scheduler.run(stages)

    def group(self) -> TaskGroup:
        return TaskGroup(self.runtime.scheduler, self.settings.cpu_claim())

    def map(
        self, task: Callable[[Item, CallOptions], Stages[T]], items: Iterable[Item]
    ) -> Generator[T, None, None]:
        """Run a task for each item, and yield the results as they finish."""
        with self.group() as group:
            options = CallOptions(current_gpu(), cancelled=group.cancelled)
            yield from group.unordered(
                (task(item, options) for item in items), 4 * self.capacity(options.gpu)
            )

    def capacity(self, gpu: int) -> int:
        """How many samples can be decoded at once, on the CPU and on the backends that are on."""
        router = Router(self.settings, self.runtime, self.settings.cpu_claim(), gpu)
        for backend in self.settings.backends:
            if backend.accelerated and not router.breaker.why_off(backend):
                # All accelerated backends share the GPU's sessions.
                return router.cpu.capacity + router.claim(backend).capacity
        return router.cpu.capacity

    def close(self) -> None:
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
        self.require_backend(options.gpu)
        (outcome,) = yield from self.small_reads.read([Row(source, request, buffer)], options)
        if isinstance(outcome, Sample):
            return outcome
        request = outcome
        # Frames that are to be stored must come to the host.
        on_gpu = options.frames_on_gpu and self.settings.frame_cache is None
        with self.open(source, replace(options, will_decode=True, frames_on_gpu=on_gpu)) as video:
            cache = self._cache_for(video)
            if cache is not None and (found := cache.by_request(request, buffer)) is not None:
                self.stats.sampled(FROM_CACHE, (), None)
                return found
            yield from video.build_index()
            found = yield from self.sample_from(video, request, buffer, cache)
            self.small_reads.remember(video, found.indices)
            return found

    def _cache_for(self, video: OpenVideo) -> CachedFrames | None:
        cache, source = self.settings.frame_cache, video.source
        if cache is None or not source.is_stable or not has_no_verdict(self.ledger, source.key):
            return None
        return CachedFrames(cache, self.settings, self.runtime, video)

    def try_sample(
        self,
        source: SourceLike,
        request: SampleRequest,
        options: CallOptions,
        buffer: FrameBuffer = _NEW_ARRAY,
    ) -> Stages[Sample | SureframeError]:
        """As ``sample``, but an error that concerns this sample alone is returned."""
        try:
            return (yield from self.sample(source, request, options, buffer))
        except SureframeError as error:
            if error.reason is Reason.CANCELLED or not fails_one_sample(error):
                raise
            # A copy has no traceback, which would keep the whole batch's memory alive.
            return copy.copy(error)

    def try_row(
        self,
        source: SourceLike,
        request: SampleRequest,
        options: CallOptions,
        buffer: FrameBuffer = _NEW_ARRAY,
        *,
        batch_rows: int = 1,
    ) -> Stages[Sample | SureframeError]:
        """As ``try_sample``, for a row of a batch, which may also fail as ``row_error`` says.

        ``batch_rows`` is how many rows will have their audio padded to one length.
        """
        found = yield from self.try_sample(source, request, options, buffer)
        return self._as_row(found, batch_rows)

    def try_rows(
        self, rows: Sequence[Row], options: CallOptions, *, batch_rows: int = 1
    ) -> Stages[list[Sample | SureframeError]]:
        """As ``try_row`` for each of a group from ``small_reads.groups``, with one request to a worker if possible."""
        outcomes = []
        found = (yield from self.small_reads.read(rows, options)) if len(rows) > 1 else [rows[0].request]
        for (source, _, buffer), one in zip(rows, found, strict=True):
            outcome = (
                one if isinstance(one, Sample) else (yield from self.try_sample(source, one, options, buffer))
            )
            outcomes.append(self._as_row(outcome, batch_rows))
        return outcomes

    def _as_row(self, found: Sample | SureframeError, batch_rows: int) -> Sample | SureframeError:
        if isinstance(found, SureframeError):
            return found
        audio_bytes = 0 if found.audio is None else found.audio.nbytes
        return self.row_error(found, found.mask, audio_bytes, batch_rows) or found

    def row_error(self, found: Sample, mask: Bools, audio_bytes: int, batch_rows: int) -> VideoError | None:
        """Why those slots of a sample can't be a row of a batch, if they can't. The file is not blamed for it."""
        most = self.settings.max_output_bytes
        if mask.size and not mask.any():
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

    def sample_from(
        self,
        video: OpenVideo,
        request: SampleRequest,
        buffer: FrameBuffer = _NEW_ARRAY,
        cache: CachedFrames | None = None,
    ) -> Stages[Sample]:
        """Run the sampler on an indexed video and decode its frames, again if decoding corrects the index."""
        request = request.seeded()
        while True:
            selection = yield from select_in_turn(self.settings, video.index, request)
            found = None if cache is None else cache.for_selection(selection, buffer)
            if found is not None:
                self.stats.sampled(FROM_CACHE, (), None)
                return found
            slots, in_video, video.output, is_drawn = selection
            try:
                sound = yield from video.sound(slots.indices[in_video], slots.span)
            except SourceChanged as change:
                yield from video.start_again(change)
                continue
            if (pixels := (yield from video.decode_into(slots.indices, buffer))) is not None:
                found = video.sample(pixels, slots, sound, is_drawn=is_drawn)
                if cache is not None:
                    cache.store(found)
                return found

    @contextmanager
    def open(self, source: SourceLike, options: CallOptions) -> Iterator[OpenVideo]:
        """Skip a quarantined source. Otherwise log, count and record whatever becomes of it in the block."""
        settings = self.settings
        found = resolve(source, settings.retry_policy, settings.storage_options)
        name, recorder, is_skipped = (
            found.display_name,
            LedgerRecorder(self.ledger, found, settings.terms),
            True,
        )
        try:
            recorder.check(ignore_quarantine=options.ignore_quarantine)
            is_skipped = False
            video = OpenVideo(settings, self.runtime, self.stats, found, options, recorder.refused_by)
            yield video
        except GeneratorExit:
            if video.backend is not None:  # The caller left a stream of windows early.
                self._record_success(video, recorder, name)
            raise
        except SureframeError as error:
            if error.source not in (None, name):
                raise  # The caller's sampler met this error on another video.
            if error.reason is Reason.CANCELLED:
                raise  # It says nothing of this video.
            self.stats.failed(error.reason)
            owner = fault_of(error).owner
            if owner is Owner.STORAGE:
                recorder.unreachable(error)
            elif owner is Owner.FILE and not is_skipped:
                recorder.quarantine(error, video.opened, salvageable=isinstance(error, Rejected))
            elif fails_one_sample(error) and not is_skipped:
                emit("warning", "sample_failed", source=name, reason=str(error.reason), message=error.message)
            is_about_video = owner is Owner.FILE or isinstance(error, UnsatisfiableRequest)
            public = VideoError if is_about_video else type(error)
            raised = public(error.reason, error.message, name)
            if isinstance(raised, VideoError):
                raised.quarantined_at = getattr(error, "quarantined_at", None)
            raise raised from error.__cause__
        self._record_success(video, recorder, name)

    def _record_success(self, video: OpenVideo, recorder: LedgerRecorder, name: str) -> None:
        if not hasattr(video, "index"):  # The frame cache had the result.
            return
        recorder.usable(video.index, video.opened, video.report_success(), decoded=video.backend is not None)
        if video.backend is None:
            return
        self.stats.sampled(video.backend, video.attempts, video.index.info.damage)
        for attempt in video.attempts:
            # A backend that is off was announced once, and a busy one is routine.
            if not backend_fault(attempt.reason).disables_backend and attempt.reason is not Reason.BUSY:
                fields = {
                    "backend": attempt.backend,
                    "reason": str(attempt.reason),
                    "message": attempt.message,
                }
                emit("info", "fallback", source=name, **fields, used=video.backend)


_shared_ledger = functools.lru_cache(maxsize=8)(Quarantine)
