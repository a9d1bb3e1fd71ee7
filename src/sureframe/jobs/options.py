"""The options of ``Decoder`` that ``scan`` and ``prepare`` take. They refuse the rest, which would do nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from sureframe.audio.options import Audio
from sureframe.backends.protocol import Backend
from sureframe.engine.options import Folder, OnDamage, Schedule
from sureframe.picture.geometry import Fit, Hdr, Interpolation
from sureframe.quarantine.ledger import Quarantine


class JobOptions(TypedDict, total=False):
    """Limits, workers and storage."""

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


class ViewOptions(TypedDict, total=False):
    """What a scan samples of each file."""

    size: int | Sequence[int]
    crop: int | Sequence[int] | None
    fit: Fit
    audio: int | Audio | None


class GpuOptions(TypedDict, total=False):
    schedule: Schedule | None
    gpu_sessions: int | None
    gpu_memory: int | None
    trust_gpu: bool


class ScanOptions(JobOptions, ViewOptions, GpuOptions, total=False):
    backends: Sequence[str | Backend]
    max_output_bytes: int


class PrepareOptions(JobOptions, total=False):
    crop: int | Sequence[int] | None
    fit: Fit
    antialias: bool
    interpolation: Interpolation
    square_pixels: bool
    deinterlace: bool
    hdr: Hdr
    backends: Sequence[str | Backend]
    quarantine: Folder | Quarantine | None


def names_of(options: type) -> frozenset[str]:
    """The keys of one of the classes above."""
    return frozenset(options.__annotations__)


def refuse_others(function: str, given: Mapping[str, Any], taken: type) -> None:
    for name in given:
        if name not in names_of(taken):
            allowed = ", ".join(sorted(names_of(taken)))
            raise TypeError(f"{function}() doesn't take {name}=: its options of Decoder are {allowed}")
