"""Streams a video in blocks of frames, each holding several overlapping windows."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from sureframe.decoding.engine import Engine, Sample
from sureframe.decoding.session import Streak
from sureframe.decoding.trial import Circumstances, Trial
from sureframe.errors import Reason, VideoError
from sureframe.media.index import LOST
from sureframe.media.plan import mended
from sureframe.media.sources import SourceLike
from sureframe.sampling.paced import Window
from sureframe.sampling.request import Order
from sureframe.sampling.slots import Slots, Unfit

_BLOCK_BYTES = 24 << 20
_MOST_NEW_FRAMES = 64


def blocks(
    engine: Engine, source: SourceLike, length: int, step: int, group: int, circumstances: Circumstances
) -> Iterator[Sample]:
    """In a block, windows start ``min(step, length)`` frames apart. All but the last hold whole groups."""
    engine.require_backend()
    with engine.trial(source, circumstances, queue=False) as trial:
        if trial.index.info.num_frames < length:
            yield engine.draw(trial, Order(Window(length, at=0.0)))
        else:
            yield from _blocks(engine, trial, length, step, group)


def _blocks(engine: Engine, trial: Trial, length: int, step: int, group: int) -> Iterator[Sample]:
    form, pitch = engine.settings.form, min(step, length)
    size, overlap = form.look.output(trial.index.info), length - pitch
    # The overlap is copied from block to block, so a block is made long enough for that to be a small part.
    frame_bytes = 3 * math.prod(size) * engine.settings.item_size
    new = max(3 * overlap, min(_MOST_NEW_FRAMES, _BLOCK_BYTES // frame_bytes))
    room = (engine.room(trial.index.info) - overlap) // (pitch * group)
    if room < 1:
        raise Unfit(Reason.TOO_LARGE, "the windows are over max_output_bytes; ask for fewer frames")
    per_block = group * max(1, min(room, new // (pitch * group)))
    done, previous = 0, None
    while done < (total := (trial.index.info.num_frames - length) // step + 1):
        index = trial.index
        starts = step * np.arange(done, min(total, done + per_block))
        frames = np.unique(starts[:, None] + np.arange(length))
        kept = overlap if previous is not None else 0
        slots, fresh = mended(index, Slots(frames, np.ones(len(frames), bool))), frames[kept:]
        pixels = np.empty(form.shape(frames.shape, size), np.uint8)
        # In CTHW, the frames after the overlap aren't one stretch of memory.
        is_direct = form.memory != "CTHW" or not kept
        out = pixels[kept:] if is_direct else np.empty(form.shape(fresh.shape, size), np.uint8)
        streak = Streak(fresh[index.state[fresh] != LOST], length, step, (total - 1) * step + length)
        if not trial.paint(slots.indices[kept:], out, streak):
            given = slice(0, int(fresh[0]) if done else 0)
            if not np.array_equal(trial.index.packet_of[given], index.packet_of[given]):
                raise VideoError(
                    Reason.DAMAGED, "decoding showed that the windows so far were numbered wrongly"
                )
            continue
        if not is_direct:
            form.view(pixels)[kept:] = form.view(out)
        if previous is not None and kept:
            form.view(pixels)[:kept] = form.view(previous)[-kept:]
        done, previous = done + len(starts), pixels
        yield Sample.of(trial, pixels, slots)
