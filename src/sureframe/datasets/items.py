"""Makes the part of a dataset's item that comes from its videos, and the zeros that stand in for a bad one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from sureframe.api.batch_buffer import crops_of, is_unaffordable
from sureframe.api.reader import TensorReader
from sureframe.api.target import Target
from sureframe.datasets.item_audio import ItemAudio
from sureframe.datasets.several import Samples
from sureframe.datasets.transforming import Transform, blank_like, transformed
from sureframe.media.picture.geometry import Size
from sureframe.reading.sample import Sample
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.request import shape_of
from sureframe.sampling.slots import Sampler

Item: TypeAlias = dict[str, Any]

_ASSUMED_SIDE = 512


@dataclass(frozen=True)
class Items:
    reader: TensorReader
    sampler: Sampler | UserFunction
    transform: Transform | None
    videos: tuple[str, ...] = ()
    """The names of a row's videos, if it has several."""

    def clip(self, sample: Sample, target: Target, salt: tuple[int, ...]) -> Item:
        """The ``frames``, ``mask``, ``indices``, ``timestamps``, ``box`` and ``flipped`` of a good item."""
        if not isinstance(sample, Samples):
            return self._clip(sample, target, salt)
        return _transposed({name: self._clip(one, target, salt) for name, one in sample.videos.items()})

    def masked_clip(self, target: Target, example: Item | None) -> Item:
        """The same for a bad row. ``example`` is what ``clip`` gave for a good one."""
        if not self.videos:
            return self._masked_clip(target, example)
        examples = _transposed(example) if example else {}
        return _transposed({name: self._masked_clip(target, examples.get(name)) for name in self.videos})

    def _clip(self, sample: Sample, target: Target, salt: tuple[int, ...]) -> Item:
        clip = self.reader.converter.clip(sample, target)
        boxes, flipped = crops_of([sample])
        return {
            "frames": transformed(self.transform, clip.frames, salt),
            "mask": clip.mask,
            "indices": clip.indices,
            "timestamps": clip.timestamps,
            "box": boxes[0],
            "flipped": flipped[0].tolist() if flipped.ndim == 1 else flipped[0],
        }

    def _masked_clip(self, target: Target, example: Item | None) -> Item:
        if example is None:
            frames = self.blank(target)
            slots = self.blank_slots
            box = torch.full((4,), -1)
            flipped = False
        else:
            frames = blank_like(example["frames"])
            slots = example["indices"].shape
            box = torch.full_like(example["box"], -1)
            flipped = blank_like(example["flipped"])
        return {
            "frames": frames,
            "mask": torch.zeros(slots, dtype=torch.bool),
            "indices": torch.full(slots, -1),
            "timestamps": torch.full(slots, -1, dtype=torch.float64),
            "box": box,
            "flipped": flipped,
        }

    def audio(self, outcome: object, target: Target) -> Item:
        """``audio``, ``audio_length`` and, where it varies, ``audio_rate``, if sound was asked for."""
        settings = self.reader.engine.settings
        wanted = settings.audio
        if wanted is None:
            return {}
        samples = outcome.audio if isinstance(outcome, Sample) else wanted.no_sound()
        draws = len(self.sampler.draws) if isinstance(self.sampler, Sampler) else 0
        if draws and not isinstance(outcome, Sample):
            samples = np.stack([wanted.no_sound()] * draws)
        audio = torch.from_numpy(samples).to(target.device).as_subclass(ItemAudio)
        audio.options = wanted
        audio.max_output_bytes = settings.max_output_bytes
        found = {"audio": audio, "audio_length": audio.shape[-1]}
        if isinstance(outcome, Sample) and outcome.views:
            found["audio_length"] = torch.tensor(outcome.audio_length)
        elif draws:
            found["audio_length"] = torch.zeros(draws, dtype=torch.int64)
        if wanted.rate is None:
            found["audio_rate"] = getattr(outcome, "audio_rate", None) or 0
        return found

    @property
    def has_fixed_shape(self) -> bool:
        """Whether every clip has one shape, whatever the transform does."""
        output = self.reader.engine.settings.output
        return shape_of(self.sampler) is not None and output.resize.fixed_size is not None

    @property
    def blank_slots(self) -> tuple[int, ...]:
        slots = shape_of(self.sampler) or (1,)
        if is_unaffordable(self.reader.engine.settings.output, slots):
            return (0,)
        return slots

    def blank(self, target: Target, aspect: Size = (1, 1)) -> Any:
        """Zeros in the shape of good frames, for when there are none to copy. ``aspect`` is assumed of the video."""
        output = self.reader.engine.settings.output
        size = output.resize.fixed_size
        if size is None:
            side = output.resize.size if isinstance(output.resize.size, int) else _ASSUMED_SIDE
            size = (side * aspect[0], side * aspect[1])
        pixels = output.zeros(self.blank_slots, size)
        frames = self.reader.converter.frames(pixels, np.full(self.blank_slots, -1), target, {})
        if self.transform is None:
            return frames
        return blank_like(transformed(self.transform, frames, (0,)))

    def require_fixed_shape(self) -> None:
        fix = self._fix_for_shape()
        if fix is not None:
            raise ValueError(
                f"masking a failed row needs a fixed output shape, and there is none: {fix}. "
                "To do without masking, set on_error='replace' or 'raise', or give a loader collate='list'"
            )

    def _fix_for_shape(self) -> str | None:
        slots = shape_of(self.sampler)
        if slots is None:
            return "use a sampler of fixed length, such as AtFps with max_frames="
        if is_unaffordable(self.reader.engine.settings.output, slots):
            return "ask for fewer frames, since that many would not fit in memory"
        if self.has_fixed_shape:
            return None
        cpu = Target(torch.device("cpu"))
        wide, tall = (blank_like(self.blank(cpu, aspect), _shape) for aspect in ((1, 2), (2, 1)))
        if repr(wide) == repr(tall):
            return None
        return "set crop= or size=(height, width), or crop in the transform"


def _transposed(nested: dict[str, Item]) -> dict[str, Item]:
    inner_keys = next(iter(nested.values()))
    return {inner: {outer: values[inner] for outer, values in nested.items()} for inner in inner_keys}


def _shape(tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tensor.shape)
