"""A read from its source to its pixels: index, select, frame cache, audio, decode, normalise, deliver.

It runs in a worker, or in the caller with ``isolate=False``. Nothing here tries again or blames a file.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import av
import numpy as np

from sureframe import memory
from sureframe.backends import damage_test, verify
from sureframe.backends.cuda import errors
from sureframe.backends.cuda.context import GpuChoice
from sureframe.backends.pyav import PyAVSpec
from sureframe.backends.spec import BackendSpec, Device
from sureframe.backends.testclip import Traits
from sureframe.errors import (
    BackendError,
    MachineError,
    Reason,
    StorageError,
    SureframeError,
    UnforeseenError,
    VideoError,
)
from sureframe.media.audio.options import Audio, AudioSpan
from sureframe.media.audio.reading import read_span
from sureframe.media.audio.span import WantedSamples, silence
from sureframe.media.audio.views import stacked_audio
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.container.demuxer import NoSuchStream
from sureframe.media.decode import plan as planning
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec
from sureframe.storage.block_cache import FetchAll
from sureframe.storage.heartbeat import Heartbeat, Stage, Wait
from sureframe.storage.local_file import FileRange
from sureframe.threads import Cancelled
from sureframe.worker.cached_frames import CachedFrames
from sureframe.worker.decoding import Decoded, Job, PlanDecoder
from sureframe.worker.frame_cache.entries import CachedResult
from sureframe.worker.open_videos import OpenVideo, OpenVideos
from sureframe.worker.process_state import ProcessState
from sureframe.worker.protocol.messages import (
    Answer,
    Apply,
    Finished,
    Frames,
    HealthRequest,
    NeedsBackend,
    NeedsChoice,
    Place,
    Plan,
    ReadRequest,
    Reindexed,
    Request,
    Selection,
    SelfTestPassed,
    SelfTestRequest,
    Step,
)
from sureframe.worker.selection import geometry, select

R = TypeVar("R")
FetchForStep = Callable[[int, Sequence[tuple[int, int]]], list[bytes]]

_SMALL_READ = 24_000_000
"""The most pixels, decoded and converted, in a read that gains much from a kept decoder."""
_SMALL_READ_BESIDE_IDLE_CPUS = 6_000_000
"""A larger read gains more from a second thread."""


class Outlet(Protocol):
    """Takes the frames of a request's steps to the caller."""

    def array(self, step: int, spec: ArraySpec) -> Pixels:
        """Memory to write the step's frames to."""

    def deliver(self, step: int, spec: ArraySpec, pixels: Pixels) -> tuple[Place, int]:
        """Hand over what was written there. Returns where the caller finds it, and at what offset."""


