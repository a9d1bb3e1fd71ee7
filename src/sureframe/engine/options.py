"""The Decoder's options as typed keyword arguments, so that editors can show them on every function that takes them.

``Decoder``'s docstring describes each option. This module imports neither torch nor FFmpeg.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

if TYPE_CHECKING:
    import torch

    from sureframe.audio.options import Audio
    from sureframe.backends.protocol import Backend
    from sureframe.frame_cache.options import FrameCache
    from sureframe.picture.framing import CropOption, SizeOption
    from sureframe.picture.geometry import Fit, Hdr, Interpolation
    from sureframe.picture.output import Layout
    from sureframe.quarantine.ledger import Quarantine
    from sureframe.sampling.slots import Short

Folder: TypeAlias = str | os.PathLike[str]
Channels: TypeAlias = float | Sequence[float] | None
OnDamage = Literal["salvage", "reject"]
Schedule = Literal["fastest", "ordered"]


class ReadingOptions(TypedDict, total=False):
    """Limits, workers and storage: what it takes to open and index a file."""

    isolate: bool
    workers: int | None
    timeout: float
    retries: int
    on_damage: OnDamage
    index_cache: bool | Folder | None
    stream: int | None
    max_pixels: int
    max_frames: int
    storage_options: Mapping[str, Any] | None


class ProbeOptions(ReadingOptions, total=False):
    quarantine: Folder | Quarantine | None


class GpuOptions(TypedDict, total=False):
    schedule: Schedule | None
    gpu_sessions: int | None
    gpu_memory: int | None
    trust_gpu: bool


class EngineOptions(ProbeOptions, GpuOptions, total=False):
    """Every option that needs no torch."""

    size: SizeOption
    crop: CropOption
    fit: Fit
    antialias: bool
    interpolation: Interpolation
    square_pixels: bool
    deinterlace: bool
    hdr: Hdr
    audio: int | Audio | None
    layout: Layout
    short: Short
    tolerance: float
    max_output_bytes: int
    frame_cache: Folder | FrameCache | None
    backends: Sequence[str | Backend] | None


class TensorOptions(TypedDict, total=False):
    dtype: torch.dtype
    mean: Channels
    std: Channels
    device: str | torch.device


class DecoderOptions(EngineOptions, TensorOptions, total=False):
    """Every option."""


def refuse_others(function: str, given: Mapping[str, Any], taken: type) -> None:
    """Raise TypeError for an option that is not a key of ``taken``, since it would do nothing."""
    for name in given:
        if name not in taken.__annotations__:
            allowed = ", ".join(sorted(taken.__annotations__))
            raise TypeError(f"{function}() doesn't take {name}=: its options of Decoder are {allowed}")
