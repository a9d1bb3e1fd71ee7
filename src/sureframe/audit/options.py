"""The options of ``Decoder`` that ``scan`` and ``prepare`` take. They refuse the rest, which would do nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from sureframe.backends.protocol import Backend
from sureframe.media.audio.options import Audio
from sureframe.media.picture.geometry import Fit
from sureframe.options.keywords import ConversionOptions, GpuOptions, ProbeOptions, ReadingOptions


class ViewOptions(TypedDict, total=False):
    """What a scan samples of each file."""

    size: int | Sequence[int]
    crop: int | Sequence[int] | None
    fit: Fit
    audio: int | Audio | None
    max_output_bytes: int


class ScanOptions(ReadingOptions, ViewOptions, GpuOptions, total=False):
    backends: Sequence[str | Backend] | None


class PrepareOptions(ProbeOptions, ConversionOptions, total=False):
    crop: int | Sequence[int] | None


def names_of(options: type) -> frozenset[str]:
    """The keys of one of the classes above."""
    return frozenset(options.__annotations__)
