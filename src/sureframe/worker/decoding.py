"""Decodes a plan with one backend, and writes each frame to its slots."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from sureframe import threads
from sureframe.backends import verify
from sureframe.backends.pictures import Picture, Pictures
from sureframe.backends.spec import BackendSpec, Device
from sureframe.backends.testclip import Traits
from sureframe.media.decode import plan as planning
from sureframe.media.decode.plan import Run
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import LOST
from sureframe.media.picture.convert import Pixels
from sureframe.sampling.sliding import Places
from sureframe.storage.heartbeat import Heartbeat
from sureframe.worker.frame_writer import FrameWriter
from sureframe.worker.onward import OnwardDecoder
from sureframe.worker.open_videos import OpenVideo
from sureframe.worker.pictures import pictures_for
from sureframe.worker.protocol.messages import Plan, ReadRequest, WindowBlock

_FRAMES_AHEAD = 8


class Decoded(NamedTuple):
    check_seconds: float = 0.0
    """The time that went on a spot check."""
    is_on_gpu: bool = False


class Job(NamedTuple):
    request: ReadRequest
    backend: BackendSpec
    device: Device
    opened: OpenVideo
    plan: Plan
    runs: tuple[Run, ...]
    uses_kept_decoder: bool
    goes_onward: bool


class PlanDecoder:
    """It holds the stream of windows that the session's video is in the middle of, if any."""

    def __init__(self, heartbeat: Heartbeat, *, is_subprocess: bool) -> None:
        self._heartbeat = heartbeat
        self._is_subprocess = is_subprocess
        self._stream: Pictures | None = None
        self._latest: tuple[int, Picture] | None = None
        """The stream's latest frame. Above the video's own rate, the next block may start with it."""

    def decode(self, job: Job, out: Pixels) -> Decoded:
        """Raises IndexUnreliable if decoding contradicts the index."""
        output = job.plan.output
        info = job.opened.video.index.geometry(square_pixels=output.resize.square_pixels)
        layout = output.view(out), output.resize, info, job.plan.indices, self._heartbeat
        gpu = job.device.gpu
        if gpu is None:
            return Decoded(self._write(job, FrameWriter(*layout)))
        from sureframe.worker.gpu_frame_writer import GpuFrameWriter

        with job.device.activated():
            pointer = None if job.request.on_gpu is None else gpu.pointer_to(job.request.on_gpu)
            try:
                check_seconds = self._write(job, GpuFrameWriter(*layout, gpu, pointer))
                return Decoded(check_seconds, is_on_gpu=pointer is not None)
            finally:
                if pointer is not None:  # Whatever the answer is, the caller may then use that memory.
                    gpu.synchronize()

    def end_stream(self) -> None:
        stream = self._stream
        self._stream = None
        self._latest = None
        if stream is not None:
            stream.close()

    def _write(self, job: Job, writer: FrameWriter) -> float:
        """Returns the seconds that went on a spot check."""
        video = job.opened.video
        runs = job.runs
        cpus = job.request.threads if job.backend.uses_threads else 1
        # FFmpeg's threads can outlive a call, and a forked child that frees their decoder waits for them for
        # ever. So they are never started in the caller's process.
        ffmpeg_cpus = cpus if self._is_subprocess else 1
        if job.goes_onward or job.uses_kept_decoder:
            try:
                if job.goes_onward:
                    _write_onward(job, ffmpeg_cpus, writer)
                    return 0.0
                video.expect(runs)
                return _write_runs(job._replace(device=job.opened.kept_decoder()), video, runs, 1, writer)
            except BaseException as error:
                # Only a new decoder's errors are evidence about the file.
                job.opened.drop_decoder()
                if isinstance(error, threads.Cancelled) or not isinstance(error, Exception):
                    raise

        block = job.request.window_block
        if block is not None:
            streamed = self._write_from_stream(job, block, ffmpeg_cpus, writer)
            # What is left stands in for frames that are lost.
            runs = planning.plan(video.index, set(job.plan.indices.ravel().tolist()) - set(streamed))
        if not runs:
            return 0.0

        video.expect(runs)
        groups = planning.partition_runs(video.index, runs, cpus)
        thread_counts = planning.threads_for(video.index, groups, ffmpeg_cpus)
        check_seconds = []

        def write_group(number: int) -> None:
            check_seconds.append(_write_runs(job, video, groups[number], thread_counts[number], writer))
            if number == 0:
                # The other threads must open the file again, so this one has time to spare for the cache.
                job.opened.save_index()

        threads.run_together([functools.partial(write_group, number) for number in range(len(groups))])
        return sum(check_seconds)

    def _write_from_stream(
        self, job: Job, block: WindowBlock, ffmpeg_cpus: int, writer: FrameWriter
    ) -> list[int]:
        numbers: list[int] = block.frames.tolist()
        if not block.continues:
            self.end_stream()
        if not numbers:
            return numbers
        if self._stream is None:
            self._stream = _window_frames(job, block, ffmpeg_cpus)
        pictures: Iterator[tuple[int, Picture]] = self._stream
        if self._latest is not None and self._latest[0] == numbers[0]:
            pictures = itertools.chain([self._latest], pictures)
        try:
            last = writer.write(itertools.islice(pictures, len(numbers)), numbers)
        except BaseException:
            self.end_stream()
            raise
        assert last is not None
        self._latest = numbers[-1], last
        return numbers


