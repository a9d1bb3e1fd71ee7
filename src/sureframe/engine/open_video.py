"""One video's stages: indexing on a CPU worker, then decoding by the first backend that succeeds."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeVar

import numpy as np

from sureframe.audio.options import Sound
from sureframe.audio.reading import read_audio
from sureframe.audio.span import no_samples, samples_for
from sureframe.decode.video import Video
from sureframe.engine import cpus
from sureframe.engine.breaker import Attempt
from sureframe.engine.connection import Deadlines
from sureframe.engine.fallback import Fallback
from sureframe.engine.pool import Claim
from sureframe.engine.process import WorkerLost
from sureframe.engine.reading import Reading
from sureframe.engine.router import BackendOff, Choice, Router, format_of
from sureframe.engine.runtime import Runtime
from sureframe.engine.sample import Sample
from sureframe.engine.scheduler import Stages
from sureframe.engine.settings import Settings
from sureframe.engine.stats import StatsRecorder
from sureframe.engine.workers import Worker
from sureframe.errors import BackendError, Reason, SourceChanged, UnsatisfiableRequest, VideoError
from sureframe.events import emit
from sureframe.gpu.result_buffer import Reservation
from sureframe.index.frame_index import FrameIndex
from sureframe.info import VideoInfo
from sureframe.ipc.frame_buffer import Destination, FrameBuffer
from sureframe.ipc.messages import (
    ApplyRequest,
    Decoded,
    DecodeRequest,
    IndexRequest,
    OpenRequest,
    Reindexed,
    Request,
    WindowBlock,
)
from sureframe.picture.convert import Pixels
from sureframe.sampling.slots import Slots
from sureframe.sampling.timeline import Ints
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileIdentity, FileVersion

T = TypeVar("T")

_MOST_REINDEXES = 3


@dataclass(frozen=True)
class CallOptions:
    """What differs from one call to the next, unlike the settings."""

    gpu: int = 0
    frames_on_gpu: bool = False
    """The caller wants the frames on that GPU."""
    cancelled: threading.Event | None = None
    may_use_idle_cpus: bool = True
    audit: bool = False
    """Decode every frame, to find all the damage."""
    ignore_quarantine: bool = False
    will_decode: bool = False
    """Frames will be asked for as soon as the file is indexed."""
    worker: Worker | None = None
    """A dedicated worker, which is used in place of the pool's CPU workers."""


class Rejected(VideoError):
    """A damaged file, under ``on_damage="reject"``."""


