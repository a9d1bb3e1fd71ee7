"""Converts what a backend yields, which is a PyAV frame or a tensor, to output pixels."""

from __future__ import annotations

import av

from sureframe.backends.protocol import Picture
from sureframe.picture import convert as frames
from sureframe.picture.convert import Pixels
from sureframe.picture.geometry import Placement, Size


def to_rgb(picture: Picture, placement: Placement, antialias: bool, out: Pixels) -> None:
    if isinstance(picture, av.VideoFrame):
        frames.to_rgb(picture, placement, antialias, out)
    else:
        from sureframe.picture import tensors

        tensors.to_rgb(picture, placement, antialias, out)


def stored_size(picture: Picture) -> Size:
    if isinstance(picture, av.VideoFrame):
        return picture.height, picture.width
    return picture.shape[0], picture.shape[1]
