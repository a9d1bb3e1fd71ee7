"""A backend's pictures, after what comes between decoding and scaling: deinterlacing and the container's cropping."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

import av

from sureframe.backends.pictures import Pictures
from sureframe.backends.spec import Device
from sureframe.errors import BackendError, Reason
from sureframe.media.decode.deinterlace import NEVER_INTERLACED, Frames, deinterlaced
from sureframe.media.decode.plan import Run, plan
from sureframe.media.decode.video import Video
from sureframe.media.picture.cropping import cropped
from sureframe.media.picture.geometry import ResizeSpec


def pictures_for(
    device: Device, video: Video, runs: Sequence[Run], threads: int, resize: ResizeSpec
) -> Pictures:
    index = video.index
    deinterlaces = resize.deinterlace and index.info.codec not in NEVER_INTERLACED
    if not deinterlaces and index.cropping is None:
        return device.decode(video, runs, threads)

    def decode(numbers: list[int]) -> Frames:
        with closing(device.decode(video, plan(index, numbers), threads)) as pictures:
            for number, picture in pictures:
                if not isinstance(picture, av.VideoFrame):
                    raise BackendError(
                        Reason.UNSUPPORTED_FORMAT, "only PyAV frames can be deinterlaced or cropped"
                    )
                yield number, picture

    def finished() -> Pictures:
        numbers = [number for run in runs for number in run.frames]
        with closing(deinterlaced(decode, index, numbers) if deinterlaces else decode(numbers)) as frames:
            yield from ((number, cropped(frame, index.cropping)) for number, frame in frames)

    return finished()
