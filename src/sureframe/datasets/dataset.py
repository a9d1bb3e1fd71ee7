"""A map-style torch Dataset of clips."""

from __future__ import annotations

import copy
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias, Unpack

import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from sureframe import arguments
from sureframe.api.decoder import Decoder, reader_of
from sureframe.api.tensor_converter import ALL_GROUPS
from sureframe.datasets import several
from sureframe.datasets.buckets.bucket_row import BucketRow
from sureframe.datasets.items import Item as Item
from sureframe.datasets.items import Items
from sureframe.datasets.rows import choosing, saving
from sureframe.datasets.rows.dataset_rows import DatasetRows
from sureframe.datasets.shared_memory import SharedInteger
from sureframe.errors import StorageError, SureframeError
from sureframe.manifests.labels import Classes
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.readers.shard_listings import ShardListings
from sureframe.manifests.rows import ByVideo, ListFormat, ManifestOptions, Wanted
from sureframe.options.keywords import DecoderOptions, ResultKeywords, takes
from sureframe.options.settings import Settings
from sureframe.reading.engine import Read
from sureframe.reading.sample import Sample
from sureframe.reading.user_functions import functions_of
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.global_generators import fresh_seed
from sureframe.sampling.request import Request, SampleRequest, checked
from sureframe.storage.keys.redaction import redact

OnError: TypeAlias = Literal["mask", "raise", "replace"]

IGNORED_LABEL = -100
"""The label of a row that failed or is padding. torch's classification losses ignore it by default."""
_EXAMPLE_OFFSETS = (1, 2, 4, 8, 16, 32, 64, 128)
"""How far after a bad row to look for a good one's shape. Bad files come in runs."""


class _Kept:
    """The default of an argument that stays as it is. None would be a value."""

    def __repr__(self) -> str:
        return "..."


_KEPT: Any = _Kept()


@dataclass
class _Fetch:
    """What is known so far of the batch that a DataLoader is fetching."""

    dataset: VideoDataset
    indices: Sequence[int]
    draws: Counter[int] = field(default_factory=Counter)
    failed_rows: dict[int, tuple[SureframeError, dict[str, Any]]] = field(default_factory=dict)
    last_failed: int | None = None
    """The row of the latest item, if it failed."""
    example: Item | None = None
    """The clip of a good item."""
    filling: int | None = None
    """The failed row whose place the next item fills, without being counted as good."""


_current_fetch: ContextVar[_Fetch | None] = ContextVar("fetch", default=None)


def _as_text(shown: Any) -> Any:
    """A row's source in a form that default collation takes."""
    if isinstance(shown, dict):
        return {name: _as_text(one) for name, one in shown.items()}
    if isinstance(shown, str):
        return redact(shown)
    return f"<{type(shown).__name__}>"


