"""Streams a video in blocks of frames, each holding several overlapping windows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from sureframe.decode.plan import mended
from sureframe.engine.engine import Engine, Sample
from sureframe.engine.open_video import Circumstances, Trial
from sureframe.engine.window_buffer import Supply
from sureframe.errors import Reason, VideoError
from sureframe.index.frame_index import LOST
from sureframe.picture.output import Form
from sureframe.sampling.paced import Window
from sureframe.sampling.request import Order
from sureframe.sampling.slots import Slots
from sureframe.storage.sources import SourceLike
from sureframe.worker.session import Streak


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
    """In a block, windows start ``min(step, length)`` frames apart. All but the last hold whole groups."""
    engine.require_backend()
    with engine.trial(source, circumstances, queue=False) as trial:
        if trial.index.info.num_frames < length:
            yield engine.draw(trial, Order(Window(length, at=0.0)))
        else:
            with closing(Supply(engine, trial.index.info, length, step, group, is_copied)) as supply:
                yield from _blocks(engine.settings.form, supply, trial, length, step)


def _blocks(form: Form, supply: Supply, trial: Trial, length: int, step: int) -> Iterator[Sample]:
    done = 0
    while done < (total := (trial.index.info.num_frames - length) // step + 1):
        index = trial.index
        starts = step * np.arange(done, min(total, done + supply.windows()))
        frames = np.unique(starts[:, None] + np.arange(length))
        kept = max(0, length - step) if done else 0
        slots, fresh = mended(index, Slots(frames, np.ones(len(frames), bool))), frames[kept:]
        block, berth = supply.block(kept, len(fresh))
        streak = Streak(fresh[index.state[fresh] != LOST], length, step, (total - 1) * step + length, berth)
        out = block[:, kept:] if form.memory == "CTHW" else block[kept:]
        if trial.paint(slots.indices[kept:], out, streak):
            done += len(starts)
            supply.painted(block, len(fresh))
            yield Sample.of(trial, block, slots)
        else:
            given = slice(0, int(fresh[0]) if done else 0)
            if not np.array_equal(trial.index.packet_of[given], index.packet_of[given]):
                raise VideoError(
                    Reason.DAMAGED, "decoding showed that the windows so far were numbered wrongly"
                )