class Session:
    """Serves one request at a time."""

    def __init__(self, state: ProcessState, heartbeat: Heartbeat) -> None:
        self._state = state
        self._heartbeat = heartbeat
        self._own_device = functools.lru_cache(maxsize=16)(state.open)
        self._videos = OpenVideos(state, heartbeat)
        self._decoder = PlanDecoder(heartbeat, is_subprocess=state.is_subprocess)

    def handle(self, request: Request[R], fetch_all: FetchForStep, outlet: Outlet) -> R:
        """Answer a request. ``fetch_all`` reads a step's source, if that isn't a local file."""
        answer: Any = None
        if isinstance(request, ReadRequest):
            answer = self._answers(request, fetch_all, outlet)
        elif isinstance(request, SelfTestRequest):
            with _classified(accelerated=request.backend.accelerated):
                answer = self._self_test(request)
        else:
            assert isinstance(request, HealthRequest)
            with _classified(accelerated=False):
                memory.require(request.pixels)
                verify.self_test(PyAVSpec().open(0, None), Traits("h264"), self._heartbeat)
        return answer  # type: ignore[no-any-return]

    def close(self) -> None:
        """Close the video that is being read."""
        self._decoder.end_stream()
        self._videos.release()

    def _answers(self, request: ReadRequest, fetch_all: FetchForStep, outlet: Outlet) -> list[Answer]:
        answers = []
        started = time.thread_time()
        for number in range(len(request.steps)):
            answer = self._answer(request, number, functools.partial(fetch_all, number), outlet)
            answers.append(answer)
            if isinstance(answer.cache_fault, StorageError):
                request = replace(request, frame_cache=None)  # Each of the other steps would wait as long.
        cpu_seconds = (time.thread_time() - started) / len(answers)
        for answer in answers:
            answer.cpu_seconds = cpu_seconds
        return answers

    def _answer(self, request: ReadRequest, number: int, fetch_all: FetchAll, outlet: Outlet) -> Answer:
        """An error is one step's answer, and the others go on."""
        step = request.steps[number]
        answer = Answer()
        try:
            with _classified(accelerated=request.backend is not None and request.backend.accelerated):
                opened = self._open(request, step, fetch_all)
                try:
                    answer.outcome = self._read(request, number, opened, outlet, answer)
                except VideoError:
                    opened.require_unchanged()  # A file that was rewritten meanwhile is not to be blamed.
                    raise
                finally:
                    opened.save_index()
                if not isinstance(answer.outcome, Frames):
                    opened.require_unchanged()
        except (SureframeError, NoSuchStream) as error:
            answer.outcome = error.with_traceback(None)  # The traceback would keep the video's memory.
            answer.stage = self._heartbeat.stage
        self._describe_video(step, answer)
        self._heartbeat.enter(Stage.INDEX)

        has_failed = isinstance(answer.outcome, Exception)
        if has_failed and self._videos.current is not None:
            self._videos.current.drop_decoder()
        is_over = has_failed or (step.closes and isinstance(answer.outcome, Frames))
        answer.is_open = not is_over and len(request.steps) == 1
        following = request.steps[number + 1 : number + 2]
        if following and isinstance(answer.outcome, Frames) and _is_same_file(step, following[0]):
            self._videos.hand_on(following[0])
        elif not answer.is_open:
            self.close()
        return answer

    def _open(self, request: ReadRequest, step: Step, fetch_all: FetchAll) -> OpenVideo:
        opened = self._videos.current
        if opened is not None and self._videos.continues(step):
            opened.source.from_caller = fetch_all
            return opened
        self.close()
        return self._videos.open(request, step, fetch_all)

    def _describe_video(self, step: Step, answer: Answer) -> None:
        answer.opened = self._videos.opened
        opened = self._videos.current
        if opened is None:
            return
        answer.summary = opened.summary
        outcome = answer.outcome
        needs_index = step.wants_index or isinstance(outcome, Reindexed)
        if isinstance(outcome, NeedsBackend) and isinstance(step.task, Selection):
            needs_index = True
        if isinstance(outcome, NeedsChoice):
            # The next step may go to another worker, which must have the same index without building it again.
            is_second_choice = isinstance(step.task, Selection) and step.task.choice is not None
            needs_index = needs_index or is_second_choice or not opened.is_index_cached
        if needs_index:
            answer.index = opened.video.index

    def _read(
        self, request: ReadRequest, number: int, opened: OpenVideo, outlet: Outlet, answer: Answer
    ) -> Frames | NeedsChoice | NeedsBackend | Reindexed | Finished | Exception:
        """The one path. It notes on the answer what it learns besides its outcome."""
        step = request.steps[number]
        task = step.task
        if task is None:
            return Finished(None)
        if isinstance(task, Apply):
            return Finished(task.function(opened.video))

        plan = _select(request, opened, task) if isinstance(task, Selection) else task
        if not isinstance(plan, Plan):
            return plan

        cache = self._cache_for(request, step, opened, plan)
        # A step that comes with its plan has looked in the cache before.
        if cache is not None and isinstance(task, Selection):
            entry = cache.get()
            answer.cache_fault = cache.fault
            if entry is not None:
                audio = None if entry.audio is None else AudioSpan(entry.audio, rate=entry.audio_rate)
                with self._heartbeat.waiting_for(Wait.MOVING_FRAMES):
                    frames = _deliver(request, number, opened, plan, entry.pixels, audio, outlet)
                frames.cached_backend = entry.backend
                return frames

        audio = step.audio or self._read_audio(request, step, opened, plan)

        runs = planning.plan(opened.video.index, plan.indices.ravel().tolist())
        slots = plan.indices.size
        is_whole_read = step.closes and request.window_block is None
        answer.is_small = is_whole_read and opened.is_small(runs, slots, _SMALL_READ)
        backend = request.backend
        if backend is None:
            return NeedsBackend(plan, audio)
        # A device would start at a keyframe for each of a reader's blocks.
        goes_onward = step.onward is not None and isinstance(backend, PyAVSpec)
        if goes_onward:
            answer.is_small = True
        elif request.most_pixels is not None and not opened.is_small(runs, slots, request.most_pixels):
            return NeedsBackend(plan, audio)

        uses_kept_decoder = answer.is_small and step.is_repeat and isinstance(backend, PyAVSpec)
        if uses_kept_decoder and request.threads > 1:
            uses_kept_decoder = opened.is_small(runs, slots, _SMALL_READ_BESIDE_IDLE_CPUS)
        if cache is not None and backend.accelerated:
            # The caller may yet find that the device gives wrong frames, and an entry would outlast that.
            request = replace(request, spot_check=True)
        self._heartbeat.enter(Stage.FRAMES)
        started = time.perf_counter()
        device = self._device(backend, request.gpu)
        job = Job(request, backend, device, opened, plan, runs, uses_kept_decoder, goes_onward)
        if request.normalisation is None:
            pixels = outlet.array(number, plan.array)
        else:
            pixels = np.empty(plan.array.shape, plan.array.dtype)
        try:
            decoded = self._decoder.decode(job, pixels)
        except IndexUnreliable as error:
            if backend.accelerated:
                raise
            return self._reindex(opened, error)
        seconds = time.perf_counter() - started
        opened.require_unchanged()

        with self._heartbeat.waiting_for(Wait.MOVING_FRAMES):
            frames = _deliver(request, number, opened, plan, pixels, audio, outlet, decoded)
        frames.seconds = seconds
        has_warning = opened.summary.damage or opened.summary.colour_warning or (audio and audio.warning)
        if cache is not None and not has_warning:
            result = CachedResult(
                pixels,
                audio and audio.samples,
                plan.indices,
                frames.timestamps,
                plan.mask,
                opened.summary.info,
                backend.name,
                audio and audio.rate,
            )
            cache.put(result)
            answer.cache_fault = cache.fault
        return frames

    def _cache_for(
        self, request: ReadRequest, step: Step, opened: OpenVideo, plan: Plan
    ) -> CachedFrames | None:
        if request.frame_cache is None or not step.may_use_frame_cache:
            return None
        if plan.is_random or not opened.shows_changes:
            return None
        return CachedFrames(
            self._state.frame_folder(request.frame_cache), request, opened, plan, self._heartbeat
        )

    def _read_audio(
        self, request: ReadRequest, step: Step, opened: OpenVideo, plan: Plan
    ) -> AudioSpan | None:
        wanted = request.options.audio
        if wanted is None:
            return None
        most_bytes = request.options.max_output_bytes
        if not plan.view_audio:
            return self._read_span(wanted, plan.audio_samples, step, opened, most_bytes)
        share = most_bytes // len(plan.view_audio)  # Each view is padded to the longest.
        spans = {one: self._read_span(wanted, one, step, opened, share) for one in set(plan.view_audio)}
        return stacked_audio([spans[one] for one in plan.view_audio])

    def _read_span(
        self, wanted: Audio, samples: WantedSamples | None, step: Step, opened: OpenVideo, most_bytes: int
    ) -> AudioSpan:
        """Nothing that is wrong with the audio costs the frames."""
        if samples is None:
            return silence(wanted, samples, most_bytes)
        fault = step.audio_fault
        if not fault:
            self._heartbeat.enter(Stage.AUDIO)
            try:
                with _classified(accelerated=False):
                    return read_span(wanted, samples, opened.video, most_bytes)
            except (BackendError, VideoError) as error:
                fault = error.message
            finally:
                self._heartbeat.enter(Stage.INDEX)
        return silence(wanted, samples, most_bytes, f"the sound can't be decoded: {fault}")

    def _reindex(self, opened: OpenVideo, error: IndexUnreliable) -> Reindexed:
        self._decoder.end_stream()
        opened.drop_decoder()
        earlier = opened.video.index
        opened.video.reindex(error)
        self._state.reindexes += 1
        if np.array_equal(earlier.packet_of, opened.video.index.packet_of):
            return Reindexed(None)
        return Reindexed(earlier.info.num_frames)

    def _device(self, backend: BackendSpec, gpu: GpuChoice) -> Device:
        with self._heartbeat.starting():
            return (self._state.device if backend.is_thread_safe else self._own_device)(backend, gpu)

    def _self_test(self, request: SelfTestRequest) -> SelfTestPassed:
        device = self._device(request.backend, request.gpu)
        traits = request.test.traits

        def test(*, timed: bool = True) -> SelfTestPassed:
            with device.activated():
                verify.self_test(device, traits, self._heartbeat)
                overhead = verify.time_one_frame(device, traits, self._heartbeat) if timed else None
                return SelfTestPassed(device.engines(), overhead)

        def test_damage() -> str:
            with device.activated():
                return damage_test.missed_damage(device, traits.codec, self._heartbeat)

        with self._heartbeat.starting():
            if not request.backend.is_thread_safe:
                return test(timed=request.timed)
            passed = self._state.test_once(device, traits, test)
            if not request.test.with_damage:
                return passed
            return replace(passed, missed_damage=self._state.test_once(device, traits.codec, test_damage))


