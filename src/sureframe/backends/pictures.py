"""Converts one picture of any kind that a backend yields to output pixels."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, TypeAlias

import av

from sureframe.errors import BackendError, Reason
from sureframe.media.picture import convert as frames
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import Placement, Size

if TYPE_CHECKING:
    from sureframe.media.picture.tensors import TensorPicture

Picture: TypeAlias = "av.VideoFrame | TensorPicture"
Pictures: TypeAlias = "Generator[tuple[int, Picture], None, None]"
"""What a device yields: each frame with its number."""


def to_rgb(picture: Picture, placement: Placement, antialias: bool, out: Pixels) -> None:
    if isinstance(picture, av.VideoFrame):
        frames.to_rgb(picture, placement, antialias, out)
        return
    if placement.tonemap or out.itemsize > 1 or len(out) == 1:
        raise BackendError(
            Reason.UNSUPPORTED_COLOR,
            "only PyAV frames can be tone-mapped, keep more than 8 bits or give gray",
        )
    from sureframe.media.picture import tensors

    if placement.padded:
        out[:] = 0
    out[:, *placement.target] = tensors.to_rgb([picture], placement, antialias)[0].cpu().numpy()


def stored_size(picture: Picture) -> Size:
    if isinstance(picture, av.VideoFrame):
        return picture.height, picture.width
    return picture.size