def _write_runs(
    job: Job, video: Video, runs: Sequence[Run], ffmpeg_threads: int, writer: FrameWriter
) -> float:
    numbers = [frame for run in runs for frame in run.frames]
    pictures = pictures_for(job.device, video, runs, ffmpeg_threads, job.plan.output.resize)
    with closing(pictures):  # After an error, this gives a pooled decoder back at once.
        last = writer.write(pictures, numbers)
    if not job.request.spot_check or last is None:
        return 0.0
    started = time.perf_counter()
    traits = Traits.of(video.index, may_hide_pictures=job.backend.takes_hidden_pictures)
    verify.spot_check(job.device, traits, video, numbers[-1], last)
    return time.perf_counter() - started


def _write_onward(job: Job, ffmpeg_cpus: int, writer: FrameWriter) -> None:
    opened = job.opened
    index = opened.video.index
    numbers = [frame for run in job.runs for frame in run.frames]
    first_run = job.runs[0]
    if opened.onward is not None and opened.onward.reaches(numbers[0]):
        # The decoder has had the earlier packets of that run.
        first_run = replace(first_run, first=max(first_run.first, index.packet_of.item(numbers[0])))
    else:
        opened.drop_decoder()
        opened.onward = OnwardDecoder(
            job.device, opened.video, numbers[0], ffmpeg_cpus, job.plan.output.resize
        )
    opened.video.expect([first_run, *job.runs[1:]])
    writer.write(opened.onward.take(numbers), numbers)
    if numbers[-1] == index.info.num_frames - 1:
        opened.drop_decoder()


def _window_frames(job: Job, block: WindowBlock, ffmpeg_cpus: int) -> Pictures:
    """Every frame that a window needs, from this block to the end of the stream."""
    video = job.opened.video
    frames = Places(block.sliding, video.index.timeline).frames_shown()
    frames = frames[(frames >= block.frames[0]) & (video.index.state[frames] != LOST)]
    runs = planning.plan(video.index, frames.tolist())
    (ffmpeg_threads,) = planning.threads_for(video.index, [runs], ffmpeg_cpus)
    found = pictures_for(job.device, video, runs, ffmpeg_threads, job.plan.output.resize)
    # The caller serves reads only during a request, so only a local file can be decoded ahead.
    if job.request.threads > 1 and not video.content.remote:
        yield from threads.read_ahead(found, _FRAMES_AHEAD)
    else:
        yield from found
