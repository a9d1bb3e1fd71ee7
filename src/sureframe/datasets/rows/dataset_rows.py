"""The rows of one dataset: all or some of a manifest's, each with one video or several."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sureframe.datasets.rows.packed_rows import PackedRows, RowValues
from sureframe.datasets.several import Video, Videos
from sureframe.datasets.shared_memory import SharedBytes
from sureframe.manifests.labels import Classes
from sureframe.manifests.manifest import Form, Manifest
from sureframe.manifests.rows import FailedRow, Wanted, find_column, listing
from sureframe.sampling.request import Segment
from sureframe.sampling.timeline import Ints
from sureframe.storage.keys.redaction import redact
from sureframe.storage.sources import SourceLike


class _Origin:
    """The manifest that a dataset and its subsets came from. Columns that nobody asked for stay there until needed."""

    def __init__(self, manifest: Manifest, classes: Classes | None, packed: PackedRows) -> None:
        self._manifest: Manifest | None = manifest
        self._classes = classes
        self._packed = packed
        self._with_every_column = packed if manifest.wanted.others else None

    def __getstate__(self) -> dict[str, Any]:
        """A list or a table in memory would be copied to each worker process, which has no use for it."""
        state = dict(vars(self))
        if self._manifest is not None and self._manifest.form is Form.OBJECT:
            state["_manifest"] = None
        return state

    def with_every_column(self) -> PackedRows:
        if self._with_every_column is not None:
            return self._with_every_column
        if self._manifest is None:
            raise ValueError(
                "a pickled dataset has left its list or table behind, and has only the columns that columns= named: "
                "choose its rows before it is pickled"
            )
        wanted = Wanted(self._manifest.wanted.names, others=True, is_copy=True)
        again = PackedRows(self._manifest.wanting(wanted), self._classes)
        if not again.has_rows_of(self._packed):
            raise ValueError(
                f"{redact(self._manifest.path)} has changed since the dataset was built, so its other columns "
                "can't be matched with the rows: build the dataset again"
            )
        self._with_every_column = again
        return again


class DatasetRows:
    """Rows are numbered from 0. A subset shares the packed rows of the whole, and keeps only a list of numbers."""

    def __init__(self, manifest: Manifest, classes: Classes | None) -> None:
        self._first = PackedRows(manifest, classes)
        """The rows with their first video, their labels and their columns."""
        self.videos = tuple(video.name for video in manifest.options.videos)
        """The names of a row's videos, if it has several."""
        self._others = [PackedRows(other, classes) for other in manifest.other_videos().values()]
        if any(len(other) != len(self._first) for other in self._others):
            raise ValueError(f"{redact(manifest.path)} has more rows for some of the videos than for others")
        self._origin = _Origin(manifest, classes, self._first)
        self.input_files = manifest.files
        self._storage_options = manifest.storage_options
        self._chosen: SharedBytes | None = None
        """Each row's number in the whole."""
        self._labels: SharedBytes | None = None
        self.failed: Ints = np.unique(np.concatenate([packed.failed for packed in self._by_video]))
        """The rows that were found bad while they were listed."""
        self.subset_digest = ""
        """Tells subsets of one dataset apart. It is empty for the whole."""

    def __len__(self) -> int:
        if self._chosen is None:
            return len(self._first)
        return len(self._chosen.data) // 8

    @property
    def labels(self) -> NDArray[Any]:
        if self._labels is None:
            return self._first.labels
        return np.frombuffer(self._labels.data, self._first.labels.dtype)

    @property
    def class_ids(self) -> dict[str, int]:
        return self._first.class_ids

    @property
    def skipped(self) -> dict[str, int]:
        return self._first.skipped

    @property
    def blanks(self) -> dict[str, Any]:
        return self._first.blanks

    def subset(self, rows: Ints) -> DatasetRows:
        other = copy.copy(self)
        other._chosen = SharedBytes(self._numbers()[rows].tobytes())
        other._labels = SharedBytes(self.labels[rows].tobytes())
        other.failed = np.flatnonzero(np.isin(rows, self.failed))
        other.subset_digest = ""
        if not np.array_equal(other._numbers(), np.arange(len(self._first))):
            other.subset_digest = hashlib.sha256(other._chosen.data).hexdigest()[:16]
        return other

    def wanting(self, wanted: Wanted) -> DatasetRows:
        """The same rows, with those columns among their ``values``. Raises KeyError for one that no row has."""
        other = copy.copy(self)
        if wanted.others or not all(name in self._first.column_names for name in wanted.names):
            other._first = self._origin.with_every_column()
        for name in wanted.names:
            if find_column(name, other.column_names) is None:
                raise KeyError(f"there is no column {name!r}, only {listing(other.column_names)}")
        if wanted.names:
            other._first = other._first.with_names(wanted.names)
        return other

    @property
    def column_names(self) -> Sequence[str]:
        """Of the columns that the rows hold."""
        return list(self._first.column_names)

    def failure(self, row: int) -> FailedRow | None:
        for packed in self._by_video:
            failure = packed.failure(self._number(row))
            if failure is not None:
                return failure
        return None

    def source(self, row: int) -> SourceLike:
        """Of the first video, as are ``shown_source`` and ``segment``."""
        return self._first.source(self._number(row))

    def sources(self, row: int) -> Any:
        """What ``several.read_rows`` takes as the source of the whole row."""
        if not self.videos:
            return self.source(row)
        number = self._number(row)
        videos = [Video(packed.source(number), packed.segment(number)) for packed in self._by_video]
        for video in videos:
            if isinstance(video.source, FailedRow):
                return video.source
        return Videos(dict(zip(self.videos, videos, strict=True)))

    def shown_sources(self, row: int) -> Any:
        """The row's source as its user knows it, or a dict of several."""
        if not self.videos:
            return self.shown_source(row)
        shown = (packed.shown_source(self._number(row)) for packed in self._by_video)
        return dict(zip(self.videos, shown, strict=True))

    def shown_source(self, row: int) -> Any:
        return self._first.shown_source(self._number(row))

    def segment(self, row: int) -> Segment | None:
        return self._first.segment(self._number(row))

    def values(self, row: int, storage_options: Mapping[str, Any] | None = None) -> RowValues:
        return self._first.values(self._number(row), storage_options or self._storage_options)

    def each_source(self, row: int) -> list[SourceLike]:
        """One for each of the row's videos."""
        return [packed.source(self._number(row)) for packed in self._by_video]

    def digest(self) -> str:
        """A hash of the rows in their order, which is the same on every machine."""
        return "".join(packed.digest() for packed in self._by_video) + self.subset_digest

    @property
    def _by_video(self) -> list[PackedRows]:
        return [self._first, *self._others]

    def _number(self, row: int) -> int:
        if self._chosen is None:
            return row
        return int(self._numbers()[row])

    def _numbers(self) -> Ints:
        if self._chosen is None:
            return np.arange(len(self._first))
        return np.frombuffer(self._chosen.data, np.int64)
