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


class _CommonOptions(TypedDict, total=False):
    crop: CropOption
    fit: Fit
    antialias: bool
    interpolation: Interpolation
    square_pixels: bool
    deinterlace: bool
    hdr: Hdr
    layout: Layout
    short: Short
    backends: Sequence[str | Backend] | None
    schedule: Schedule | None
    gpu_sessions: int | None
    gpu_memory: int | None
    trust_gpu: bool
    isolate: bool
    workers: int | None
    timeout: float
    retries: int
    on_damage: OnDamage
    tolerance: float
    index_cache: bool | Folder | None
    stream: int | None
    max_pixels: int
    max_frames: int
    max_output_bytes: int
    storage_options: Mapping[str, Any] | None


class ScanOptions(_CommonOptions, total=False):
    """``scan`` has a ``quarantine`` argument of its own."""

    size: SizeOption
    audio: int | Audio | None


class PrepareOptions(_CommonOptions, total=False):
    """``prepare`` has ``size`` and ``audio`` arguments of its own."""

    quarantine: Folder | Quarantine | None


class EngineOptions(ScanOptions, PrepareOptions, total=False):
    """Every option that needs no torch."""

    frame_cache: Folder | FrameCache | None


class TensorOptions(TypedDict, total=False):
    dtype: torch.dtype
    mean: Channels
    std: Channels
    device: str | torch.device


class DecoderOptions(EngineOptions, TensorOptions, total=False):
    """Every option."""
