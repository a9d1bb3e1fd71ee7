"""Describes a clip in the form that Hugging Face's video processors take."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from sureframe.info import VideoInfo

_CLOCK = 1000
"""The rate at which a video of variable rate is described."""


def video_metadata(info: VideoInfo, indices: torch.Tensor, timestamps: torch.Tensor) -> dict[str, Any]:
    """The keys are the fields of transformers' ``VideoMetadata``, which takes a frame's time to be index / fps."""
    if indices.ndim != 1:
        raise ValueError("video_metadata() describes one run of frames, and a clip of Views has several")
    frames = indices.cpu().numpy()
    times = timestamps.cpu().numpy()
    # A slot of zeros has no time, so it takes that of the nearest frame before it, or else of the first one.
    is_shown = frames >= 0
    slots = np.maximum.accumulate(np.where(is_shown, np.arange(len(frames)), is_shown.argmax()))
    frames = frames[slots].clip(min=0)
    times = times[slots].clip(min=0)

    fps = info.fps
    total = info.num_frames
    if info.variable_rate or np.abs(frames / fps - times).max() > 1 / _CLOCK:
        fps = float(_CLOCK)
        frames = np.rint(times * _CLOCK).astype(np.int64)
        total = max(round(info.duration * _CLOCK), int(frames.max()) + 1)
    return {
        "total_num_frames": total,
        "fps": fps,
        "width": info.width,
        "height": info.height,
        "duration": info.duration,
        "video_backend": "sureframe",
        "frames_indices": frames.tolist(),
    }
