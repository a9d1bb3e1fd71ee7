"""Streams a video in blocks of frames, each holding several overlapping windows."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from sureframe.decode.plan import replace_lost
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions, OpenVideo
from sureframe.engine.sample import Sample
from sureframe.engine.selection import output_for
from sureframe.engine.window_buffer import WindowBuffer
from sureframe.errors import Reason, VideoError
from sureframe.index.frame_index import LOST
from sureframe.ipc.messages import WindowBlock
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.slots import Slots
from sureframe.sampling.window import Window
from sureframe.storage.sources import SourceLike


def window_blocks(
    engine: Engine,
    source: SourceLike,
    length: int,
    step: int,
    group: int,
    options: CallOptions,
    *,
    is_copied: bool,
) -> Iterator[Sample]:
    """In a block, windows start ``min(step, length)`` frames apart.

    Every block but the last holds a multiple of ``group`` windows. The stream has a worker to itself, since it
    lasts as long as the caller's loop.
    """
    engine.require_backend(options.gpu)
    with (
        engine.runtime.scheduler.dedicated_worker(engine.settings.cpu_claim()) as worker,
        engine.open(source, replace(options, worker=worker)) as video,
    ):
        engine.run(video.build_index())
        info = video.geometry
        if info.num_frames < length:
            yield engine.run(engine.sample_from(video, SampleRequest(Window(length, at=0.0))))
        else:
            video.output = output_for(
                engine.settings, info, length, SampleRequest(Window(length), (), secrets.randbits(63))
            )
            with closing(WindowBuffer(engine, video.output, info, length, step, group, is_copied)) as buffer:
                yield from _blocks(engine, buffer, video, length, step)


def _blocks(
    engine: Engine, buffer: WindowBuffer, video: OpenVideo, length: int, step: int
) -> Iterator[Sample]:
    done = 0
    while done < (total := (video.index.info.num_frames - length) // step + 1):
        index = video.index
        starts = step * np.arange(done, min(total, done + buffer.most_windows()))
        frames = np.unique(starts[:, None] + np.arange(length))
        kept = max(0, length - step) if done else 0
        slots, new = replace_lost(index, Slots(frames, np.ones(len(frames), bool))), frames[kept:]
        pixels = buffer.start_block(kept, len(new))
        block = WindowBlock(new[index.state[new] != LOST], length, step, (total - 1) * step + length)
        if engine.run(video.decode_into(slots.indices[kept:], buffer, block)) is not None:
            done += len(starts)
            buffer.finish_block(pixels, len(new))
            span = index.timeline.time_of(slots.indices.min()), index.timeline.end_of(slots.indices.max())
            sample = video.sample(pixels, slots, engine.run(video.sound(slots.indices, span)))
            if sample.audio is not None:
                sample = replace(
                    sample, ends=np.array([float(index.timeline.end_of(n)) for n in slots.indices.tolist()])
                )
            yield sample
        else:
            given = slice(0, int(new[0]) if done else 0)
            if not np.array_equal(video.index.packet_of[given], index.packet_of[given]):
                raise VideoError(
                    Reason.DAMAGED, "decoding showed that the windows so far were numbered wrongly"
                )
