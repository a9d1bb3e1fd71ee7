"""All native work on one video at a time. It runs in a worker, or in the caller with ``isolate=False``."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import av
import numpy as np

from sureframe import threads
from sureframe.backends import cuda, verify
from sureframe.backends.protocol import Backend, Picture
from sureframe.backends.pyav import PyAV
from sureframe.bitstream.base import IndexUnreliable
from sureframe.container.demuxer import NoSuchStream, StreamLimits
from sureframe.decode.plan import Run, partition_runs, plan, threads_for
from sureframe.decode.video import Video
from sureframe.errors import BackendError, Reason, SureframeError, VideoError
from sureframe.index.cache import IndexCache
from sureframe.index.frame_index import LOST, FrameIndex
from sureframe.ipc.ring import RingOffset
from sureframe.picture.convert import Pixels
from sureframe.picture.output import OutputSpec
from sureframe.sampling.timeline import Ints
from sureframe.storage.block_cache import BlockCache, Fetch
from sureframe.storage.heartbeat import Heartbeat
from sureframe.storage.local_file import FileRange, FileVersion, OpenFile
from sureframe.worker.frame_writer import FrameWriter

T = TypeVar("T")

_FRAMES_AHEAD = 8
_cache = IndexCache()
_proven: dict[tuple[str, str], Backend] = {}


@dataclass(frozen=True)
class OpenRequest:
    """A video to work on. Calls with the same ``token`` share one opening of it."""

    token: int
    key: str
    """The path of a local file. Other sources have a ``version``, and are read through the caller."""
    local: FileRange | None
    version: FileVersion | None
    limits: StreamLimits
    cache: str | None
    audit: bool
    will_decode: bool
    """Storing a new index may then wait until other threads are decoding."""


@dataclass(frozen=True, eq=False)
class WindowBlock:
    """Says that a task is one block of sliding windows, so decoding carries on from the last block."""

    frames: Ints
    length: int
    step: int
    end: int
    ring_offset: RingOffset | None = None
    """Where the output lies, if a worker may write to it directly."""


@dataclass(frozen=True, eq=False)
class DecodeRequest:
    backend: Backend
    indices: Ints
    output_spec: OutputSpec
    threads: int = 1
    gpu: int = 0
    spot_check: bool = False
    window_block: WindowBlock | None = None


@dataclass
class _Opened:
    token: int
    video: Video
    store: Callable[[FrameIndex], None] | None
    stored: FrameIndex | None

    def save(self) -> None:
        """Put the index in the cache, if it is new."""
        if self.store is not None and self.video.index is not self.stored:
            self.stored = self.video.index
            self.store(self.stored)


class Session:
    """An ``index`` passed to a method replaces the session's own. None means that they are the same."""

    def __init__(self, heartbeat: Heartbeat, *, is_worker: bool) -> None:
        self._heartbeat, self._is_worker = heartbeat, is_worker
        self._held = ExitStack()
        self._open: _Opened | None = None
        self._stream: Generator[tuple[int, Picture], None, None] | None = None

    def index(self, target: OpenRequest, fetch: Fetch) -> FrameIndex:
        with _classified(PyAV()):
            return self._opened(target, fetch, None).video.index

    def decode(
        self, target: OpenRequest, fetch: Fetch, index: FrameIndex | None, task: DecodeRequest, out: Pixels
    ) -> FrameIndex | None:
        """Fill ``out``. If decoding contradicts the index, return a surer one instead."""
        with _classified(task.backend):
            opened = self._opened(target, fetch, index)
            video = opened.video
            try:
                self._write_frames(
                    opened, task, FrameWriter(out, task.output_spec, video.index.info, task.indices)
                )
            except IndexUnreliable as doubt:
                if task.backend.accelerated:
                    raise
                self._end_stream()
                video.reindex(doubt)
                opened.save()
                return video.index
        return None

    def apply(
        self, target: OpenRequest, fetch: Fetch, index: FrameIndex | None, job: Callable[[Video], T]
    ) -> T:
        with _classified(PyAV()):
            return job(self._opened(target, fetch, index).video)

    def close(self) -> None:
        self._open = None
        self._end_stream()
        self._held.close()

    def _opened(self, target: OpenRequest, fetch: Fetch, index: FrameIndex | None) -> _Opened:
        if self._open is not None and self._open.token == target.token and index is None:
            return self._open
        self.close()
        version = target.version
        if version is None:
            self._heartbeat.set_waiting(True)
            try:
                file = OpenFile(target.local or FileRange(target.key))
            finally:
                self._heartbeat.set_waiting(False)
            self._held.callback(file.close)
            fetch, version = file.fetch, file.version
        content = BlockCache(fetch, version.size, self._heartbeat, remote=target.version is not None)
        folder = target.cache if version.mtime is not None else None
        key = f"{target.limits.stream}:{target.key}"
        if index is None and folder is not None:
            index = _cache.get(folder, key, version.cache_tag)
        video = Video(content, target.limits, index)
        self._held.callback(video.close)
        if target.audit:
            video.audit()
        store = None if folder is None else functools.partial(_cache.put, folder, key, version.cache_tag)
        self._open = _Opened(target.token, video, store, index)
        self._held.callback(self._open.save)
        if not target.will_decode:
            self._open.save()
        return self._open

    def _write_frames(self, opened: _Opened, task: DecodeRequest, writer: FrameWriter) -> None:
        backend, video, index = task.backend, opened.video, opened.video.index
        wanted = set(task.indices.ravel().tolist())
        cpus = task.threads if type(backend) is PyAV else 1
        # FFmpeg's threads can outlive a call, and a forked child that frees their decoder waits for them for ever.
        native = cpus if self._is_worker else 1

        def take(pictures: Iterator[tuple[int, Picture]], numbers: Sequence[int]) -> Picture | None:
            last = None
            for number, found in itertools.zip_longest(numbers, pictures):
                if found is None or found[0] != number:
                    raise BackendError(Reason.DECODE_FAILED, "it returned other frames than it was asked for")
                writer.put(*found)
                self._heartbeat.beat()
                last = found[1]
            return last

        def decode(runs: Sequence[Run], count: int) -> None:
            numbers = [frame for run in runs for frame in run.frames]
            last = take(_pictures(video, task, runs, count), numbers)
            if task.spot_check and last is not None:
                verify.spot_check(video, numbers[-1], last)

        def lead(runs: Sequence[Run], count: int) -> None:
            # The other threads must open the file again, which gives this one time to spare.
            decode(runs, count)
            opened.save()

        if task.window_block is not None and len(task.window_block.frames):
            numbers = task.window_block.frames.tolist()
            self._stream = self._stream or _streamed(video, task, task.window_block, native)
            try:
                take(itertools.islice(self._stream, len(numbers)), numbers)
            except BaseException:
                self._end_stream()
                raise
            wanted -= set(numbers)
        if backend.accelerated and _proven.get((backend.name, index.info.codec)) is not backend:
            with self._heartbeat.starting():
                verify.self_test(backend, index.info.codec, task.gpu, self._heartbeat)
            _proven[backend.name, index.info.codec] = backend
        if runs := plan(index, wanted):
            groups = partition_runs(index, runs, cpus)
            first, *others = zip(groups, threads_for(index, groups, native), strict=True)
            threads.together(
                [functools.partial(lead, *first), *(functools.partial(decode, *one) for one in others)]
            )

    def _end_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()


