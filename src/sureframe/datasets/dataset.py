"""A map-style torch Dataset of clips."""

from __future__ import annotations

import copy
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from sureframe import arguments
from sureframe.api.batch_buffer import is_unaffordable
from sureframe.api.decoder import Decoder, reader_of
from sureframe.api.target import Target
from sureframe.api.tensor_converter import ALL_GROUPS
from sureframe.datasets.item_audio import ItemAudio
from sureframe.datasets.packed_rows import PackedRows
from sureframe.datasets.shared_memory import SharedInteger
from sureframe.datasets.transforming import blank_like, transformed
from sureframe.errors import StorageError, SureframeError
from sureframe.manifests.labels import Classes
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions, Wanted
from sureframe.media.picture.geometry import Size
from sureframe.options.keywords import DecoderOptions, takes
from sureframe.options.settings import Settings
from sureframe.reading.engine import Read
from sureframe.reading.sample import Sample
from sureframe.reading.user_functions import functions_of
from sureframe.sampling.global_generators import fresh_seed
from sureframe.sampling.request import Request, SampleRequest, checked, shape_of
from sureframe.storage.keys.redaction import redact

OnError: TypeAlias = Literal["mask", "raise", "replace"]
Item: TypeAlias = dict[str, Any]

IGNORED_LABEL = -100
"""The label of a row that failed or is padding. torch's classification losses ignore it by default."""
_ASSUMED_SIDE = 512
_EXAMPLE_OFFSETS = (1, 2, 4, 8, 16, 32, 64, 128)
"""How far after a bad row to look for a good one's shape. Bad files come in runs."""

_Example: TypeAlias = tuple[Any, tuple[int, ...]]
"""The frames of a good item, and the shape of its slots."""


@dataclass
class _Fetch:
    """What is known so far of the batch that a DataLoader is fetching."""

    dataset: VideoDataset
    indices: Sequence[int]
    draws: Counter[int] = field(default_factory=Counter)
    failed_rows: dict[int, tuple[SureframeError, dict[str, Any]]] = field(default_factory=dict)
    last_failed: int | None = None
    """The row of the latest item, if it failed."""
    example: _Example | None = None
    filling: int | None = None
    """The failed row whose place the next item fills, without being counted as good."""


_current_fetch: ContextVar[_Fetch | None] = ContextVar("fetch", default=None)