def _store_of_ranks() -> Any:
    """The key-value store of a torch.distributed job that has several ranks. torch has no public way to it."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return None
    # A forked child would share its parent's connection.
    if torch.utils.data.get_worker_info() is not None:
        return None
    return distributed.distributed_c10d._get_default_store()


class VideoDataset(Dataset[Item]):
    """A map-style torch Dataset of clips, for ``VideoLoader`` or a plain DataLoader. Its ``decoder`` reads them.

    An item is a dict of ``frames``, ``label``, ``ok``, ``mask``, ``indices``, ``timestamps``, ``box``, ``flipped``,
    ``id`` and ``source``, and of the ``columns``, which default collation takes. The ``audio`` option adds ``audio``,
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
            found by its name. A dict of those gives each row several videos, which show the same moments. An item's
            ``frames``, ``mask``, ``indices``, ``timestamps``, ``box``, ``flipped`` and ``source`` are then dicts.
        label, start, end: Likewise, for the label and for the seconds to which a video is narrowed. ``start`` and
            ``end`` may be dicts if ``path`` is one.
        format: ``"dali"`` or ``"slowfast"``, for a list of videos with three fields in a line. ``"rawframes"`` or
            ``"rawframes_offset"``, for mmaction2's lists of frame folders.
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
        path: ByVideo = None,
        label: str | None = None,
        start: ByVideo = None,
        end: ByVideo = None,
        format: ListFormat | None = None,
        split: str | None = None,
        classes: Classes | None = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        seed: int | None = None,
        on_error: OnError | None = None,
        columns: Sequence[str] = (),
        **decoder_options: Unpack[DecoderOptions],
    ) -> None:
        self.decoder = Decoder(**decoder_options)
        wanted = self._take_options(sampler, transform, seed, on_error, columns)
        folder = None if root is None else os.fsdecode(root)
        settings = self._settings
        options = ManifestOptions(folder, label=label, format=format, split=split, images=settings.images)
        options = options.with_columns(path, start, end)
        listings = ShardListings(settings.index_cache, _store_of_ranks)
        manifest = Manifest(
            source, options, wanted, settings.storage_options, settings.retry_policy, listings
        )
        self._packed_rows = DatasetRows(manifest.with_saved_videos(), classes)
        self._epoch = SharedInteger()  # So that set_epoch reaches a DataLoader's persistent workers.
        self._epochs_chosen = 0  # A loader watches this count.

    def _take_options(
        self,
        sampler: Request,
        transform: Callable[[torch.Tensor], Any] | None,
        seed: int | None,
        on_error: OnError | None,
        columns: Sequence[str],
    ) -> Wanted:
        """Check and keep those options. Returns the columns that the rows must hold for them."""
        arguments.one_of("on_error", on_error, (None, "mask", "raise", "replace"))
        if transform is not None and not callable(transform):
            raise ValueError(f"transform={transform!r} is not allowed: give a function of the frames")
        self.transform = transform
        self.seed = None if seed is None else arguments.integer("seed", seed, 0)
        self.columns = (columns,) if isinstance(columns, str) else tuple(columns or ())
        settings = self._settings
        taken = ("frames", "ok", *(("audio", "audio_length", "audio_rate") if settings.audio else ()))
        if not all(isinstance(name, str) and name not in taken for name in self.columns):
            raise ValueError(f"columns={columns!r} is not allowed: give names other than {taken}")
        self._on_error = on_error
        self._sampler = sampler if isinstance(sampler, UserFunction) else checked(sampler)
        self._functions = functions_of(settings, self._sampler)
        self._takes_row = any(function.takes_row for function in self._functions)
        # A size for each video asks for ragged batches.
        if on_error == "mask" and settings.framing.size is None:
            Items(reader_of(self.decoder), self._sampler, transform).require_fixed_shape()
        return Wanted(self.columns, self._takes_row, needs_spans=True)

    def __len__(self) -> int:
        return len(self._packed_rows)

    def __getitem__(self, index: int) -> Item:
        if isinstance(index, BucketRow):
            return self.__getitems__([index])[0]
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
            read = Read(self._packed_rows.sources(row), self._request_for(row, salt), target)
            stages = several.read_rows(reader.engine, [read], options, batch_rows=len(fetch.indices))
            outcome, columns = self._with_columns(row, reader.engine.run(stages)[0])

        named = row
        if isinstance(outcome, Sample):
            fetch.example = self._items.clip(outcome, target, salt)
            item = fetch.example | {"label": self.labels[row].item(), "ok": True}
            if fetch.filling is not None:
                named = fetch.filling
                item["ok"] = False
        elif self._on_error == "raise":
            raise outcome
        else:
            if fetch.example is None and not self._has_fixed_shape:
                fetch.example = self._example_near(row, salt)
            item = self._items.masked_clip(target, fetch.example)
            item |= {"label": self.labels.dtype.type(IGNORED_LABEL).item(), "ok": False}
            fetch.failed_rows[row] = outcome, columns
            fetch.last_failed = row
        item["id"] = named
        item["source"] = _as_text(self._packed_rows.shown_sources(named))
        item |= self._items.audio(outcome, target)
        return item | self._item_columns(columns, has_clip=isinstance(outcome, Sample))

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """A DataLoader's batch. Only its rows are known to be in the loader's subset, so only they can replace.

        Each item comes from ``self[index]``, which a subclass may have overridden.
        """
        if len(indices) and isinstance(indices[0], BucketRow):
            in_bucket: VideoDataset = indices[0].in_bucket(self)
            return in_bucket.__getitems__(list(map(int, indices)))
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
        """End the decoder's workers. Using the dataset again starts new ones.

        A dataset that was made from another shares that one's workers, and closing it does nothing.
        """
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

    def select(self, ids: Iterable[int] | slice) -> Self:
        """Return a dataset of those rows, in that order and numbered from 0. It shares the rows and the workers.

        Args:
            ids: Row numbers, a slice, or a boolean for each row.

        Raises:
            ValueError: ``ids`` is none of those.
            IndexError: There is no such row.

        Example:
            >>> dogs = sureframe.VideoDataset("train.csv", 8).select([2])
            >>> dogs.labels.tolist(), dogs.classes
            ([1], ['cat', 'dog'])
        """
        other = self.with_options()
        other._packed_rows = self._packed_rows.subset(choosing.row_numbers(ids, len(self)))
        return other

    def filter(self, function: Callable[[Mapping[str, Any]], object]) -> Self:
        """Return a dataset of the rows for which the function is true, as ``select`` does.

        Args:
            function: It takes a mapping of all of a row's columns. Rows that failed while they were listed have no
                columns, and are left out.

        Raises:
            ValueError: The manifest has changed since the dataset was built.

        Example:
            >>> len(sureframe.VideoDataset("train.csv", 8).filter(lambda row: row["label"] == "dog"))
            1
        """
        return self.select(choosing.matching(self._packed_rows, function))

    def train_test_split(self, test_size: float, seed: int = 0) -> tuple[Self, Self]:
        """Return a training set and a test set, as ``select`` does. All of the rows of one file go to one side.

        Args:
            test_size: The test set's share of the rows, or their count. It gets as near to that as whole files allow.
            seed: Chooses the files.

        Raises:
            ValueError: An argument is not allowed, or the rows are all of one file.

        Example:
            >>> [len(part) for part in sureframe.VideoDataset("train.csv", 8).train_test_split(1)]
            [2, 1]
        """
        train, test = choosing.split_by_file(self._packed_rows, test_size, seed)
        return self.select(train), self.select(test)

    @takes(ResultKeywords, ALL_GROUPS)
    def with_options(
        self,
        sampler: Request = _KEPT,
        *,
        transform: Callable[[torch.Tensor], Any] | None = _KEPT,
        seed: int | None = _KEPT,
        on_error: OnError | None = _KEPT,
        columns: Sequence[str] = _KEPT,
        **decoder_options: Unpack[ResultKeywords],
    ) -> Self:
        """Return a dataset of the same rows, on the same workers. Options that are left out keep their values.

        Args:
            sampler, transform, seed, on_error, columns: As for a new dataset.
            **decoder_options: Any option of ``Decoder`` that ``Decoder.with_options`` takes.

        Raises:
            TypeError: An option concerns the rows, the workers, the backends or storage, which are shared.
            ValueError: An option is not allowed, by itself or with one that is kept.

        Example:
            >>> train = sureframe.VideoDataset("train.csv", sureframe.Window(8), crop=112)
            >>> train.with_options(sampler=4, crop=96)[0]["frames"].shape
            torch.Size([4, 3, 96, 96])
        """
        other = copy.copy(self)
        other.decoder = self.decoder.with_options(**decoder_options)
        wanted = other._take_options(
            self._sampler if sampler is _KEPT else sampler,
            self.transform if transform is _KEPT else transform,
            self.seed if seed is _KEPT else seed,
            self._on_error if on_error is _KEPT else on_error,
            self.columns if columns is _KEPT else columns,
        )
        if (other.columns, other._takes_row) != (self.columns, self._takes_row):
            try:
                other._packed_rows = self._packed_rows.wanting(wanted)
            except KeyError as error:
                raise ValueError(f"columns={columns!r} is not allowed: {error.args[0]}") from None
        other._epoch = SharedInteger(self._epoch.get())
        return other

    def column(self, name: str) -> list[Any]:
        """Return each row's value in any of the manifest's columns, or None where it has none.

        Args:
            name: The column. If the manifest has no ``path`` or ``label``, those give each row's source and class.

        Raises:
            KeyError: There is no such column.
            ValueError: The manifest has changed since the dataset was built.

        Example:
            >>> sureframe.VideoDataset("train.csv", 8).column("label")
            ['cat', 'cat', 'dog']
        """
        return choosing.column(self._packed_rows, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as a Parquet manifest, from which a dataset starts without listing any shard.

        It keeps every column, the classes, the rows that failed, and each member's place in its shard.
        A URL in a column loses its credentials.

        Args:
            path: A local name that ends in ``.parquet``. Videos in or under its folder get relative paths.

        Raises:
            ValueError: ``path`` is not allowed, a video is in memory, a video's URL holds a credential, or the
                manifest has changed since the dataset was built.

        Example:
            >>> sureframe.VideoDataset("train.csv", 8).select([2]).save("dogs.parquet")
            >>> sureframe.VideoDataset("dogs.parquet", 8).classes
            ['cat', 'dog']
        """
        saving.save(self._packed_rows, os.fsdecode(path))

    def _column_names(self) -> list[str]:
        return choosing.column_names(self._packed_rows)

    @property
    def _items(self) -> Items:
        return Items(reader_of(self.decoder), self._sampler, self.transform, self._packed_rows.videos)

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

    def _example_near(self, row: int, salt: tuple[int, ...]) -> Item | None:
        """For a bad row that is fetched alone. Its batch, or the model, may need the shape that the videos share."""
        reader = reader_of(self.decoder)
        target, options = reader.target_and_options()
        for other in dict.fromkeys((row + offset) % len(self) for offset in _EXAMPLE_OFFSETS):
            if other == row:
                continue
            read = Read(self._packed_rows.sources(other), self._request_for(other, salt), target)
            (outcome,) = reader.engine.run(several.read_rows(reader.engine, [read], options, batch_rows=1))
            if isinstance(outcome, Sample):
                return self._items.clip(outcome, target, salt)
        return None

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
        return self._items.has_fixed_shape
