"""Turns a worker's pixels into the tensor that the caller asked for: device, dtype, normalisation and layout."""

# ruff: noqa: RUF009 (``option`` returns a dataclass field, and not a default that is shared.)

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sureframe.api import audio
from sureframe.api.batch_buffer import Outcome
from sureframe.api.filmstrip import FrameFormat
from sureframe.api.results import Batch, Clip
from sureframe.api.target import OnGpu, Target, full_scale
from sureframe.backends.cuda import process, torch_cuda
from sureframe.errors import BackendError, Reason
from sureframe.events import emit
from sureframe.faults import FAULTS
from sureframe.media.audio.options import Audio
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.normalisation import Normalisation
from sureframe.media.picture.output import Layout, axes
from sureframe.options.groups import ENGINE_GROUPS, OptionGroup, choice, option
from sureframe.options.keywords import Channels
from sureframe.reading.sample import Sample
from sureframe.sampling.timeline import Ints

_INTEGERS = (torch.uint8, torch.uint16)
_DTYPES = (*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, kw_only=True)
class TensorGroup(OptionGroup):
    """Tensors.

    Options:
        dtype: ``torch.uint8``, ``torch.uint16``, or a float type for values from 0 to 1. All but the first keep a
            source's bits beyond 8.
        mean: Subtracted from float frames: one number, or three for red, green and blue. An integer ``dtype`` refuses
            it, and ``std`` too.
        std: Divides float frames, after ``mean``.
        device: Where frames land, whichever backend decoded them.
    """

    dtype: torch.dtype = option(torch.uint8, choice(*_DTYPES))
    mean: Channels = None
    std: Channels = None
    device: torch.device = option("cpu", lambda _, value: _device(value))


ALL_GROUPS = (*ENGINE_GROUPS, TensorGroup)


class TensorConverter:
    def __init__(self, memory: Layout, layout: Layout, tensors: TensorGroup, channels: int = 3) -> None:
        if tensors.dtype in _INTEGERS and (tensors.mean is not None or tensors.std is not None):
            raise ValueError(
                f"mean and std are not allowed with dtype={tensors.dtype}: set dtype=torch.float32"
            )
        self._mean = _channels("mean", tensors.mean, 0.0, channels)
        self._std = _channels("std", tensors.std, 1.0, channels)
        if min(self._std) <= 0:
            raise ValueError(f"std={tensors.std!r} is not allowed: give numbers above 0")
        self.tensors = tensors
        self._memory = memory
        self._layout = layout
        self._dtype = tensors.dtype
        self._device = tensors.device
        self._warned = False

    def target(self) -> Target:
        """Where frames land. Call this in the user's thread, since each thread has its own current GPU."""
        if self._device.type == "cpu":
            return Target(self._device)
        loader = process.loader_worker()
        if loader is not None or process.in_bad_fork():
            if not self._warned and (loader is None or loader.id == 0):
                reason = Reason.CUDA_IN_WORKER
                emit("warning", "frames_stay_on_cpu", reason=str(reason), fix=FAULTS[reason].fix)
            self._warned = True
            return Target(torch.device("cpu"))
        if (device := torch_cuda.device(self._device.index)) is None:
            raise BackendError(Reason.NO_GPU, f"device='{self._device}', but torch finds no such GPU")
        return Target(device, device.index)

    def normalisation(self, target: Target) -> Normalisation | None:
        """How workers make a batch's floats. On a GPU, torch makes them after the smaller pixels are copied there."""
        if self._dtype in _INTEGERS or target.gpu is not None:
            return None
        return Normalisation(str(self._dtype).removeprefix("torch."), self._layout, self._mean, self._std)

    def from_normalised(self, values: Pixels) -> torch.Tensor:
        return torch.from_numpy(values).view(self._dtype)

    def frames(self, pixels: Pixels, indices: Ints, target: Target, on_gpu: OnGpu) -> torch.Tensor:
        """Slots that show no frame are zero, even after normalisation."""
        frames = target.tensor(pixels, on_gpu, axes(self._memory, self._layout, pixels.ndim))
        if self._dtype == frames.dtype:
            return frames
        if self._dtype == torch.uint16:
            return full_scale(frames)
        working = torch.float64 if self._dtype == torch.float64 else torch.float32
        frames = frames.to(working, memory_format=torch.contiguous_format).div_(np.iinfo(pixels.dtype).max)
        if any(self._mean) or set(self._std) != {1}:
            by_slot = frames.permute(axes(self._layout, "TCHW", pixels.ndim))
            mean, std = _on_device((self._mean, self._std), frames.dtype, frames.device)
            by_slot.sub_(mean).div_(std)
            if (indices < 0).any():
                by_slot[torch.from_numpy(indices < 0)] = 0
        return frames.to(self._dtype)

    def clip(self, sample: Sample, target: Target) -> Clip:
        on_gpu: OnGpu = {} if sample.on_gpu is None else {None: sample.on_gpu}
        return Clip(
            frames=self.frames(sample.pixels, sample.indices, target, on_gpu),
            indices=torch.from_numpy(sample.indices),
            timestamps=torch.from_numpy(sample.timestamps),
            mask=torch.from_numpy(sample.mask),
            info=sample.info,
            backend=sample.backend,
            attempts=sample.attempts,
            warnings=sample.warnings,
            box=sample.box,
            flipped=sample.flipped,
            audio=None if sample.audio is None else torch.from_numpy(sample.audio).to(target.device),
            audio_rate=sample.audio_rate,
            _format=FrameFormat(self._layout, self._mean, self._std),
        )

    def with_audio(
        self,
        batch: Batch,
        outcomes: Sequence[Outcome],
        wanted: Audio | None,
        target: Target,
        *,
        stacks: bool = True,
    ) -> Batch:
        if wanted is None or not outcomes:
            return batch
        nothing = wanted.no_sound()
        found = (getattr(outcome, "audio", None) for outcome in outcomes)
        sounds = [torch.from_numpy(nothing if one is None else one) for one in found]
        joined: Any = (
            audio.padded(sounds).to(target.device) if stacks else [one.to(target.device) for one in sounds]
        )
        lengths = np.broadcast_arrays(*(getattr(outcome, "audio_length", 0) for outcome in outcomes))
        audio_lengths = torch.from_numpy(np.array(lengths, np.int64))
        return replace(batch, audio=joined, audio_lengths=audio_lengths, audio_rates=audio.rates(outcomes))


@functools.lru_cache(maxsize=16)
def _on_device(rows: tuple[tuple[float, ...], ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Cached, since a copy to a GPU waits for all the work queued on the trainer's stream."""
    return torch.tensor(rows, dtype=dtype, device=device)[..., None, None]


def _device(value: object) -> torch.device:
    with contextlib.suppress(RuntimeError):
        if isinstance(value, str | torch.device) and torch.device(value).type in ("cpu", "cuda"):
            return torch.device(value)
    raise ValueError(f"device={value!r} is not allowed: give 'cpu', 'cuda' or 'cuda:N'")


def _channels(name: str, value: Any, default: float, count: int) -> tuple[float, ...]:
    plain = value.tolist() if hasattr(value, "tolist") else default if value is None else value
    values = list(plain) if isinstance(plain, Sequence) else [plain]
    if len(values) > 1 and count == 1:
        raise ValueError(f"{name}={value!r} is not allowed with channels='gray': give one number")
    if len(values) not in (1, 3) or not all(isinstance(v, numbers.Real) and math.isfinite(v) for v in values):
        raise ValueError(
            f"{name}={value!r} is not allowed: give one number, or three for red, green and blue"
        )
    return tuple(map(float, values * (count // len(values))))
