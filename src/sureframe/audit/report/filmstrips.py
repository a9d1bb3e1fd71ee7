"""A strip of frames from a file, and where in it any damage lies."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from sureframe.audit.report.clips import ListedClip
from sureframe.audit.report.sheets import contact_sheet
from sureframe.audit.store import Record
from sureframe.errors import SureframeError
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.encoding import encode_image
from sureframe.options.settings import make_settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.listed import Indices
from sureframe.sampling.request import SampleRequest, Segment
from sureframe.sampling.uniform import Uniform
from sureframe.storage.sources import is_reopenable

_SLOTS = 8
_SLOTS_OF_A_CLIP = 4
_MARKS = 200

Strip = Record
"""An ``image`` URL with ``marks`` in percent of the video's length, or else an ``error``."""


def filmstrips(degraded: Sequence[str], clips: Sequence[ListedClip]) -> dict[str | ListedClip, Strip]:
    """A degraded file is decoded in full, to find its damage. A clip gets a shorter strip, from its own span."""
    settings = make_settings(
        size=(72, 112), fit="pad", layout="THWC", backends=("pyav",), retries=0, images=True
    )
    engine = Engine(settings)

    def one(item: str | ListedClip, options: CallOptions) -> Stages[tuple[str | ListedClip, Strip]]:
        source = item if isinstance(item, str) else item.source
        if not is_reopenable(source):
            return item, {"error": "it was given as bytes, a file object or a signed URL"}
        try:
            with engine.open(source, replace(options, audit=isinstance(item, str))) as video:
                index = yield from video.build_index()
                sample = yield from video.sample(_request(item, index))
        except SureframeError as error:
            return item, {"error": error.message}
        image = encode_image(
            contact_sheet(sample.pixels, sample.indices, sample.mask, len(sample.mask)), "mjpeg"
        )
        return item, {
            "image": f"data:image/jpeg;base64,{base64.b64encode(image).decode()}",
            "marks": _marks(video.index),
        }

    items: list[str | ListedClip] = [*degraded, *dict.fromkeys(clips)]
    with closing(engine):
        return dict(engine.map(one, items))


def _request(item: str | ListedClip, index: FrameIndex) -> SampleRequest:
    if isinstance(item, str):
        return SampleRequest(Indices(_frames_to_show(index)))
    return SampleRequest(Uniform(_SLOTS_OF_A_CLIP), segment=Segment(item.start, item.end))


def _frames_to_show(index: FrameIndex) -> list[int]:
    """Evenly spread frames, with the first damaged frame among them."""
    frames = np.linspace(0, index.info.num_frames - 1, _SLOTS, dtype=np.int64)
    for damaged in np.flatnonzero(index.state)[:1]:
        frames[np.abs(frames - damaged).argmin()] = damaged
    return [int(frame) for frame in frames]


def _marks(index: FrameIndex) -> list[Record]:
    info = index.info
    length = float(info.num_frames)
    if info.truncated:
        claimed = info.header_num_frames or (info.header_duration or 0) * info.fps
        length = max(claimed, 1.03 * length)
    hit = np.zeros(_MARKS + 2, np.int8)
    for edge in (0.001, 0.999):
        hit[1 + ((np.flatnonzero(index.state) + edge) * _MARKS / length).astype(np.int64)] = 1
    centres = ((np.arange(_MARKS) + 0.5) * length / _MARKS).astype(np.int64)
    hit[1:-1] |= (centres < info.num_frames) & (index.state[np.minimum(centres, info.num_frames - 1)] > 0)
    spans = np.flatnonzero(np.diff(hit)).reshape(-1, 2) * 100 / _MARKS
    marks = [{"kind": "damaged", "start": start, "end": end} for start, end in spans.tolist()]
    return (
        marks
        + [{"kind": "cut", "start": round(100 * info.num_frames / length, 1), "end": 100}] * info.truncated
    )
