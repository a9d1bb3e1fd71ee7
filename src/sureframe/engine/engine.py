"""From a source and a request to frames in a NumPy array. The Decoder, the loader, the jobs and the CLI use this."""

from __future__ import annotations

import copy
import functools
import math
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sureframe.audio.options import Sound
from sureframe.decode.plan import replace_lost, snap_to_cheapest
from sureframe.engine import installation
from sureframe.engine.breaker import Attempt
from sureframe.engine.fallback import no_backend
from sureframe.engine.open_video import CallOptions, OpenVideo, Rejected
from sureframe.engine.router import Router
from sureframe.engine.runtime import SHARED, Runtime
from sureframe.engine.scheduler import Stages
from sureframe.engine.settings import Settings
from sureframe.engine.stats import StatsRecorder
from sureframe.engine.task_group import TaskGroup
from sureframe.errors import Reason, SourceChanged, SureframeError, UnsatisfiableRequest, VideoError
from sureframe.events import emit
from sureframe.faults import Owner, backend_fault, fails_one_sample, fault_of
from sureframe.gpu.process import current_gpu
from sureframe.gpu.result_buffer import Reservation
from sureframe.index.frame_index import FrameIndex
from sureframe.info import VideoInfo
from sureframe.ipc.frame_buffer import FrameBuffer, NewArray
from sureframe.picture.convert import Pixels
from sureframe.picture.geometry import ResizeSpec
from sureframe.picture.output import OutputSpec
from sureframe.quarantine.ledger import Quarantine
from sureframe.quarantine.recorder import LedgerRecorder
from sureframe.sampling.request import SampleRequest, choose
from sureframe.sampling.slots import SamplingContext, Slots
from sureframe.sampling.timeline import Bools, Ints
from sureframe.storage.sources import SourceLike, resolve

T = TypeVar("T")
Item = TypeVar("Item")

DEFAULT_CALL = CallOptions()
_NEW_ARRAY = NewArray()


@dataclass(frozen=True, eq=False)
class Sample:
    pixels: Pixels
    """In the memory layout of the settings' ``OutputSpec``."""
    indices: Ints
    timestamps: NDArray[np.float64]
    mask: Bools
    info: VideoInfo
    backend: str
    attempts: tuple[Attempt, ...]
    warnings: tuple[str, ...]
    on_gpu: Reservation | None
    """If set, the frames are there, and ``pixels`` gives only their shape."""
    name: str
    resize: ResizeSpec
    is_drawn: bool = False
    """Another seed would give other frames or another crop."""
    audio: NDArray[np.float32] | None = None
    ends: NDArray[np.float64] | None = None
    """In a block of windows with sound, the time at which each slot's frame ends."""

    @classmethod
    def of(
        cls, video: OpenVideo, pixels: Pixels, slots: Slots, sound: Sound | None, *, is_drawn: bool = False
    ) -> Sample:
        index, backend = video.index, video.backend or ""
        times = index.timeline.seconds(slots.indices)
        return cls(
            pixels,
            slots.indices,
            times,
            slots.mask,
            index.info,
            backend,
            video.attempts,
            video.warnings,
            video.on_gpu,
            video.name,
            video.output.resize,
            is_drawn,
            sound and sound.samples,
        )