class OpenVideo:
    """Call ``build_index`` first. The video stays open in its worker until the task claims another."""

    index: FrameIndex

    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        stats: StatsRecorder,
        source: Source,
        options: CallOptions,
        refused_by: tuple[str, ...],
    ) -> None:
        self._settings, self._runtime, self._stats = settings, runtime, stats
        self._source, self._options, self.name = source, options, source.display_name
        self._router = Router(settings, runtime, settings.cpu_claim(), options.gpu)
        self._fallback = Fallback(settings, self._router.breaker, source.key, refused_by)
        self.on_gpu: Reservation | None = None
        """Where the latest frames are, if a GPU backend left them there and didn't write the host's array."""
        self.output = settings.output
        """What the next frames look like. The engine settles it for each clip."""
        self._reindexes = 0
        self._notes: list[str] = []
        self.backend: str | None = None
        self.attempts: tuple[Attempt, ...] = ()
        # Without an audit, a rejection would depend on which frames happened to be asked for.
        audit = options.audit or settings.on_damage == "reject"
        self._reading = Reading(
            settings, runtime, source, options.cancelled, audit=audit, will_decode=options.will_decode
        )

    @property
    def opened(self) -> FileIdentity | None:
        """The local file that was read."""
        return self._reading.request.expected

    @property
    def geometry(self) -> VideoInfo:
        return self.index.geometry(square_pixels=self.output.resize.square_pixels)

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*self._notes, self.index.damage) if self.index.damage else tuple(self._notes)

    @property
    def request(self) -> OpenRequest:
        return self._reading.request

    @property
    def source(self) -> Source:
        return self._source

    @property
    def version(self) -> FileVersion | None:
        """The version of the source that was read."""
        request = self._reading.request
        if isinstance(request.location, FileVersion):
            return request.location
        return None if request.expected is None else request.expected.version

    def sample(self, pixels: Pixels, slots: Slots, sound: Sound | None, *, is_drawn: bool = False) -> Sample:
        """The result of the latest ``decode_into``."""
        return Sample(
            pixels,
            slots.indices,
            self.index.timeline.seconds(slots.indices),
            slots.mask,
            self.index.info,
            self.backend or "",
            self.attempts,
            self.warnings,
            self.on_gpu,
            self.name,
            self.output.resize,
            is_drawn,
            sound and sound.samples,
        )

    def report_success(self) -> tuple[str, ...]:
        """Call this once the task has ended well. Returns the backends that the file should skip from now on."""
        if self.backend is None or self.index.counted:
            return ()
        return self._fallback.report_sound_file(self.index)

    def build_index(self) -> Stages[FrameIndex]:
        reading = self._reading
        while True:
            try:
                answer = yield from self._on_cpu(IndexRequest)
            except SourceChanged as change:
                reading.start_again(change)
                continue
            except WorkerLost:
                if not reading.is_from_copy:
                    raise
                reading.start_again()
                continue
            reading.pin(answer.opened)
            outcome = answer.outcome
            if reading.is_from_copy and (isinstance(outcome, VideoError) or outcome.damage):
                reading.start_again()
            elif isinstance(outcome, VideoError):
                raise outcome
            else:
                self._set_index(outcome)
                return outcome

    def start_again(self, change: SourceChanged | None = None) -> Stages[FrameIndex]:
        self._reading.start_again(change)
        return self.build_index()

    def apply(self, function: Callable[[Video], T]) -> Stages[T]:
        """Run a picklable function of the open video in a CPU worker."""
        return self._on_cpu(lambda video: ApplyRequest(video, self.index, function))

    def sound(self, indices: Ints, span: tuple[Fraction, Fraction] | None = None) -> Stages[Sound | None]:
        """The audio of the span, or else under those frames. Nothing that is wrong with it costs the frames."""
        wanted = self._settings.audio
        if wanted is None:
            return None
        samples = samples_for(wanted, self.index, indices, span)
        if not samples:
            return Sound(no_samples(wanted, samples))
        if 4 * len(samples) * wanted.channels > self._settings.max_output_bytes:
            message = f"{len(samples) / wanted.rate:.0f} s of sound are over max_output_bytes"
            raise UnsatisfiableRequest(Reason.TOO_LARGE, message)
        try:
            sound = yield from self.apply(functools.partial(read_audio, wanted, samples))
        except (WorkerLost, BackendError, VideoError) as error:
            sound = Sound(no_samples(wanted, samples), f"the sound can't be decoded: {error.message}")
        self._warn_once(sound.event, sound.warning)
        return sound

    def _warn_once(self, event: str, message: str) -> None:
        if message and message not in self._notes:
            self._notes.append(message)
            emit("warning", event, source=self.name, message=message)

    def decode_into(
        self, indices: Ints, buffer: FrameBuffer, block: WindowBlock | None = None
    ) -> Stages[Pixels | None]:
        """The frames, from the first backend that succeeds. None means that ``index`` changed: choose again."""
        frames, fallback = indices.ravel().tolist(), self._fallback
        fallback.start_request(self.output)
        while able := fallback.able(self.index, frames, is_window_block=block is not None):
            choice = self._router.choose(able, self.index, frames)
            backend, worker = choice.backend, (yield from self._worker(choice.claim))
            test = self._router.self_test_for(backend, self.index)
            if choice.needs_ready_session and not worker.is_ready(backend, test):
                continue  # The device's worker ended while this sample was queued.
            try:
                answer, pixels = self._decode(worker, choice, indices, buffer, block)
            except (BackendError, WorkerLost) as error:
                fallback.failed(backend.name, error)
                self._router.free_memory_after(worker, error, self._options.cancelled)
                continue
            except SourceChanged as change:
                if block is not None:  # The windows so far came from the other version.
                    raise
                yield from self.start_again(change)
                return None
            if isinstance(answer, Reindexed) and self._reading.is_from_copy and answer.index.damage:
                yield from self.start_again()
                return None
            if isinstance(answer, Reindexed):
                self._renumber(answer.index)
                return None
            self.backend, self.attempts = backend.name, fallback.attempts_before(backend.name, choice.busy)
            return pixels
        raise fallback.error()

    def _decode(
        self, worker: Worker, choice: Choice, indices: Ints, buffer: FrameBuffer, block: WindowBlock | None
    ) -> tuple[Decoded | Reindexed, Pixels]:
        backend, codec = choice.backend, format_of(self.index)
        output, breaker = self.output, self._router.breaker
        array = output.array(indices.shape, output.resize.output(self.geometry))
        destination: Destination = buffer.allocate(array)
        request = DecodeRequest(
            video=self._reading.request,
            index=self.index,
            backend=backend,
            gpu=self._router.gpu,
            indices=indices,
            output=output,
            array=array,
            shared=destination.shared,
            on_gpu=None,
            threads=self._threads(),
            spot_check=breaker.start_sample(backend, codec),
            window_block=block,
        )

        def attempt(deadlines: Deadlines) -> Decoded | Reindexed:
            self._router.prepare(worker, backend, self._router.self_test_for(backend, self.index), deadlines)
            started = time.perf_counter()
            try:
                current = (
                    request
                    if request.video is self._reading.request
                    else replace(request, video=self._reading.request)
                )
                answer = self._call(worker, current, deadlines, destination.pixels)
            except BackendError as error:
                self._runtime.costs.record_outcome(backend.name, codec, succeeded=False)
                self._router.report_failure(worker, backend, codec, error, self._source.key)
                raise
            finally:
                self._stats.spent(backend.name, seconds := time.perf_counter() - started)
            if choice.workload is not None and isinstance(answer, Decoded):
                self._runtime.costs.record(backend.name, choice.workload, seconds - answer.check_seconds)
            return answer

        # A sample that has another backend to turn to doesn't wait for a lost device to start again. But a
        # file that has failed there before is tried alone, to learn whether it is the cause.
        retry = not choice.needs_ready_session or breaker.is_suspect(backend.name, self._source.key)
        mismatches = breaker.mismatches(backend, codec)
        answer = self._reading.attempt(worker, attempt, on_cpu=not backend.accelerated, retry=retry)
        if backend.accelerated and breaker.mismatches(backend, codec) > mismatches:
            raise BackendOff(Reason.MISMATCH, "it gave another sample wrong frames meanwhile")
        self._runtime.costs.record_outcome(backend.name, codec, succeeded=True)
        breaker.succeeded(backend, codec, self._source.key)
        return answer, destination.pixels

    def _call(
        self, worker: Worker, request: DecodeRequest, deadlines: Deadlines, out: Pixels
    ) -> Decoded | Reindexed:
        """Decode to the caller's GPU buffer if the frames are wanted there and can get there, or else to ``out``."""
        self.on_gpu = reserved = None
        if self._options.frames_on_gpu and request.backend.uses_cuda:
            buffer = self._runtime.result_buffer(request.gpu, isolate=self._settings.isolate)
            reserved = buffer.reserve(request.array.nbytes)
        if reserved is None:
            return worker.call(request, self._source.fetch_all, deadlines, out)
        try:
            answer = worker.call(
                replace(request, on_gpu=reserved.address), self._source.fetch_all, deadlines, out
            )
        except BaseException:
            reserved.busy_until(worker.exit_probe())  # A killed worker may write there until it is reaped.
            raise
        if isinstance(answer, Decoded) and answer.is_on_gpu:
            self.on_gpu = reserved
        else:
            buffer.turn_off("the worker can't open the buffer, since CUDA IPC is not allowed here")
        return answer

    def _threads(self) -> int:
        """This sample's share of the CPUs."""
        if not self._options.may_use_idle_cpus:
            return 1
        cpu = self._router.cpu
        allowed = min(cpu.capacity, cpus.fair_share()) if self._settings.workers else cpu.capacity
        return max(1, allowed // max(1, self._runtime.scheduler.busy(cpu.resource)))

    def _worker(self, claim: Claim) -> Stages[Worker]:
        if self._options.worker is not None and claim is self._router.cpu:
            return self._options.worker
        return (yield claim)

    def _on_cpu(self, request_for: Callable[[OpenRequest], Request[T]]) -> Stages[T]:
        worker, reading = (yield from self._worker(self._router.cpu)), self._reading
        return reading.attempt(
            worker,
            lambda deadlines: worker.call(request_for(reading.request), self._source.fetch_all, deadlines),
            on_cpu=True,
        )

    def _set_index(self, index: FrameIndex) -> None:
        self.index, self._reading.pixels = index, math.prod(index.coded_size)
        files, key = (
            self._runtime.known_files,
            (self._source.key, self._settings.limits, self._settings.index_cache),
        )
        if (known := files.get(key)) is not None and known.index.info != index.info:
            files.forget(key)
        self._warn_once("wrong_colours", index.colour_warning)
        if index.info.damage is not None and self._settings.on_damage == "reject":
            raise Rejected(index.info.damage, f"{index.damage} (on_damage='reject')")

    def _renumber(self, surer: FrameIndex) -> None:
        self._reindexes += 1
        if self._reindexes > _MOST_REINDEXES:
            raise VideoError(Reason.DAMAGED, "the file decodes differently each time")
        if not np.array_equal(surer.packet_of, self.index.packet_of):
            note = (
                f"decoding showed that the quick index numbered the frames wrongly ({self.index.info.num_frames} "
                f"then, {surer.info.num_frames} now), so earlier samples of this file may be off"
            )
            self._notes.append(note)
            emit("warning", "renumbered", source=self._source.display_name, message=note)
        self._set_index(surer)
