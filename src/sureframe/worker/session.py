"""All native work on one video at a time. It runs in a worker, or in the caller with ``isolate=False``."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import av
import numpy as np

from sureframe import memory, threads
from sureframe.backends import damage_test, verify
from sureframe.backends.pictures import Pictures
from sureframe.backends.pyav import PyAVSpec
from sureframe.backends.spec import BackendSpec, Device
from sureframe.backends.testclip import Traits
from sureframe.bitstream.base import IndexUnreliable
from sureframe.container.demuxer import NoSuchStream
from sureframe.decode.plan import Run, partition_runs, plan, threads_for
from sureframe.decode.video import Video
from sureframe.errors import BackendError, MachineError, Reason, SureframeError, UnforeseenError, VideoError
from sureframe.gpu import errors
from sureframe.gpu.context import GpuChoice
from sureframe.index.audio_entry import AudioEntry
from sureframe.index.cache import key_for
from sureframe.index.frame_index import LOST, FrameIndex
from sureframe.ipc.messages import (
    ApplyRequest,
    Decoded,
    DecodeRequest,
    HealthRequest,
    Indexed,
    IndexRequest,
    OpenRequest,
    Reindexed,
    Request,
    SelfTestPassed,
    SelfTestRequest,
)
from sureframe.picture.convert import Pixels
from sureframe.storage.block_cache import BlockCache, Fetch, FetchAll
from sureframe.storage.heartbeat import Heartbeat, Wait
from sureframe.storage.local_file import FileRange, OpenFile
from sureframe.storage.retry import changed
from sureframe.worker.frame_writer import FrameWriter
from sureframe.worker.pictures import pictures_for
from sureframe.worker.process_state import ProcessState

R = TypeVar("R")

_FRAMES_AHEAD = 8


@dataclass
class _OpenedVideo:
    token: int
    video: Video
    store: Callable[[FrameIndex], None] | None
    stored: FrameIndex | None
    may_store_damage: bool

    def save_index(self) -> None:
        """Put the index in the cache, if it is new."""
        if self.store is not None and self.video.index is not self.stored:
            self.stored = self.video.index
            if self.may_store_damage or not self.stored.damage:
                with self.video.content.heartbeat.waiting_for(Wait.INDEX_CACHE):
                    self.store(self.stored)


class Session:
    """Serves one request at a time, and keeps the latest video open between requests."""

    def __init__(self, state: ProcessState, heartbeat: Heartbeat) -> None:
        self._state, self._heartbeat = state, heartbeat
        self._own_device = functools.lru_cache(maxsize=16)(state.open)
        self._cleanup = ExitStack()
        self._opened: _OpenedVideo | None = None
        self._file: OpenFile | None = None
        self._window_stream: Pictures | None = None

    def handle(self, request: Request[R], fetch_all: FetchAll, out: Pixels | None) -> R:
        """Answer a request. ``fetch_all`` reads a source that isn't a local file, and ``out`` takes frames."""
        has_backend = isinstance(request, DecodeRequest | SelfTestRequest)
        answer: Any = None
        with _classified(accelerated=has_backend and request.backend.accelerated):  # type: ignore[attr-defined]
            if isinstance(request, IndexRequest):
                answer = self._index(request.video, fetch_all)
            elif isinstance(request, HealthRequest):
                memory.require(request.pixels)
                verify.self_test(PyAVSpec().open(0, None), Traits("h264"), self._heartbeat)
            elif isinstance(request, ApplyRequest):
                answer = request.function(self._open(request.video, fetch_all, request.index).video)
            elif isinstance(request, SelfTestRequest):
                answer = self._self_test(request)
            else:
                assert isinstance(request, DecodeRequest) and out is not None
                answer = self._decode(request, self._open(request.video, fetch_all, request.index), out)
            if self._file is not None:
                with self._heartbeat.reading_source():
                    self._file.require_unchanged()
        return answer  # type: ignore[no-any-return]

    def close(self) -> None:
        self._opened = self._file = None
        self._end_window_stream()
        self._cleanup.close()

    def _index(self, request: OpenRequest, fetch_all: FetchAll) -> Indexed:
        outcome: FrameIndex | VideoError
        try:
            outcome = self._open(request, fetch_all, None).video.index
        except VideoError as error:
            outcome = VideoError(error.reason, error.message)  # The traceback would keep the video's memory.
        return Indexed(outcome, self._file.identity if self._file else None)

    def _open(self, request: OpenRequest, fetch_all: FetchAll, index: FrameIndex | None) -> _OpenedVideo:
        """The video that is already open, unless the request is for another or brings its own ``index``."""
        if self._opened is not None and self._opened.token == request.token and index is None:
            return self._opened
        self.close()
        version = request.location
        fetch: Fetch = functools.partial(_fetch_one, fetch_all)
        if isinstance(version, FileRange):
            with self._heartbeat.reading_source():
                self._file = file = OpenFile(version)
            self._cleanup.callback(file.close)
            if request.expected is not None and not file.identity.continues(request.expected):
                raise changed()
            fetch, version = file.fetch, (request.expected or file.identity).version
        content = BlockCache(
            fetch,
            version.size,
            self._heartbeat,
            remote=version is request.location,
            fetch_all=fetch_all if request.has_latency else None,
        )
        store = None
        if request.cache_folder is not None and (version.mtime, version.ctime) != (None, None):
            entry = (
                request.cache_folder,
                key_for(request.source_key, request.limits.stream),
                version.cache_tag,
            )
            if index is None:
                with self._heartbeat.waiting_for(Wait.INDEX_CACHE):
                    index = self._state.indexes.get(*entry)
            store = functools.partial(self._state.indexes.put, *entry)
        video = Video(content, request.limits, index)
        if store is not None and request.may_store_damage:
            video.audio_entry = AudioEntry(self._state.indexes, *entry)
        self._cleanup.callback(video.close)
        if request.audit:
            video.audit()
        self._opened = _OpenedVideo(request.token, video, store, index, request.may_store_damage)
        self._cleanup.callback(self._opened.save_index)
        if not request.will_decode:
            self._opened.save_index()
        return self._opened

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

    def _decode(self, request: DecodeRequest, opened: _OpenedVideo, out: Pixels) -> Decoded | Reindexed:
        device, video, output = self._device(request.backend, request.gpu), opened.video, request.output
        info = video.index.geometry(square_pixels=output.resize.square_pixels)
        layout = output.view(out), output.resize, info, request.indices, self._heartbeat
        if (gpu := device.gpu) is not None:
            from sureframe.worker.gpu_frame_writer import GpuFrameWriter

            with device.activated():
                pointer = None if request.on_gpu is None else gpu.pointer_to(request.on_gpu)
                try:
                    writer = GpuFrameWriter(*layout, gpu, pointer)
                    return Decoded(self._write_frames(request, device, opened, writer), pointer is not None)
                finally:
                    if pointer is not None:  # Whatever the answer is, the caller may then use that memory.
                        gpu.synchronize()
        try:
            return Decoded(self._write_frames(request, device, opened, FrameWriter(*layout)))
        except IndexUnreliable as error:
            if request.backend.accelerated:
                raise
            self._end_window_stream()
            video.reindex(error)
            opened.save_index()
            return Reindexed(video.index)

    def _write_frames(
        self, request: DecodeRequest, device: Device, opened: _OpenedVideo, writer: FrameWriter
    ) -> float:
        """Returns the seconds that went on a spot check."""
        video, index = opened.video, opened.video.index
        wanted = set(request.indices.ravel().tolist())
        cpus = request.threads if request.backend.uses_threads else 1
        # FFmpeg's threads can outlive a call, and a forked child that frees their decoder waits for them for
        # ever. So they are never started in the caller's process.
        ffmpeg_cpus = cpus if self._state.is_subprocess else 1
        check_seconds = 0.0

        def decode_group(runs: Sequence[Run], ffmpeg_threads: int) -> None:
            nonlocal check_seconds
            numbers = [frame for run in runs for frame in run.frames]
            pictures = pictures_for(device, video, runs, ffmpeg_threads, request.output.resize)
            with closing(pictures):  # After an error, this gives a pooled decoder back at once.
                last = writer.write(pictures, numbers)
            if request.spot_check and last is not None:
                started = time.perf_counter()
                traits = Traits.of(index, may_hide_pictures=request.backend.takes_hidden_pictures)
                verify.spot_check(device, traits, video, numbers[-1], last)
                check_seconds += time.perf_counter() - started

        def decode_first_group(runs: Sequence[Run], ffmpeg_threads: int) -> None:
            # The other threads must open the file again, so this one has time to spare for the cache.
            decode_group(runs, ffmpeg_threads)
            opened.save_index()

        if (block := request.window_block) is not None and len(block.frames):
            numbers = block.frames.tolist()
            if self._window_stream is None:
                self._window_stream = _window_frames(device, video, request, ffmpeg_cpus)
            try:
                writer.write(itertools.islice(self._window_stream, len(numbers)), numbers)
            except BaseException:
                self._end_window_stream()
                raise
            wanted -= set(numbers)
        if runs := plan(index, wanted):
            video.expect(runs)
            groups = partition_runs(index, runs, cpus)
            first, *others = zip(groups, threads_for(index, groups, ffmpeg_cpus), strict=True)
            calls = [functools.partial(decode_group, *other) for other in others]
            threads.run_together([functools.partial(decode_first_group, *first), *calls])
        return check_seconds

    def _end_window_stream(self) -> None:
        stream, self._window_stream = self._window_stream, None
        if stream is not None:
            stream.close()