class Engine:
    """Safe across threads and forks.

    A method that returns ``Stages`` only describes work. Pass the result to ``run``, or to a group's ``submit``.
    """

    def __init__(
        self, settings: Settings, runtime: Runtime | None = None, ledger: Quarantine | None = None
    ) -> None:
        self.settings, self.runtime, self.stats = settings, runtime or Runtime(), StatsRecorder()
        self.ledger = ledger or Quarantine(settings.quarantine)

    @classmethod
    def shared(cls, settings: Settings) -> Engine:
        """An engine on this process's shared workers. Without a ledger's folder, it remembers no verdict."""
        return cls(settings, SHARED, _shared_ledger(settings.quarantine) if settings.quarantine else None)

    def on(self, runtime: Runtime) -> Engine:
        """The same settings, ledger and statistics, on other workers."""
        other = copy.copy(self)
        other.runtime = runtime
        return other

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
        devices = (
            one for one in self.settings.backends if one.accelerated and not router.breaker.why_off(one)
        )
        return router.cpu.capacity + sum(router.claim(backend).capacity for backend in devices)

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
        with self.open(source, replace(options, will_decode=True)) as video:
            self.note_hdr((yield from video.build_index()).info, video.name)
            return (yield from self.sample_from(video, request, buffer))

    def note_hdr(self, info: VideoInfo, name: str) -> None:
        if info.hdr and not self.settings.tonemaps and not self.runtime.has_warned_of_hdr:
            self.runtime.has_warned_of_hdr = True
            emit(
                "warning",
                "hdr_kept",
                source=name,
                fix="HDR is left as it is, and looks pale. Set hdr='tonemap'.",
            )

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
            if not fails_one_sample(error):
                raise
            # A copy has no traceback, which would keep the whole batch's memory alive.
            return copy.copy(error)

    def try_row(
        self,
        source: SourceLike,
        request: SampleRequest,
        options: CallOptions,
        buffer: FrameBuffer = _NEW_ARRAY,
    ) -> Stages[Sample | SureframeError]:
        """As ``try_sample``, for a row of a batch. A row with no usable frame fails, though its file is not blamed."""
        found = yield from self.try_sample(source, request, options, buffer)
        if isinstance(found, SureframeError) or found.mask.any() or not found.mask.size:
            return found
        reason = found.info.damage or Reason.OUT_OF_RANGE
        cause = "; ".join(found.warnings) or f"the video ends at {found.info.duration:g} s"
        self.stats.failed(reason)
        return VideoError(reason, f"none of the frames asked for is usable: {cause}", found.name)

    def sample_from(
        self, video: OpenVideo, request: SampleRequest, buffer: FrameBuffer = _NEW_ARRAY
    ) -> Stages[Sample]:
        """Run the sampler on an indexed video and decode its frames, again if decoding corrects the index."""
        settings = self.settings
        if request.entropy is None:
            request = replace(request, entropy=secrets.randbits(63))
        while True:
            index, info = video.index, video.geometry
            # A size that depends on the count of slots is checked again, once that is known.
            most = self.most_slots(info) if settings.framing.size is None else settings.max_output_bytes >> 11
            context = SamplingContext(index.timeline, settings.short, cut_off=info.truncated, most_slots=most)
            chosen = snap_to_cheapest(index, choose(request, index.info, context), settings.tolerance)
            slots = replace_lost(index, chosen)
            video.output = self.output_for(info, slots.indices.shape[-1], request)
            if settings.framing.size is not None:
                replace(context, most_slots=self.most_slots(info, video.output)).allow(slots.indices.size)
            try:
                sound = yield from video.sound(slots.indices[chosen.mask])
            except SourceChanged as change:
                yield from video.start_again(change)
                continue
            if (pixels := (yield from video.decode_into(slots.indices, buffer))) is not None:
                return Sample.of(
                    video, pixels, slots, sound, is_drawn=bool(context.seeds_used or settings.framing.crop)
                )

    def output_for(self, info: VideoInfo, frames: int, request: SampleRequest) -> OutputSpec:
        """The output with this clip's size and crop. A crop is drawn from the same seed as the sampler's frames."""
        output, framing = self.settings.output, self.settings.framing
        if self.settings.item_size > 1 and info.bit_depth > 8:
            output = replace(output, dtype="uint16")
        if self.settings.tonemaps and info.hdr:
            output = replace(output, resize=replace(output.resize, tonemap=True))
        if framing.size is None and framing.crop is None:
            return output
        seed = getattr(getattr(request.sampler, "window", request.sampler), "seed", None)
        seeds = (request.entropy or 0) if seed is None else seed, info.num_frames, *request.salt
        return replace(output, resize=framing.settle(output.resize, info, frames, seeds))

    def most_slots(self, info: VideoInfo, output: OutputSpec | None = None) -> int:
        """How many of the video's frames one result may hold."""
        settings, resize = self.settings, (output or self.settings.output).resize
        # A very thin video becomes huge when its short side is scaled up, however small the crop.
        if math.prod(resize.box(info)) > max(settings.limits.max_pixels, 1 << 26):
            return 0
        return settings.max_output_bytes // (3 * math.prod(resize.output(info)) * settings.item_size)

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
            self.stats.failed(error.reason)
            owner = fault_of(error).owner
            if owner is Owner.STORAGE:
                recorder.unreachable(error)
            elif owner is Owner.FILE and not is_skipped:
                if (
                    installation.has_changed()
                ):  # The verdict would be stored under our version, and isn't ours.
                    emit(
                        "warning",
                        "sample_failed",
                        source=name,
                        reason=str(error.reason),
                        message=error.message,
                    )
                else:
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
