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
from sureframe.bitstream.base import Doubt
from sureframe.container.demuxer import NoSuchStream, Opening
from sureframe.decode.plan import Run, plan, share, threads_for
from sureframe.decode.video import Video
from sureframe.errors import BackendError, Reason, SureframeError, VideoError
from sureframe.index.cache import IndexCache
from sureframe.index.frame_index import LOST, FrameIndex
from sureframe.ipc.ring import Berth
from sureframe.picture.convert import Pixels
from sureframe.picture.output import Form
from sureframe.sampling.timeline import Ints
from sureframe.storage.block_cache import Content, Fetch
from sureframe.storage.heartbeat import Pulse
from sureframe.storage.sources import OpenFile, Stamp
from sureframe.worker.frame_writer import Canvas

T = TypeVar("T")

_FRAMES_AHEAD = 8
_cache = IndexCache()
_proven: dict[tuple[str, str], Backend] = {}


@dataclass(frozen=True)
class Target:
    """A video to work on. Calls with the same ``token`` share one opening of it."""

    token: int
    key: str
    """The path of a local file. Other sources have a ``stamp``, and are read through the caller."""
    stamp: Stamp | None
    opening: Opening
    cache: str | None
    audit: bool
    will_decode: bool
    """Storing a new index may then wait until other threads are decoding."""


@dataclass(frozen=True, eq=False)
class Streak:
    """Says that a task is one block of sliding windows, so decoding carries on from the last block."""

    frames: Ints
    length: int
    step: int
    end: int
    berth: Berth | None = None
    """Where the output lies, if a worker may write to it directly."""


@dataclass(frozen=True, eq=False)
class Task:
    backend: Backend
    indices: Ints
    form: Form
    threads: int = 1
    gpu: int = 0
    spot_check: bool = False
    streak: Streak | None = None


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

    def __init__(self, pulse: Pulse, *, is_worker: bool) -> None:
        self._pulse, self._is_worker = pulse, is_worker
        self._held = ExitStack()
        self._open: _Opened | None = None
        self._stream: Generator[tuple[int, Picture], None, None] | None = None

    def index(self, target: Target, fetch: Fetch) -> FrameIndex:
        with _classified(PyAV()):
            return self._opened(target, fetch, None).video.index

    def decode(
        self, target: Target, fetch: Fetch, index: FrameIndex | None, task: Task, out: Pixels
    ) -> FrameIndex | None:
        """Fill ``out``. If decoding contradicts the index, return a surer one instead."""
        with _classified(task.backend):
            opened = self._opened(target, fetch, index)
            video = opened.video
            try:
                self._paint(opened, task, Canvas(out, task.form, video.index.info, task.indices))
            except Doubt as doubt:
                if task.backend.accelerated:
                    raise
                self._end_stream()
                video.reindex(doubt)
                opened.save()
                return video.index
        return None

    def apply(self, target: Target, fetch: Fetch, index: FrameIndex | None, job: Callable[[Video], T]) -> T:
        with _classified(PyAV()):
            return job(self._opened(target, fetch, index).video)

    def close(self) -> None:
        self._open = None
        self._end_stream()
        self._held.close()

    def _opened(self, target: Target, fetch: Fetch, index: FrameIndex | None) -> _Opened:
        if self._open is not None and self._open.token == target.token and index is None:
            return self._open
        self.close()
        stamp = target.stamp
        if stamp is None:
            self._pulse.set_waiting(True)
            try:
                file = OpenFile(target.key)
            finally:
                self._pulse.set_waiting(False)
            self._held.callback(file.close)
            fetch, stamp = file.fetch, file.stamp
        content = Content(fetch, stamp.size, self._pulse, remote=target.stamp is not None)
        folder = target.cache if stamp.mtime is not None else None
        key = f"{target.opening.stream}:{target.key}"
        if index is None and folder is not None:
            index = _cache.get(folder, key, repr(stamp))
        video = Video(content, target.opening, index)
        self._held.callback(video.close)
        if target.audit:
            video.audit()
        store = None if folder is None else functools.partial(_cache.put, folder, key, repr(stamp))
        self._open = _Opened(target.token, video, store, index)
        self._held.callback(self._open.save)
        if not target.will_decode:
            self._open.save()
        return self._open

    def _paint(self, opened: _Opened, task: Task, canvas: Canvas) -> None:
        backend, video, index = task.backend, opened.video, opened.video.index
        wanted = set(task.indices.ravel().tolist())
        hands = task.threads if type(backend) is PyAV else 1
        # FFmpeg's threads can outlive a call, and a forked child that frees their decoder waits for them for ever.
        native = hands if self._is_worker else 1

        def take(pictures: Iterator[tuple[int, Picture]], numbers: Sequence[int]) -> Picture | None:
            last = None
            for number, found in itertools.zip_longest(numbers, pictures):
                if found is None or found[0] != number:
                    raise BackendError(Reason.DECODE_FAILED, "it returned other frames than it was asked for")
                canvas.put(*found)
                self._pulse.beat()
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

        if task.streak is not None and len(task.streak.frames):
            numbers = task.streak.frames.tolist()
            self._stream = self._stream or _streamed(video, task, task.streak, native)
            try:
                take(itertools.islice(self._stream, len(numbers)), numbers)
            except BaseException:
                self._end_stream()
                raise
            wanted -= set(numbers)
        if backend.accelerated and _proven.get((backend.name, index.info.codec)) is not backend:
            with self._pulse.starting():
                verify.self_test(backend, index.info.codec, task.gpu, self._pulse)
            _proven[backend.name, index.info.codec] = backend
        if runs := plan(index, wanted):
            groups = share(index, runs, hands)
            first, *others = zip(groups, threads_for(index, groups, native), strict=True)
            threads.together(
                [functools.partial(lead, *first), *(functools.partial(decode, *one) for one in others)]
            )

    def _end_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()


def _pictures(video: Video, task: Task, runs: Sequence[Run], count: int) -> Iterator[tuple[int, Picture]]:
    return task.backend.decode(video, runs, task.gpu) if count == 1 else video.frames_by_threads(runs, count)


def _streamed(
    video: Video, task: Task, streak: Streak, hands: int
) -> Generator[tuple[int, Picture], None, None]:
    frames = np.arange(streak.frames[0], streak.end)
    frames = frames[(frames % streak.step < streak.length) & (video.index.state[frames] != LOST)]
    runs = plan(video.index, frames.tolist())
    pictures = _pictures(video, task, runs, *threads_for(video.index, [runs], hands))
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