def _pictures(
    video: Video, task: DecodeRequest, runs: Sequence[Run], count: int
) -> Iterator[tuple[int, Picture]]:
    return task.backend.decode(video, runs, task.gpu) if count == 1 else video.frames_by_threads(runs, count)


def _streamed(
    video: Video, task: DecodeRequest, window_block: WindowBlock, cpus: int
) -> Generator[tuple[int, Picture], None, None]:
    frames = np.arange(window_block.frames[0], window_block.end)
    frames = frames[(frames % window_block.step < window_block.length) & (video.index.state[frames] != LOST)]
    runs = plan(video.index, frames.tolist())
    pictures = _pictures(video, task, runs, *threads_for(video.index, [runs], cpus))
    # Reads through the caller are served only during a call, so only a local file can be read ahead.
    may_read_ahead = task.threads > 1 and not video.content.remote
    yield from threads.ahead(pictures, _FRAMES_AHEAD) if may_read_ahead else pictures


@contextmanager
def _classified(backend: Backend) -> Iterator[None]:
    """Give every fault an owner. One that nothing foresaw fails its sample, but blames no file."""
    try:
        yield
    except VideoError as error:
        if backend.accelerated:
            raise BackendError(Reason.DECODE_FAILED, error.message) from error
        raise
    except (SureframeError, NoSuchStream):
        raise
    except Exception as error:
        if backend.accelerated or (isinstance(error, MemoryError) and not isinstance(error, av.FFmpegError)):
            raise cuda.classify(error) from error
        raise BackendError(Reason.DECODE_FAILED, f"it raised {type(error).__name__}: {error}") from error
