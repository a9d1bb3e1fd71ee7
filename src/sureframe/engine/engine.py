"""From a source and a request to frames in a NumPy array. The Decoder, the CLI and the jobs all use this."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sureframe.decode.plan import replace_lost, snap_to_cheapest
from sureframe.engine import cpus
from sureframe.engine.breaker import Attempt, CircuitBreaker
from sureframe.engine.open_video import CallOptions, Court, OpenVideo, Rejected, no_backend
from sureframe.engine.pool import WorkerPool
from sureframe.engine.process import WorkerLost
from sureframe.engine.settings import Settings
from sureframe.errors import SureframeError, UnsatisfiableRequest, VideoError
from sureframe.events import emit
from sureframe.faults import Owner, backend_fault, fails_one_sample, fault_of
from sureframe.info import VideoInfo
from sureframe.picture.convert import Pixels
from sureframe.quarantine.ledger import Quarantine
from sureframe.quarantine.recorder import LedgerRecorder
from sureframe.sampling.request import SampleRequest, choose
from sureframe.sampling.slots import SamplingContext, Slots
from sureframe.sampling.timeline import Bools, Ints
from sureframe.storage.sources import SourceLike, resolve

Allocate = Callable[[tuple[int, ...]], Pixels]
"""Returns a contiguous array of that shape, for a sample's pixels."""

USUAL = CallOptions()


@dataclass(frozen=True, eq=False)
class Sample:
    pixels: Pixels
    """In the memory layout of the settings' form."""
    indices: Ints
    timestamps: NDArray[np.float64]
    mask: Bools
    info: VideoInfo
    backend: str
    attempts: tuple[Attempt, ...]
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, video: OpenVideo, pixels: Pixels, slots: Slots) -> Sample:
        index, backend = video.index, video.backend or ""
        times = index.timeline.seconds(slots.indices)
        return cls(
            pixels, slots.indices, times, slots.mask, index.info, backend, video.attempts, video.warnings
        )


class Engine:
    """Safe across threads and forks. Engines may share a crew, a ledger and what is known of backends."""

    def __init__(
        self,
        settings: Settings,
        pool: WorkerPool | None = None,
        breaker: CircuitBreaker | None = None,
        ledger: Quarantine | None = None,
    ) -> None:
        self.settings = settings
        self.court = Court(settings, pool or WorkerPool(), breaker or CircuitBreaker())
        self.ledger = ledger or Quarantine(settings.quarantine)

    @property
    def workers(self) -> int:
        return self.settings.workers or cpus.fair_share()

    def require_backend(self) -> None:
        attempts = [self.court.breaker.why_off(backend) for backend in self.settings.backends]
        if all(attempts):
            raise no_backend([attempt for attempt in attempts if attempt])

    def probe(self, source: SourceLike) -> VideoInfo:
        with self.video(source) as video:
            return video.index.info

    def sample(
        self,
        source: SourceLike,
        order: SampleRequest,
        call_options: CallOptions = USUAL,
        allocate: Allocate | None = None,
    ) -> Sample:
        self.require_backend()
        with self.video(source, replace(call_options, will_decode=True)) as video:
            return self.draw(video, order, allocate)

    def attempt(
        self,
        source: SourceLike,
        order: SampleRequest,
        call_options: CallOptions,
        allocate: Allocate | None = None,
    ) -> Sample | SureframeError:
        """As ``sample``, but an error that concerns this sample alone is returned."""
        try:
            return self.sample(source, order, call_options, allocate)
        except SureframeError as error:
            if not fails_one_sample(error):
                raise
            # Its traceback would keep the whole batch's memory alive.
            return type(error)(error.reason, error.message, error.source)

    def draw(self, video: OpenVideo, order: SampleRequest, allocate: Allocate | None = None) -> Sample:
        settings, output_spec = self.settings, self.settings.output_spec
        if order.entropy is None:
            order = replace(order, entropy=secrets.randbits(63))
        while True:
            index, info = video.index, video.index.info
            context = SamplingContext(
                index.timeline, settings.short, cut_off=info.truncated, most_slots=self.room(info)
            )
            slots = replace_lost(
                index, snap_to_cheapest(index, choose(order, info, context), settings.tolerance)
            )
            shape = output_spec.shape(slots.indices.shape, output_spec.resize.output(info))
            pixels = np.empty(shape, np.uint8) if allocate is None else allocate(shape)
            if video.decode_into(slots.indices, pixels):
                return Sample.of(video, pixels, slots)

    def room(self, info: VideoInfo) -> int:
        """How many of the video's frames one result may hold."""
        settings, resize = self.settings, self.settings.output_spec.resize
        # A sliver of a video becomes huge when its short side is scaled up, however small the crop.
        if math.prod(resize.box(info)) > max(settings.limits.max_pixels, 1 << 26):
            return 0
        return settings.max_output_bytes // (3 * math.prod(resize.output(info)) * settings.item_size)

    @contextmanager
    def video(
        self, source: SourceLike, call_options: CallOptions = USUAL, *, queue: bool = True
    ) -> Iterator[OpenVideo]:
        """Open a video. What becomes of it is logged, counted and written to the ledger."""
        settings = self.settings
        found = resolve(source, settings.retry_policy, settings.storage_options)
        recorder, tried = LedgerRecorder(self.ledger, found, settings.terms), False
        try:
            recorder.check(ignore_quarantine=call_options.retrial)
            tried = True
            with self.court.pool.worker(isolate=settings.isolate, limit=self.workers, queue=queue) as worker:
                video = OpenVideo(self.court, worker, found, call_options, recorder.refused_by)
                yield video
        except GeneratorExit:  # The caller left a stream of windows early.
            self._account(video, recorder, found.display_name)
            raise
        except SureframeError as error:
            if error.source not in (None, found.display_name):
                raise  # The caller's sampler met it on another video.
            self.court.stats.failed(error.reason)
            if fault_of(error).owner is Owner.STORAGE:
                recorder.unreachable(error)
            elif tried and fault_of(error).owner is Owner.FILE:
                recorder.quarantine(error, salvageable=isinstance(error, Rejected))
            elif tried and fails_one_sample(error):
                emit(
                    "warning",
                    "sample_failed",
                    source=found.display_name,
                    reason=str(error.reason),
                    message=error.message,
                )
            public = (
                VideoError
                if isinstance(error, VideoError | UnsatisfiableRequest | WorkerLost)
                else type(error)
            )
            raise public(error.reason, error.message, found.display_name) from error.__cause__
        self._account(video, recorder, found.display_name)

    def _account(self, video: OpenVideo, recorder: LedgerRecorder, name: str) -> None:
        failures = video.failures_on_sound_file
        for attempt in failures:
            self.court.breaker.failed_on_sound_file(attempt)
        recorder.usable(
            video.index, tuple(attempt.backend for attempt in failures), decoded=video.backend is not None
        )
        if video.backend is None:
            return
        self.court.stats.sampled(video.backend, video.attempts, video.index.info.damage)
        for attempt in video.attempts:
            if not backend_fault(
                attempt.reason
            ).disables_backend:  # Those were announced once, when the backend went off.
                fields = {
                    "backend": attempt.backend,
                    "reason": str(attempt.reason),
                    "message": attempt.message,
                }
                emit("info", "fallback", source=name, **fields, used=video.backend)

    def close(self) -> None:
        self.court.pool.close()
