"""A map-style torch Dataset of clips."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from sureframe import arguments
from sureframe.api.audio import ItemAudio
from sureframe.api.batch_buffer import is_unaffordable
from sureframe.api.decoder import Decoder, reader_of
from sureframe.api.results import each_tensor
from sureframe.api.target import Target
from sureframe.datasets.packed_rows import PackedRows
from sureframe.datasets.replacing import with_replacements
from sureframe.datasets.schedule import replacements
from sureframe.datasets.shared_memory import SharedIntegers
from sureframe.datasets.transforming import transformed
from sureframe.engine.options import DecoderOptions
from sureframe.engine.sample import Sample
from sureframe.events import emit
from sureframe.info import VideoInfo
from sureframe.manifests.labels import Classes
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions, Wanted
from sureframe.picture.geometry import Size
from sureframe.sampling.request import Choice, Request, SampleRequest, checked, shape_of
from sureframe.storage.redaction import redact

RowSampler = Callable[[VideoInfo, Any], Choice]

# The shared cells: the epoch, the first row that was drawn again plus 1, whether that was warned of, and for each row
# the epoch in which it was last drawn plus 1.
_EPOCH, _FIRST_REPEAT, _WARNED, _ROWS = range(4)


class VideoDataset(Dataset[dict[str, Any]]):
    """A map-style torch Dataset of clips, for ``VideoLoader`` or a plain DataLoader.

    An item is a dict of ``frames``, ``label``, ``ok``, ``mask``, ``indices``, ``timestamps``, ``id`` and
    ``source``, and of the ``columns``, which default collation takes. The ``audio`` option adds ``audio``,
    which collation pads, and ``audio_length``.

    Args:
        source: A folder of class folders or with a metadata file; a CSV, JSON, Parquet or text manifest; tar shards,
            such as ``"s-{000..999}.tar"``; a DataFrame or a Hugging Face dataset; or a list of sources, of
            (source, label) pairs or of dicts.
        sampler: A count, a list of frame numbers, a sampler, or a function that returns one of those. The function
            takes a ``VideoInfo``, and may also take a mapping of the row's columns.
        root: The folder or URL that paths are relative to. By default, the manifest's folder.
        path: The manifest's column of paths, or a template such as ``"{Class}/{FileName}"``. By default it is
            found by its name.
        label, start, end: Likewise, for the label and for the seconds to which a video is narrowed.
        format: ``"dali"`` or ``"slowfast"``, for a list with three fields in a line.
        classes: The class names in order of id, or a dict from names to ids. By default, the sorted labels.
        transform: A function of a clip's frames. Its random state follows the seed, the epoch and the row.
        seed: Seeds random samplers, random crops and the transform, together with the epoch. With None, each item
            draws a new seed from torch's generator, so there is no need for ``set_epoch``.
        on_error: ``"mask"`` gives a bad row ``ok=False`` and zero frames. ``"raise"`` raises its error, and
            ``"replace"`` gives another row in its place.
        columns: The names of further columns to put in each item.
        **decoder_options: Any option of ``Decoder``.

    Raises:
        FileNotFoundError: The folder or manifest doesn't exist.
        ValueError: An argument is not allowed, a row lacks a column or a video, the manifest is ambiguous,
            or masking has no fixed shape.

    Example:
        >>> with sureframe.VideoDataset("train.csv", 8, size=128, crop=112) as dataset:
        ...     dataset.classes, dataset[0]["frames"].shape
        (['cat', 'dog'], torch.Size([8, 3, 112, 112]))
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[Any],
        sampler: Request | RowSampler,
        *,
        root: str | os.PathLike[str] | None = None,
        path: str | None = None,
        label: str | None = None,
        start: str | None = None,
        end: str | None = None,
        format: ListFormat | None = None,
        classes: Classes | None = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        seed: int | None = 0,
        on_error: Literal["mask", "raise", "replace"] = "mask",
        columns: Sequence[str] = (),
        **decoder_options: Unpack[DecoderOptions],
    ) -> None:
        arguments.one_of("on_error", on_error, ("mask", "raise", "replace"))
        if transform is not None and not callable(transform):
            raise ValueError(f"transform={transform!r} is not allowed: give a function of the frames")
        self.decoder = Decoder(**decoder_options)
        self.transform, self.seed = transform, None if seed is None else arguments.integer("seed", seed, 0)
        self.columns = (columns,) if isinstance(columns, str) else tuple(columns or ())
        taken = ("frames", "ok", *(("audio", "audio_length") if decoder_options.get("audio") else ()))
        if not all(isinstance(name, str) and name not in taken for name in self.columns):
            raise ValueError(f"columns={columns!r} is not allowed: give names other than {taken}")
        self._sampler: Any = checked(sampler)
        self._takes_row = getattr(self._sampler, "takes_row", False)
        self._on_error, settings = on_error, reader_of(self.decoder).engine.settings
        options = ManifestOptions(
            None if root is None else os.fsdecode(root), path, label, start, end, format
        )
        manifest = Manifest(source, options, Wanted(self.columns, self._takes_row), settings.storage_options)
        self._packed_rows = PackedRows(manifest, classes)
        self._shared = SharedIntegers()  # So that set_epoch reaches a DataLoader's persistent workers.
        if (
            on_error == "mask" and settings.framing.size is None
        ):  # A size for each video asks for ragged batches.
            self._require_fixed_shape()

    def __len__(self) -> int:
        return len(self._packed_rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        asked, epoch, reader = (
            range(len(self))[operator.index(index)],
            self._shared[_EPOCH],
            reader_of(self.decoder),
        )
        seed = fresh_seed() if self.seed is None else self.seed
        target, options = reader.target_and_options()

        def try_row(row: int) -> Any:
            request = self._request_for(row, (seed, epoch, row))
            return reader.engine.try_row(self._packed_rows.source(row), request, options, target)

        others = replacements(len(self), seed, epoch, asked) if self._on_error == "replace" else ()
        first = reader.engine.run(try_row(asked))
        row, outcome, _, columns = reader.engine.run(
            with_replacements(asked, first, others, try_row, self._columns_of)
        )
        if isinstance(outcome, Sample):
            clip = reader.converter.clip(outcome, target)
            frames, is_drawn = clip.frames, False
            if self.transform is not None:
                frames, is_drawn = transformed(self.transform, frames, (seed, epoch, row))
            if self.seed is not None and (is_drawn or outcome.is_drawn):
                self._note_draw(asked, epoch)
            indices, timestamps, mask = clip.indices, clip.timestamps, clip.mask
        elif self._on_error != "mask":
            raise outcome
        else:
            frames, slots = self._blank(target), shape_of(self._sampler) or (0,)
            indices, mask = torch.full(slots, -1), torch.zeros(slots, dtype=torch.bool)
            timestamps = indices.double()
        source, blanks = self._packed_rows.shown_source(row), self._packed_rows.blanks
        return {
            "frames": frames,
            "label": self._packed_rows.labels[row].item(),
            "ok": isinstance(outcome, Sample),
            "mask": mask,
            "indices": indices,
            "timestamps": timestamps,
            "id": row,
            "source": redact(source) if isinstance(source, str) else f"<{type(source).__name__}>",
            **self._audio_of(outcome, target),
            **{
                name: blanks.get(name) if columns.get(name) is None else columns[name]
                for name in self.columns
            },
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
        self._shared[_EPOCH], self._shared[_FIRST_REPEAT] = arguments.integer("epoch", epoch, 0), 0

    def _request_for(self, row: int, salt: tuple[int, ...]) -> SampleRequest:
        values = self._values(row) if self._takes_row else {}
        return SampleRequest(self._sampler, salt, 0, self._packed_rows.segment(row), values)

    def _audio_of(self, outcome: object, target: Target) -> dict[str, Any]:
        if (wanted := reader_of(self.decoder).engine.settings.audio) is None:
            return {}
        samples = outcome.audio if isinstance(outcome, Sample) else np.zeros((wanted.channels, 0), np.float32)
        sound = torch.from_numpy(samples).to(target.device)
        return {"audio": sound.as_subclass(ItemAudio), "audio_length": sound.shape[1]}

    def _values(self, row: int) -> Any:
        return self._packed_rows.values(row, reader_of(self.decoder).engine.settings.storage_options)

    def _columns_of(self, row: int) -> dict[str, Any]:
        values = self._values(row) if self.columns else {}
        return {name: values[name] for name in self.columns}

    def _note_draw(self, row: int, epoch: int) -> None:
        """Warn once when a second pass has begun in the same epoch. One row that is looked at twice is no pass."""
        shared = self._shared
        if shared[_ROWS + row] != epoch + 1:
            shared[_ROWS + row] = epoch + 1
        elif len(self) > 1 and shared[_FIRST_REPEAT] in (0, row + 1):
            shared[_FIRST_REPEAT] = row + 1
        elif not shared[_WARNED]:
            shared[_WARNED] = 1
            fix = (
                "Rows are getting the same random draws again. Call set_epoch, or give the dataset seed=None."
            )
            emit("warning", "epoch_repeated", epoch=epoch, fix=fix)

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
            else each_tensor(transformed(self.transform, frames, (0,)).value, torch.zeros_like)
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
                "To do without masking, give the dataset on_error='replace' or 'raise'"
            )


def fresh_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


def _shape(tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tensor.shape)
