"""Streams a video in blocks of frames, each holding several overlapping windows. Each block is a read of one plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from sureframe.errors import Reason, VideoError
from sureframe.media.decode.plan import replace_lost
from sureframe.media.index.frame_index import LOST, FrameIndex
from sureframe.media.picture.output import OutputSpec
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, VideoHandle
from sureframe.reading.sample import Sample
from sureframe.reading.user_functions import with_choice
from sureframe.reading.window_buffer import WindowBuffer
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.sliding import Sliding
from sureframe.sampling.slots import Slots
from sureframe.sampling.timeline import Ints
from sureframe.sampling.window import Window
from sureframe.storage.sources import SourceLike
from sureframe.worker.protocol.frame_buffer import FrameBuffer
from sureframe.worker.protocol.messages import NeedsChoice, Plan, Selection, WindowBlock
from sureframe.worker.selection import audio_samples, geometry, most_slots, output_for


def window_blocks(
    engine: Engine,
    source: SourceLike,
    length: int,
    step: int,
    group: int,
    options: CallOptions,
    memory: FrameBuffer,
) -> Iterator[Sample]:
    """In a block, windows start ``min(step, length)`` frames apart.

    Every block but the last holds a multiple of ``group`` windows. With ``options.frames_on_gpu``, a block's pixels
    are in ``memory`` or on the GPU, and lack the frames that the block before ended with.

    The stream has a CPU worker to itself, since it lasts as long as the caller's loop. It holds a device's session
    only while a block is decoded.
    """
    engine.require_backend(options.gpu)
    with (
        engine.runtime.scheduler.dedicated_worker(engine.settings.cpu_claim()) as worker,
        engine.open(source, replace(options, worker=worker)) as video,
    ):
        index = engine.run(video.build_index())
        if index.info.num_frames < length:
            yield engine.run(video.sample(SampleRequest(Window(length, at=0.0)), memory))
            return
        context = video.context
        info = geometry(context.options, index)
        output = _output(video, length)
        buffer = WindowBuffer(
            output,
            info,
            length,
            step,
            group,
            most_frames=most_slots(context.options, info, output),
            item_size=context.options.item_size,
            new_frames_only=memory if options.frames_on_gpu else None,
        )
        with closing(buffer):
            yield from _blocks(engine, buffer, video, output, length, step, group)


def _output(video: VideoHandle, length: int) -> OutputSpec:
    """One size and one random crop serve the whole stream."""
    context = video.context
    info = geometry(context.options, video.index)
    sampler = Window(length)
    selection = Selection(sampler, (), context.fresh_entropy(), None, None)
    selection = with_choice(
        context.settings, SampleRequest(sampler), selection, info, NeedsChoice(info, info)
    )
    return output_for(context.options, info, length, selection)


def _blocks(
    engine: Engine,
    buffer: WindowBuffer,
    video: VideoHandle,
    output: OutputSpec,
    length: int,
    step: int,
    group: int,
) -> Iterator[Sample]:
    options = video.context.options
    done = 0
    while True:
        index = video.index
        total = (index.info.num_frames - length) // step + 1
        if done >= total:
            return
        if video.has_device(output, [done * step + length - 1]):
            count = _windows_to_keyframe(index, done, buffer.most_windows_on_device(), length, step, group)
        else:
            count = buffer.most_windows()
        starts = step * np.arange(done, min(total, done + count))
        frames = np.unique(starts[:, None] + np.arange(length))
        slots = replace_lost(index, Slots(frames, np.ones(len(frames), bool)))
        kept = max(0, length - step) if done else 0
        new = frames[kept:]

        span = index.timeline.time_of(slots.indices.min()), index.timeline.end_of(slots.indices.max())
        plan = Plan(
            slots.indices[kept:],
            slots.mask[kept:],
            output,
            buffer.start_block(kept, len(new)),
            audio_samples(options, index, slots.indices, span),
            is_random=False,
        )
        block = WindowBlock(new[index.state[new] != LOST], Sliding(length, step))
        sample = engine.run(video.decode(plan, buffer, block))
        if sample is None:
            given = slice(0, int(new[0]) if done else 0)
            surer = engine.run(video.build_index())
            if not np.array_equal(surer.packet_of[given], index.packet_of[given]):
                raise VideoError(
                    Reason.DAMAGED, "decoding showed that the windows so far were numbered wrongly"
                )
            continue
        done += len(starts)
        yield replace(
            sample,
            pixels=buffer.finish_block(sample.pixels, len(new)),
            indices=slots.indices,
            timestamps=index.timeline.seconds(slots.indices),
            mask=slots.mask,
            ends=None if sample.audio is None else _ends(index, slots.indices),
        )


def _windows_to_keyframe(index: FrameIndex, done: int, most: int, length: int, step: int, group: int) -> int:
    """How many windows a device's block takes. The next block starts at a keyframe, so this one ends just past one."""
    counts = np.arange(group, most + 1, group)
    following = (done + counts - 1) * step + max(length, step)
    if following[-1] >= index.info.num_frames:
        return most
    gops = index.entry_of[following]
    if gops[0] == gops[-1]:
        return most
    return int(counts[np.argmax(gops == gops[-1])])


def _ends(index: FrameIndex, frames: Ints) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    return np.array([float(index.timeline.end_of(number)) for number in frames.tolist()])
