"""A ``VideoReader`` as both stand-ins use it: with plain pixels, their errors, and no mask."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, SupportsIndex

import torch

from sureframe.api.video_reader import VideoReader, apply, change_options, keep_file, note_unmasked
from sureframe.compat.header import read_header
from sureframe.compat.installing import options_for
from sureframe.errors import Reason, SureframeError
from sureframe.media.picture.geometry import Library

NO_STREAM = (Reason.NO_VIDEO_STREAM, Reason.UNSUPPORTED_CODEC)
"""For these, FFmpeg opens the file and then finds nothing to decode. Both libraries raise another kind of error."""


@contextmanager
def raising(kind: Callable[[str], Exception]) -> Iterator[None]:
    try:
        yield
    except SureframeError as error:
        raise kind(str(error)) from error


class Frames:
    def __init__(
        self, library: Library, source: Any, read_error: type[Exception], device: torch.device, **options: Any
    ) -> None:
        given: dict[str, Any] = {**options_for.get(library, {}), **options}
        if device.type == "cpu":
            # A program that asks those libraries for the CPU expects its pixels, and no CUDA context.
            given["backends"] = ["pyav"]
        self.reader = VideoReader(source, device=device, square_pixels=False, hdr="keep", **given)
        # They stretch the frames of a stream whose size changes.
        change_options(self.reader, {"fit": "stretch"}, imitates=library)
        # Programs delete a temporary file as soon as it is open, since those libraries hold its descriptor.
        keep_file(self.reader)
        self._read_error = read_error

    def one(self, number: SupportsIndex) -> torch.Tensor:
        with raising(self._read_error):
            return self.reader[operator.index(number)]

    def several(self, numbers: Sequence[int]) -> torch.Tensor:
        with raising(self._read_error):
            clip = self.reader[numbers]
        note_unmasked(self.reader, [number % len(self.reader) for number in numbers])
        return clip.frames

    def header(self) -> dict[str, Any]:
        with raising(self._read_error):
            return apply(self.reader, read_header)