class VideoDataset(Dataset[Item]):
    """A map-style torch Dataset of clips, for ``VideoLoader`` or a plain DataLoader. Its ``decoder`` reads them.

    An item is a dict of ``frames``, ``label``, ``ok``, ``mask``, ``indices``, ``timestamps``, ``id`` and
    ``source``, and of the ``columns``, which default collation takes. The ``audio`` option adds ``audio``,
    which collation pads, and ``audio_length``.

    Args:
        source: A folder of class folders or with a metadata file; a CSV, JSON, Parquet or text manifest; tar shards,
            such as ``"s-{000..999}.tar"``; a DataFrame or a Hugging Face dataset; or a list of sources, of
            (source, label) pairs or of dicts.
        sampler: A count, a list of frame numbers, a sampler, or a function that returns one of those. The function
            takes ``(info)``, ``(info, row)`` or ``(info, row, rng)``: the ``VideoInfo``, a mapping of the row's
            columns, and a NumPy generator that follows the seed.
        root: The folder or URL that paths are relative to. By default, the manifest's folder.
        path: The manifest's column of paths, or a template such as ``"{Class}/{FileName}"``. By default it is
            found by its name.
        label, start, end: Likewise, for the label and for the seconds to which a video is narrowed.
        format: ``"dali"`` or ``"slowfast"``, for a list with three fields in a line.
        split: The folder or split of that name, or ``"all"``. Classes are numbered over all of the splits.
        classes: The class names in order of id, or a dict from names to ids. By default, the sorted labels.
        transform: A function of a clip's frames.
        seed: With None, random samplers, random crops, functions and the transform draw afresh for each item, from a
            seed that torch's generator gives. With a number, their draws depend on it, the epoch and the row.
        on_error: ``"mask"`` gives a bad row ``ok=False``, zero frames and the label -100. ``"raise"`` raises its
            error. ``"replace"`` gives another row in its place, which in a plain DataLoader is one of the same batch.
            None leaves the choice to a ``VideoLoader``, and otherwise masks. No loss ignores a float, so with
            float labels a plain DataLoader's masked row then borrows the clip and label of another in its batch.
        columns: The names of further columns to put in each item.
        **decoder_options: Any option of ``Decoder``.

    Raises:
        FileNotFoundError: The folder or manifest doesn't exist.
        ValueError: An argument is not allowed, every row lacks a column or a video, the manifest is ambiguous,
            or ``on_error="mask"`` has no fixed shape.

    Example:
        >>> with sureframe.VideoDataset("train.csv", 8, size=128, crop=112) as dataset:
        ...     dataset.classes, dataset[0]["frames"].shape
        (['cat', 'dog'], torch.Size([8, 3, 112, 112]))
    """

    @takes(DecoderOptions, ALL_GROUPS)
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
        split: str | None = None,
        classes: Classes | None = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        seed: int | None = None,
        on_error: OnError | None = None,
        columns: Sequence[str] = (),
        **decoder_options: Unpack[DecoderOptions],
    ) -> None:
        arguments.one_of("on_error", on_error, (None, "mask", "raise", "replace"))
        if transform is not None and not callable(transform):
            raise ValueError(f"transform={transform!r} is not allowed: give a function of the frames")
        self.decoder = Decoder(**decoder_options)
        self.transform = transform
        self.seed = None if seed is None else arguments.integer("seed", seed, 0)
        self.columns = (columns,) if isinstance(columns, str) else tuple(columns or ())
        settings = self._settings
        taken = ("frames", "ok", *(("audio", "audio_length") if settings.audio else ()))
        if not all(isinstance(name, str) and name not in taken for name in self.columns):
            raise ValueError(f"columns={columns!r} is not allowed: give names other than {taken}")
        self._on_error = on_error
        self._sampler = checked(sampler)
        self._functions = functions_of(settings, self._sampler)
        self._takes_row = any(function.takes_row for function in self._functions)
        folder = None if root is None else os.fsdecode(root)
        options = ManifestOptions(folder, path, label, start, end, format, split)
        wanted = Wanted(self.columns, self._takes_row)
        manifest = Manifest(source, options, wanted, settings.storage_options, settings.retry_policy)
        self._packed_rows = PackedRows(manifest, classes)
        self._epoch = SharedInteger()  # So that set_epoch reaches a DataLoader's persistent workers.
        self._epochs_chosen = 0  # A loader watches this count.
        # A size for each video asks for ragged batches.
        if on_error == "mask" and settings.framing.size is None:
            self._require_fixed_shape()

    def __len__(self) -> int:
        return len(self._packed_rows)

    def __getitem__(self, index: int) -> Item:
        row = range(len(self))[operator.index(index)]
        fetch = _current_fetch.get()
        if fetch is None or fetch.dataset is not self:
            fetch = _Fetch(self, [row])
        salt = self._next_salt(row, fetch)

        reader = reader_of(self.decoder)
        target, options = reader.target_and_options()
        outcome: Sample | SureframeError
        if row in fetch.failed_rows:
            outcome, columns = fetch.failed_rows[row]
        else:
            source = self._packed_rows.source(row)
            request = self._request_for(row, salt)
            stages = reader.engine.read(
                [Read(source, request, target)], options, batch_rows=len(fetch.indices)
            )
            outcome, columns = self._with_columns(row, reader.engine.run(stages)[0])

        named = row
        if isinstance(outcome, Sample):
            item = self._good_item(row, outcome, target, salt)
            fetch.example = item["frames"], outcome.indices.shape
            if fetch.filling is not None:
                named = fetch.filling
                item["ok"] = False
        elif self._on_error == "raise":
            raise outcome
        else:
            if fetch.example is None and not self._has_fixed_shape:
                fetch.example = self._example_near(row, salt)
            item = self._masked_item(target, fetch.example)
            fetch.failed_rows[row] = outcome, columns
            fetch.last_failed = row
        shown = self._packed_rows.shown_source(named)
        item["id"] = named
        item["source"] = redact(shown) if isinstance(shown, str) else f"<{type(shown).__name__}>"
        item |= self._audio_of(outcome, target)
        return item | self._item_columns(columns, has_clip=isinstance(outcome, Sample))

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """A DataLoader's batch. Only its rows are known to be in the loader's subset, so only they can replace.

        Each item comes from ``self[index]``, which a subclass may have overridden.
        """
        fetch = _Fetch(self, indices)

        # No loss ignores a float, so a regression would be trained toward -100. Nor can a row simply be replaced,
        # since this may be an evaluation.
        fills = self._on_error is None and self.labels.dtype.kind == "f"

        def item_at(place: int) -> tuple[Item, int | None]:
            """The item and, if it failed, its row."""
            fetch.last_failed = None
            item = self[indices[place]]
            return item, fetch.last_failed

        token = _current_fetch.set(fetch)
        try:
            found = [item_at(place) for place in range(len(indices))]
            good = [place for place, (_, failed) in enumerate(found) if failed is None]
            bad = [place for place, (_, failed) in enumerate(found) if failed is not None]
            for place in bad if good else ():
                good = [*good[1:], good[0]]  # Each bad row starts with another replacement.
                others = good if fills or self._on_error == "replace" else []
                if fills:
                    fetch.filling = found[place][1]
                # The bad row itself comes last. By now there is a good item to give it its shape.
                for other in [*others, place]:
                    found[place] = item_at(other)
                    if found[place][1] is None:
                        break
        finally:
            _current_fetch.reset(token)
        return [item for item, _ in found]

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
        """Every row's own label, even if its file is bad. It is -1 for a row that has none."""
        return self._packed_rows.labels

    @property
    def skipped(self) -> dict[str, int]:
        """How many entries of the source were not rows, by cause, such as a spreadsheet's line of totals."""
        return dict(self._packed_rows.skipped)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. With a ``seed``, a plain DataLoader needs this before each pass to get new draws.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: ``epoch`` is not such a number.

        Example:
            >>> sureframe.VideoDataset("train.csv", sureframe.Window(8), crop=112, seed=0).set_epoch(1)
        """
        self._epoch.set(arguments.integer("epoch", epoch, 0))
        self._epochs_chosen += 1

    @property
    def _settings(self) -> Settings:
        return reader_of(self.decoder).engine.settings

    def _next_salt(self, row: int, fetch: _Fetch) -> tuple[int, ...]:
        seed = self.seed
        if seed is None:
            # Hugging Face's Trainer resumes with torch's generator as it was in the first epoch. The batch's other
            # rows keep a row that comes at the same place from getting that epoch's draws again.
            batch = tuple(int(index) for index in fetch.indices if arguments.is_integer(index))
            seed = fresh_seed() ^ abs(hash(batch))
        salt = (seed, self._epoch.get(), row)
        repeat = fetch.draws[row]
        fetch.draws[row] += 1
        return (*salt, repeat) if repeat else salt

    def _request_for(self, row: int, salt: tuple[int, ...], *, is_prefetched: bool = False) -> SampleRequest:
        values = self._values(row) if self._takes_row else {}
        segment = self._packed_rows.segment(row)
        return SampleRequest(self._sampler, salt, 0, segment, values, is_prefetched)

    def _good_item(self, row: int, sample: Sample, target: Target, salt: tuple[int, ...]) -> Item:
        clip = reader_of(self.decoder).converter.clip(sample, target)
        return {
            "frames": transformed(self.transform, clip.frames, salt),
            "label": self._packed_rows.labels[row].item(),
            "ok": True,
            "mask": clip.mask,
            "indices": clip.indices,
            "timestamps": clip.timestamps,
        }

    def _example_near(self, row: int, salt: tuple[int, ...]) -> _Example | None:
        """For a bad row that is fetched alone. Its batch, or the model, may need the shape that the videos share."""
        reader = reader_of(self.decoder)
        target, options = reader.target_and_options()
        for other in dict.fromkeys((row + offset) % len(self) for offset in _EXAMPLE_OFFSETS):
            if other == row:
                continue
            read = Read(self._packed_rows.source(other), self._request_for(other, salt), target)
            (outcome,) = reader.engine.run(reader.engine.read([read], options, batch_rows=1))
            if isinstance(outcome, Sample):
                return self._good_item(other, outcome, target, salt)["frames"], outcome.indices.shape
        return None

    def _masked_item(self, target: Target, example: _Example | None) -> Item:
        frames, slots = example or (self._blank(target), self._blank_slots)
        return {
            "frames": blank_like(frames),
            "label": self.labels.dtype.type(IGNORED_LABEL).item(),
            "ok": False,
            "mask": torch.zeros(slots, dtype=torch.bool),
            "indices": torch.full(slots, -1),
            "timestamps": torch.full(slots, -1, dtype=torch.float64),
        }

    def _item_columns(self, columns: dict[str, Any], *, has_clip: bool) -> dict[str, Any]:
        """The values in a form that default collation takes."""
        found = {}
        for name in self.columns:
            value = columns.get(name)
            if value is None:
                value = self._packed_rows.blanks.get(name)
            # Trainers take a column of either name for the target.
            if not has_clip and name in ("label", "labels") and isinstance(value, int | float):
                value = float(IGNORED_LABEL) if isinstance(value, float) else IGNORED_LABEL
            found[name] = value
        return found

    def _audio_of(self, outcome: object, target: Target) -> dict[str, Any]:
        wanted = self._settings.audio
        if wanted is None:
            return {}
        samples = outcome.audio if isinstance(outcome, Sample) else np.zeros((wanted.channels, 0), np.float32)
        audio = torch.from_numpy(samples).to(target.device).as_subclass(ItemAudio)
        audio.options = wanted
        audio.max_output_bytes = self._settings.max_output_bytes
        return {"audio": audio, "audio_length": audio.shape[1]}

    def _values(self, row: int) -> Any:
        return self._packed_rows.values(row, self._settings.storage_options)

    def _with_columns(
        self, row: int, outcome: Sample | SureframeError
    ) -> tuple[Sample | SureframeError, dict[str, Any]]:
        """A row also fails if a column that was left in its shard can't be read."""
        if not self.columns:
            return outcome, {}
        values = self._values(row)
        try:
            return outcome, {name: values[name] for name in self.columns}
        except StorageError as error:
            # A copy has no traceback, which would keep the whole batch's memory alive.
            return copy.copy(error) if isinstance(outcome, Sample) else outcome, {}

    @property
    def _has_fixed_shape(self) -> bool:
        """Whether every clip has one shape, whatever the transform does."""
        return shape_of(self._sampler) is not None and self._settings.output.resize.fixed_size is not None

    @property
    def _blank_slots(self) -> tuple[int, ...]:
        slots = shape_of(self._sampler) or (1,)
        return (0,) if is_unaffordable(self._settings.output, slots) else slots

    def _blank(self, target: Target, aspect: Size = (1, 1)) -> Any:
        """Zeros in the shape of a good item, for when there is none to copy. ``aspect`` is assumed of the video."""
        output = self._settings.output
        size = output.resize.fixed_size
        if size is None:
            side = output.resize.size if isinstance(output.resize.size, int) else _ASSUMED_SIDE
            size = (side * aspect[0], side * aspect[1])
        pixels = output.zeros(self._blank_slots, size)
        frames = reader_of(self.decoder).converter.frames(pixels, np.full(self._blank_slots, -1), target, {})
        if self.transform is None:
            return frames
        return blank_like(transformed(self.transform, frames, (0,)))

    def _require_fixed_shape(self) -> None:
        fix = self._fix_for_shape()
        if fix is not None:
            raise ValueError(
                f"masking a failed row needs a fixed output shape, and there is none: {fix}. "
                "To do without masking, set on_error='replace' or 'raise', or give a loader collate='list'"
            )

    def _fix_for_shape(self) -> str | None:
        slots = shape_of(self._sampler)
        if slots is None:
            return "use a sampler of fixed length, such as AtFps with max_frames="
        if is_unaffordable(self._settings.output, slots):
            return "ask for fewer frames, since that many would not fit in memory"
        if self._has_fixed_shape:
            return None
        cpu = Target(torch.device("cpu"))
        wide, tall = (blank_like(self._blank(cpu, aspect), _shape) for aspect in ((1, 2), (2, 1)))
        if repr(wide) == repr(tall):
            return None
        return "set crop= or size=(height, width), or crop in the transform"


def _shape(tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tensor.shape)
