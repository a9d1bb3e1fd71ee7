"""Compares an accelerated backend's frames with the CPU's."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from sureframe.backends import testclip
from sureframe.backends.pictures import Picture, stored_size, to_rgb
from sureframe.backends.spec import Device
from sureframe.errors import BackendError, DeviceError, Reason
from sureframe.info import VideoInfo
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.decode.plan import plan
from sureframe.media.decode.video import Video
from sureframe.media.picture.geometry import ResizeSpec, place
from sureframe.storage.heartbeat import Heartbeat

_SIDE = 128
_CELL = 8
# The limits are in levels of 255. They apply to means over cells, which even out the decoders' chroma filters.
_MEAN_LIMIT = 6
_CELL_LIMIT = 40
_TEST_CELL_LIMIT = 14
"""The test clips are flat, so a tighter limit holds, which also catches the wrong colour matrix."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class LoneMismatch(BackendError):
    """One file's frame differs from the CPU's, though the self-test still passes. The file may be damaged."""


class MissedDamage(DeviceError):
    """The backend gave a frame that the CPU finds damaged."""


def self_test(device: Device, traits: testclip.Traits, heartbeat: Heartbeat) -> None:
    """Raise BackendError unless the backend gets a numbered clip right."""
    codec = traits.format
    if traits.codec not in testclip.CODECS:
        raise BackendError(Reason.UNSUPPORTED_CODEC, f"there is no test clip to prove it on {codec}")
    with closing(testclip.open_clip(traits, heartbeat)) as video:
        info = video.index.info
        runs = plan(video.index, testclip.WANTED)
        expected = {number: _thumbnail(frame, info) for number, frame in video.frames(runs)}
        found = [(number, _thumbnail(picture, info)) for number, picture in device.decode(video, runs)]
    if [number for number, _ in found] != list(expected):
        raise BackendError(Reason.MISMATCH, f"it returned other frames than asked of the {codec} test clip")
    for number, thumbnail in found:
        _require_alike(
            thumbnail, expected[number], f"frame {number} of the {codec} test clip", _TEST_CELL_LIMIT
        )


def time_one_frame(device: Device, traits: testclip.Traits, heartbeat: Heartbeat) -> float:
    """Seconds for the first frame of the test clip, which is about the least that any sample will cost."""
    # One timing that the machine disturbed would keep small reads from a GPU for good.
    tries = 1 if device.gpu is None else 3
    timings = []
    with closing(testclip.open_clip(traits, heartbeat)) as video:
        for _ in range(tries):
            started = time.perf_counter()
            list(device.decode(video, plan(video.index, [0])))
            timings.append(time.perf_counter() - started)
    return min(timings)


def spot_check(device: Device, traits: testclip.Traits, video: Video, number: int, picture: Picture) -> None:
    """Raise BackendError unless the picture is the CPU's. After a mismatch, the self-test says what to blame."""
    try:
        _require_same_frame(video, number, picture)
    except IndexUnreliable:
        # The damage may lie only in a neighbour of the frame, which the backend never decoded.
        if fails_on_cpu(video, [number]):
            message = f"it passed damage that the CPU notices in frame {number} of a file"
            raise MissedDamage(Reason.DAMAGED, message) from None
        raise DeviceError(Reason.DAMAGED, f"the CPU found damage beside frame {number}") from None
    except BackendError as error:
        self_test(device, traits, video.content.heartbeat)
        raise LoneMismatch(error.reason, error.message) from None


def fails_on_cpu(video: Video, numbers: Iterable[int]) -> bool:
    try:
        list(video.frames(plan(video.index, numbers)))
    except IndexUnreliable:
        return True
    return False


def _require_same_frame(video: Video, number: int, picture: Picture) -> None:
    """The picture must be like the CPU's frame, and more like it than like its neighbours."""
    info = video.index.info
    found = _thumbnail(picture, info)
    nearby = range(max(0, number - 1), min(info.num_frames, number + 2))
    expected = {near: _thumbnail(frame, info) for near, frame in video.frames(plan(video.index, nearby))}
    _require_alike(found, expected[number], f"frame {number}", _CELL_LIMIT)
    # In slow footage the next frame is within the limits too, but the right one is the closest.
    spread = {
        near: float(np.tensordot(_LUMA, found - thumbnail, 1).std()) for near, thumbnail in expected.items()
    }
    closest = min(spread, key=spread.__getitem__)
    if spread[closest] < min(0.6 * spread[number], spread[number] - 0.5):
        raise BackendError(Reason.MISMATCH, f"asked for frame {number}, it gave what looks like {closest}")


def _thumbnail(picture: Picture, info: VideoInfo) -> NDArray[np.float32]:
    height, width = (min(_SIDE, max(_CELL, side // _CELL * _CELL)) for side in (info.height, info.width))
    out = np.empty((3, height, width), np.uint8)
    to_rgb(picture, place(stored_size(picture), info, ResizeSpec((height, width), fit="stretch")), True, out)
    return out.astype(np.float32)


def _require_alike(
    found: NDArray[np.float32], expected: NDArray[np.float32], what: str, cell_limit: int
) -> None:
    _, height, width = found.shape
    cells = np.abs((found - expected).reshape(3, height // _CELL, _CELL, width // _CELL, _CELL).mean((2, 4)))
    if cells.mean() > _MEAN_LIMIT or cells.max() > cell_limit:
        message = (
            f"{what} differs from the CPU's by {cells.mean():.0f} levels, and {cells.max():.0f} in places"
        )
        raise BackendError(Reason.MISMATCH, message)
