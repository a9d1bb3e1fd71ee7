"""The options that an output of ``prepare`` was made under, as its record stores them."""

from __future__ import annotations

from dataclasses import dataclass

from sureframe.audio.options import Audio
from sureframe.info import VideoInfo
from sureframe.jobs.encoding import EncodeOptions
from sureframe.jobs.store import Record


@dataclass(frozen=True)
class Recipe:
    encoding: EncodeOptions
    stream: int | None
    on_damage: str

    def fields(self) -> Record:
        """The record's ``recipe`` and ``picture``."""
        encoding = self.encoding
        resize = encoding.resize
        values: list[object] = [resize.size, encoding.fps, encoding.gop, encoding.crf]
        if isinstance(encoding.audio, Audio):
            values.append(f"audio {encoding.audio.rate}x{encoding.audio.channels}")
        elif encoding.audio:
            values.append("audio own")
        values += [self.stream, self.on_damage]
        picture = {
            "crop": None if resize.crop is None else list(resize.crop),
            "fit": resize.fit,
            "antialias": resize.antialias,
            "interpolation": "bicubic" if resize.bicubic else "bilinear",
            "square_pixels": resize.square_pixels,
            "deinterlace": resize.deinterlace,
            "hdr": "tonemap" if resize.tonemap else "keep",
        }
        return {"recipe": [str(value) for value in values], "picture": picture}

    def made(self, record: Record) -> bool:
        return all(record.get(name) == value for name, value in self.fields().items())

    def may_equal_earlier_release(self, record: Record) -> bool:
        """A record with no ``picture`` is from a release that scaled in one way only, whatever it was asked."""
        if "picture" in record or record.get("recipe") != self.fields()["recipe"]:
            return False
        resize = self.encoding.resize
        return resize.crop is None and resize.antialias and not resize.bicubic and resize.square_pixels

    def equals_earlier_release(self, source: VideoInfo) -> bool:
        """Those releases kept HDR, blended fields, and stretched frames of another shape."""
        if source.hdr and self.encoding.resize.tonemap:
            return False
        return not source.interlaced and not source.variable_size
