"""Exact, uniformly sampled frames from flaky, mixed video datasets.

A *source* is a path, an fsspec URL, a binary file object (even a member of a streamed tar), or a file's bytes: any
buffer, a 1-D uint8 array or tensor, or Hugging Face's ``{"bytes", "path"}``.

A sampler or a ``size`` may be a function of ``(info)``, ``(info, row)`` or ``(info, row, rng)``. Outside a dataset,
``row`` is empty and ``rng`` is a fresh NumPy generator.

No option is ignored. A call raises TypeError for one that it doesn't take, and ValueError for a bad value or for one
that another option leaves nothing to do.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sureframe.errors import (
    BackendError,
    FailureBudgetExceeded,
    Reason,
    StorageError,
    SureframeError,
    VideoError,
)
from sureframe.info import VideoInfo
from sureframe.media.audio.options import Audio
from sureframe.media.picture.budget import PixelBudget
from sureframe.media.picture.random_crops import RandomCrop, RandomResizedCrop
from sureframe.sampling.at_fps import AtFps
from sureframe.sampling.listed import Fractions, Timestamps
from sureframe.sampling.uniform import Uniform
from sureframe.sampling.views import Views
from sureframe.sampling.window import Window
from sureframe.storage.frame_folder import FrameFolder
from sureframe.storage.named import Named
from sureframe.version import __version__
from sureframe.worker.frame_cache.options import FrameCache

if TYPE_CHECKING:
    from sureframe import compat as compat
    from sureframe.api.decoder import Decoder
    from sureframe.api.results import Batch, Clip
    from sureframe.api.shortcuts import probe, sample
    from sureframe.api.video_reader import VideoReader
    from sureframe.audit.frame_sampler import FrameSampler
    from sureframe.audit.prepare.job import prepare
    from sureframe.audit.report.api import report
    from sureframe.audit.scan.job import scan
    from sureframe.backends.protocol import Backend
    from sureframe.datasets.buckets.sampler import BucketSampler
    from sureframe.datasets.dataset import VideoDataset
    from sureframe.datasets.loader import VideoLoader
    from sureframe.datasets.streams.stream import VideoStream
    from sureframe.ledger.ledger import Quarantine

# These names are loaded on first use, so that importing sureframe loads neither torch nor FFmpeg.
_MODULES = {
    "Backend": "backends.protocol",
    "Batch": "api.results",
    "BucketSampler": "datasets.buckets.sampler",
    "Clip": "api.results",
    "Decoder": "api.decoder",
    "FrameSampler": "audit.frame_sampler",
    "Quarantine": "ledger.ledger",
    "VideoDataset": "datasets.dataset",
    "VideoLoader": "datasets.loader",
    "VideoReader": "api.video_reader",
    "VideoStream": "datasets.streams.stream",
    "prepare": "audit.prepare.job",
    "probe": "api.shortcuts",
    "report": "audit.report.api",
    "sample": "api.shortcuts",
    "scan": "audit.scan.job",
}

__all__ = [
    "AtFps",
    "Audio",
    "Backend",
    "BackendError",
    "Batch",
    "BucketSampler",
    "Clip",
    "Decoder",
    "FailureBudgetExceeded",
    "Fractions",
    "FrameCache",
    "FrameFolder",
    "FrameSampler",
    "Named",
    "PixelBudget",
    "Quarantine",
    "RandomCrop",
    "RandomResizedCrop",
    "Reason",
    "StorageError",
    "SureframeError",
    "Timestamps",
    "Uniform",
    "VideoDataset",
    "VideoError",
    "VideoInfo",
    "VideoLoader",
    "VideoReader",
    "VideoStream",
    "Views",
    "Window",
    "__version__",
    "prepare",
    "probe",
    "report",
    "sample",
    "scan",
]


def __getattr__(name: str) -> Any:
    if name == "compat":
        return importlib.import_module("sureframe.compat")
    if name not in _MODULES:
        raise AttributeError(f"module 'sureframe' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"sureframe.{_MODULES[name]}"), name))


def __dir__() -> list[str]:
    return __all__
