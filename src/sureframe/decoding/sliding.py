"""Streams a video in blocks of frames, each holding several overlapping windows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from sureframe.decoding.engine import Engine, Sample
from sureframe.decoding.ring import Ring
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
    engine: Engine,
    source: SourceLike,
    length: int,
    step: int,
    group: int,
    circumstances: Circumstances,
    *,
    is_copied: bool,
) -> Iterator[Sample]:
    """In a block, windows start ``min(step, length)`` frames apart. All but the last hold whole groups.

    ``is_copied`` says that the caller will copy each block, to another dtype or device.
    """
    engine.require_backend()
    with engine.trial(source, circumstances, queue=False) as trial:
        if trial.index.info.num_frames < length:
            yield engine.draw(trial, Order(Window(length, at=0.0)))
        else:
            yield from _blocks(engine, trial, length, step, group, is_copied)


def _blocks(
    engine: Engine, trial: Trial, length: int, step: int, group: int, is_copied: bool
) -> Iterator[Sample]:
    settings, pitch = engine.settings, min(step, length)
    size, overlap = settings.form.look.output(trial.index.info), length - pitch
    # A copy of a block repeats the overlap, so such blocks are long enough for that to be a small part.
    least = 3 * overlap if is_copied else 0
    new = max(least, min(_MOST_NEW_FRAMES, _BLOCK_BYTES // (3 * math.prod(size) * settings.item_size)))
    room = (engine.room(trial.index.info) - overlap) // (pitch * group)
    if room < 1:
        raise Unfit(Reason.TOO_LARGE, "the windows are over max_output_bytes; ask for fewer frames")
    per_block = group * max(1, min(room, new // (pitch * group)))
    new = per_block * pitch
    # The caller holds one block while the next is made. Going round copies the overlap, so that is kept rare.
    frames = max(2 * (overlap + new) + new, 4 * overlap + new)
    with closing(Ring(settings.form, size, frames, shared=settings.isolate)) as ring:
        yield from _filled(ring, trial, length, step, per_block)


def _filled(ring: Ring, trial: Trial, length: int, step: int, per_block: int) -> Iterator[Sample]:
    done = 0
    while done < (total := (trial.index.info.num_frames - length) // step + 1):
        index = trial.index
        starts = step * np.arange(done, min(total, done + per_block))
        frames = np.unique(starts[:, None] + np.arange(length))
        kept = max(0, length - step) if done else 0
        slots, fresh = mended(index, Slots(frames, np.ones(len(frames), bool))), frames[kept:]
        out, berth = ring.place(kept, len(fresh))
        streak = Streak(fresh[index.state[fresh] != LOST], length, step, (total - 1) * step + length, berth)
        if trial.paint(slots.indices[kept:], out, streak):
            done += len(starts)
            yield Sample.of(trial, ring.lend(kept, len(fresh)), slots)
        else:
            given = slice(0, int(fresh[0]) if done else 0)
            if not np.array_equal(trial.index.packet_of[given], index.packet_of[given]):
                raise VideoError(
                    Reason.DAMAGED, "decoding showed that the windows so far were numbered wrongly"
                )
