"""Streams a video in blocks of frames, each holding several overlapping windows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from sureframe.decode.plan import replace_lost
from sureframe.engine.engine import Engine, Sample
from sureframe.engine.open_video import CallOptions, OpenVideo
from sureframe.engine.window_buffer import WindowBuffer
from sureframe.errors import Reason, VideoError
from sureframe.index.frame_index import LOST
from sureframe.picture.output import OutputSpec
from sureframe.sampling.paced import Window
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.slots import Slots
from sureframe.storage.sources import SourceLike
from sureframe.worker.session import WindowBlock


def blocks(
    engine: Engine,
    source: SourceLike,
    length: int,
    step: int,
    group: int,
    call_options: CallOptions,
    *,
    is_copied: bool,
) -> Iterator[Sample]:
    """In a block, windows start ``min(step, length)`` frames apart. All but the last hold whole groups."""
    engine.require_backend()
    with engine.video(source, call_options, queue=False) as video:
        if video.index.info.num_frames < length:
            yield engine.draw(video, SampleRequest(Window(length, at=0.0)))
        else:
            with closing(WindowBuffer(engine, video.index.info, length, step, group, is_copied)) as buffer:
                yield from _blocks(engine.settings.output_spec, buffer, video, length, step)


def _blocks(
    output_spec: OutputSpec, buffer: WindowBuffer, video: OpenVideo, length: int, step: int
) -> Iterator[Sample]:
    done = 0
    while done < (total := (video.index.info.num_frames - length) // step + 1):
        index = video.index
        starts = step * np.arange(done, min(total, done + buffer.windows()))
        frames = np.unique(starts[:, None] + np.arange(length))
        kept = max(0, length - step) if done else 0
        slots, fresh = replace_lost(index, Slots(frames, np.ones(len(frames), bool))), frames[kept:]
        block, ring_offset = buffer.block(kept, len(fresh))
        window_block = WindowBlock(
            fresh[index.state[fresh] != LOST], length, step, (total - 1) * step + length, ring_offset
        )
        out = block[:, kept:] if output_spec.memory == "CTHW" else block[kept:]
        if video.decode_into(slots.indices[kept:], out, window_block):
            done += len(starts)
            buffer.filled(block, len(fresh))
            yield Sample.of(video, block, slots)
        else:
            given = slice(0, int(fresh[0]) if done else 0)
            if not np.array_equal(video.index.packet_of[given], index.packet_of[given]):
                raise VideoError(
                    Reason.DAMAGED, "decoding showed that the windows so far were numbered wrongly"
                )
