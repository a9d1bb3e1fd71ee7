"""Encodes a picture for people to look at."""

from __future__ import annotations

from fractions import Fraction
from typing import Literal

import av

from sureframe.media.picture.convert import Pixels


def encode_image(picture: Pixels, kind: Literal["png", "mjpeg"]) -> bytes:
    encoder = av.CodecContext.create(kind, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width = picture.shape[:2]
    encoder.pix_fmt = "rgb24" if kind == "png" else "yuvj444p"
    encoder.time_base = Fraction(1)
    encoder.qmin = encoder.qmax = 5
    encoder.thread_count = 1
    encoder.sample_aspect_ratio = Fraction(1)
    frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(format=encoder.pix_fmt, threads=1)
    return b"".join(bytes(packet) for packet in [*encoder.encode(frame), *encoder.encode(None)])