def _is_same_file(step: Step, other: Step) -> bool:
    """Whether both would open one local file afresh. Within a request, once is enough."""
    if step.expected is not None or other.expected is not None:
        return False
    if step.video.source_key != other.video.source_key:
        return False
    return isinstance(step.video.location, FileRange) and step.video.location == other.video.location


def _select(request: ReadRequest, opened: OpenVideo, selection: Selection) -> Plan | NeedsChoice | Exception:
    try:
        return select(request.options, opened.video.index, selection)
    except (ValueError, IndexError, OverflowError) as error:
        return error  # It is the caller's mistake, and is raised there as it is.


def _deliver(
    request: ReadRequest,
    number: int,
    opened: OpenVideo,
    plan: Plan,
    pixels: Pixels,
    audio: AudioSpan | None,
    outlet: Outlet,
    decoded: Decoded | None = None,
) -> Frames:
    """Normalise the pixels if that is asked for, and hand them over. Without ``decoded``, they are the cache's."""
    index = opened.video.index
    spec = plan.array
    if request.normalisation is not None:
        output = request.normalisation.output(plan.output)
        spec = output.array(plan.indices.shape, output.resize.output(geometry(request.options, index)))
        out = outlet.array(number, spec)
        request.normalisation.apply(plan.output.view(pixels), plan.indices, output.view(out))
    elif decoded is None:
        out = outlet.array(number, spec)
        out[:] = pixels
    else:
        out = pixels
    place: Place = "gpu"
    offset = 0
    if decoded is None or not decoded.is_on_gpu:
        place, offset = outlet.deliver(number, spec, out)
    return Frames(
        plan.indices,
        index.timeline.seconds(plan.indices),
        plan.mask,
        plan.output.resize,
        audio,
        spec,
        place,
        offset,
        check_seconds=0.0 if decoded is None else decoded.check_seconds,
    )


@contextmanager
def _classified(*, accelerated: bool) -> Iterator[None]:
    """Give every error a reason. An error that nothing foresaw fails its sample, but blames no file."""
    try:
        yield
    except VideoError as error:
        if accelerated:
            raise BackendError(Reason.DECODE_FAILED, error.message) from error
        raise
    except (SureframeError, NoSuchStream, Cancelled):
        raise
    except Exception as error:
        if accelerated:
            raise errors.classify(error) from error
        said = f"it raised {type(error).__name__}: {error}"
        if isinstance(error, MemoryError):
            raise MachineError(Reason.OUT_OF_MEMORY, said) from error
        memory.require(0)
        raise (BackendError if isinstance(error, av.FFmpegError) else UnforeseenError)(
            Reason.DECODE_FAILED, said
        ) from error
