"""The options that an output of ``prepare`` was made under, as its record stores them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sureframe.audit.prepare.encoding import EncodeOptions
from sureframe.audit.prepare.output_record import OutputRecord
from sureframe.info import VideoInfo
from sureframe.media.audio.options import Audio


@dataclass(frozen=True)
class Recipe:
    encoding: EncodeOptions
    stream: int | None
    on_damage: str

    @property
    def words(self) -> list[str]:
        """A record's ``recipe``."""
        encoding = self.encoding
        values: list[object] = [encoding.resize.size, encoding.fps, encoding.gop, encoding.crf]
        if encoding.audio is not None:
            values.append(_audio_words(encoding.audio))
        if encoding.fast_read:
            values.append("fast read")
        values += [self.stream, self.on_damage]
        return [str(value) for value in values]

    @property
    def picture(self) -> dict[str, Any]:
        resize = self.encoding.resize
        crop = None
        if resize.crop is not None:
            crop = list(resize.crop)
        hdr = "tonemap" if resize.tonemap else "keep"
        return {
            "crop": crop,
            "fit": resize.fit,
            "antialias": resize.antialias,
            "interpolation": resize.interpolation,
            "square_pixels": resize.square_pixels,
            "deinterlace": resize.deinterlace,
            "hdr": hdr,
        }

    def made(self, record: OutputRecord) -> bool:
        return (record.recipe, record.picture) == (self.words, self.picture)

    def may_equal_earlier_release(self, record: OutputRecord) -> bool:
        """A record with no ``picture`` is from a release that scaled in one way only, whatever it was asked."""
        if record.picture is not None or record.recipe != self.words:
            return False
        resize = self.encoding.resize
        return (
            resize.crop is None
            and resize.antialias
            and resize.interpolation == "bilinear"
            and resize.square_pixels
        )

    def equals_earlier_release(self, source: VideoInfo) -> bool:
        """Those releases kept HDR, blended fields, and stretched frames of another shape."""
        if source.hdr and self.encoding.resize.tonemap:
            return False
        return not source.interlaced and not source.variable_size


def _audio_words(audio: Audio) -> str:
    words = f"audio {audio.rate}x{audio.channels}"
    if audio.rate is None and audio.channels is None:
        words = "audio own"
    if audio.track is not None:
        words += f" track {audio.track}"
    return words