def _fetch_one(fetch_all: FetchAll, at: int, count: int) -> bytes:
    return fetch_all([(at, count)])[0]


def _window_frames(device: Device, video: Video, request: DecodeRequest, ffmpeg_cpus: int) -> Pictures:
    """Every frame that a window needs, from this block to the end of the stream."""
    block = request.window_block
    assert block is not None
    frames = np.arange(block.frames[0], block.end)
    frames = frames[(frames % block.step < block.length) & (video.index.state[frames] != LOST)]
    runs = plan(video.index, frames.tolist())
    found = pictures_for(
        device, video, runs, threads_for(video.index, [runs], ffmpeg_cpus)[0], request.output.resize
    )
    # The caller serves reads only during a request, so only a local file can be decoded ahead.
    may_read_ahead = request.threads > 1 and not video.content.remote
    yield from threads.read_ahead(found, _FRAMES_AHEAD) if may_read_ahead else found


@contextmanager
def _classified(*, accelerated: bool) -> Iterator[None]:
    """Give every error a reason. An error that nothing foresaw fails its sample, but blames no file."""
    try:
        yield
    except VideoError as error:
        if accelerated:
            raise BackendError(Reason.DECODE_FAILED, error.message) from error
        raise
    except (SureframeError, NoSuchStream):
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
