"""A map-style torch Dataset of clips."""

from __future__ import annotations

import operator
import os
import random
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from sureframe import arguments
from sureframe.api.batch_buffer import is_unaffordable
from sureframe.api.decoder import Decoder, reader_of
from sureframe.api.results import each_tensor
from sureframe.api.target import Target
from sureframe.datasets.packed_rows import PackedRows
from sureframe.datasets.shared_integer import SharedInteger
from sureframe.engine.engine import Sample
from sureframe.engine.options import DecoderOptions
from sureframe.forks import Locked
from sureframe.manifests.labels import Classes
from sureframe.manifests.rows import ListFormat, ManifestOptions
from sureframe.picture.geometry import Size
from sureframe.sampling.request import Request, SampleRequest, checked, shape_of
from sureframe.storage.redaction import redact

_random_state = Locked()


class VideoDataset(Dataset[dict[str, Any]]):
    """A map-style torch Dataset of clips, for ``VideoLoader`` or a plain DataLoader.

    An item is a dict of ``frames``, ``label``, ``ok``, ``mask``, ``indices``, ``timestamps``, ``id`` and
    ``source``, which default collation takes.

    Args:
        source: A folder of class folders, a manifest file, or a list of sources or (source, label) pairs.
        sampler: A count, a list of frame numbers, a sampler, or a function from ``VideoInfo`` to one of those.
        root: The folder or URL that paths are relative to. By default, the manifest's folder.
        path: The manifest's column of paths, or a template such as ``"{Class}/{FileName}"``. By default it is
            found by its name.
        label, start, end: Likewise, for the label and for the seconds to which a video is narrowed.
        format: ``"dali"`` or ``"slowfast"``, for a list with three fields in a line.
        classes: The class names in order of id, or a dict from names to ids. By default, the sorted labels.
        transform: A function of a clip's frames. Its random state follows the seed, the epoch and the row.
        seed: Seeds random samplers and the transform.
        on_error: ``"mask"`` gives a bad row ``ok=False`` and zero frames. ``"raise"`` raises its error.
        **decoder_options: Any option of ``Decoder``.

    Raises:
        FileNotFoundError: The folder or manifest doesn't exist.
        ValueError: An argument is not allowed, the manifest is ambiguous, or masking has no fixed shape.

    Example:
        >>> with sureframe.VideoDataset("train.csv", 8, size=128, crop=112) as dataset:
        ...     dataset.classes, dataset[0]["frames"].shape
        (['cat', 'dog'], torch.Size([8, 3, 112, 112]))
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[Any],
        sampler: Request,
        *,
        root: str | os.PathLike[str] | None = None,
        path: str | None = None,
        label: str | None = None,
        start: str | None = None,
        end: str | None = None,
        format: ListFormat | None = None,
        classes: Classes | None = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        seed: int = 0,
        on_error: Literal["mask", "raise"] = "mask",
        **decoder_options: Unpack[DecoderOptions],
    ) -> None:
        arguments.one_of("on_error", on_error, ("mask", "raise"))
        if transform is not None and not callable(transform):
            raise ValueError(f"transform={transform!r} is not allowed: give a function of the frames")
        self.decoder = Decoder(**decoder_options)
        self.transform, self.seed = transform, arguments.integer("seed", seed, 0)
        self._sampler, self._on_error = checked(sampler), on_error
        options = ManifestOptions(
            None if root is None else os.fsdecode(root), path, label, start, end, format
        )
        self._packed_rows = PackedRows(source, options, classes)
        # Shared, so that set_epoch reaches a DataLoader's persistent workers.
        self._epoch = SharedInteger()
        if on_error == "mask":
            self._require_fixed_shape()

    def __len__(self) -> int:
        return len(self._packed_rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = range(len(self))[operator.index(index)]
        source, request = self._packed_rows.source(row), self._request_for(row, self.seed, self._epoch.get())
        reader = reader_of(self.decoder)
        target, options = reader.target_and_options()
        outcome = reader.engine.run(reader.engine.try_row(source, request, options, target))
        if isinstance(outcome, Sample):
            clip = reader.converter.clip(outcome, target)
            frames = self._transformed(clip.frames, request.salt)
            indices, timestamps, mask = clip.indices, clip.timestamps, clip.mask
        elif self._on_error == "raise":
            raise outcome
        else:
            frames, slots = self._blank(target), shape_of(self._sampler) or ()
            indices, mask = torch.full(slots, -1), torch.zeros(slots, dtype=torch.bool)
            timestamps = indices.double()
        return {
            "frames": frames,
            "label": self._packed_rows.labels[row].item(),
            "ok": isinstance(outcome, Sample),
            "mask": mask,
            "indices": indices,
            "timestamps": timestamps,
            "id": row,
            "source": redact(source) if isinstance(source, str) else f"<{type(source).__name__}>",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the decoder's workers. Using the dataset again starts new ones."""
        self.decoder.close()

    @property
    def classes(self) -> list[str]:
        """The class names in order of id. Empty when the labels are numbers."""
        return sorted(self._packed_rows.class_ids, key=self._packed_rows.class_ids.__getitem__)

    @property
    def labels(self) -> NDArray[Any]:
        """Every row's label, with no decoding; -1 for a row that has none."""
        return self._packed_rows.labels

    def set_epoch(self, epoch: int) -> None:
        """With a plain DataLoader, call this before each epoch to get new random windows and transforms.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: ``epoch`` is not such a number.

        Example:
            >>> sureframe.VideoDataset("train.csv", sureframe.Window(8), crop=112).set_epoch(1)
        """
        self._epoch.set(arguments.integer("epoch", epoch, 0))

    def _request_for(self, row: int, seed: int, epoch: int) -> SampleRequest:
        return SampleRequest(self._sampler, (seed, epoch, row), 0, self._packed_rows.segment(row))

    def _transformed(self, frames: torch.Tensor, salt: tuple[int, ...]) -> Any:
        """Run the transform under random states that depend on ``salt`` alone, then restore the caller's."""
        if self.transform is None:
            return frames
        seed = int(np.random.SeedSequence(salt).generate_state(1)[0])
        with _random_state._lock, torch.random.fork_rng([frames.device] if frames.is_cuda else []):
            states = random.getstate(), np.random.get_state()
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if frames.is_cuda:
                torch.cuda.default_generators[frames.device.index].manual_seed(seed)
            try:
                return self.transform(frames)
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])

    def _blank(self, target: Target, shape: Size = (1, 1)) -> Any:
        """Zeros in the shape of a good item. ``shape`` is the aspect ratio to assume for the video."""
        reader, slots = reader_of(self.decoder), shape_of(self._sampler) or (1,)
        output = reader.engine.settings.output
        side = output.resize.size if isinstance(output.resize.size, int) else 512
        pixels = output.zeros(slots, output.resize.fixed_size or (side * shape[0], side * shape[1]))
        frames = reader.converter.frames(pixels, np.full(slots, -1), target, {})
        return (
            frames
            if self.transform is None
            else each_tensor(self._transformed(frames, (0,)), torch.zeros_like)
        )

    def _require_fixed_shape(self) -> None:
        fix = None
        if (slots := shape_of(self._sampler)) is None:
            fix = "use a sampler of fixed length, such as AtFps with max_frames="
        elif is_unaffordable(reader_of(self.decoder).engine.settings.output, slots):
            fix = "ask for fewer frames, since that many would not fit in memory"
        elif reader_of(self.decoder).engine.settings.output.resize.fixed_size is None:
            cpu = Target(torch.device("cpu"))
            wide, tall = (each_tensor(self._blank(cpu, shape), _shape) for shape in ((1, 2), (2, 1)))
            if repr(wide) != repr(tall):
                fix = "set crop= or size=(height, width), or crop in the transform"
        if fix is not None:
            raise ValueError(
                f"masking a failed row needs a fixed output shape, and there is none: {fix}. "
                "To do without masking, give the dataset on_error='raise'"
            )


def _shape(tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tensor.shape)
