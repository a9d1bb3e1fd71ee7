"""Sees through Subset and ConcatDataset to the VideoDatasets in them."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from sureframe.api.decoder import reader_of
from sureframe.datasets.dataset import VideoDataset
from sureframe.datasets.epochs.order import PADDING
from sureframe.events import emit
from sureframe.media.audio.options import require_stackable
from sureframe.sampling.timeline import Ints

T = TypeVar("T")


class Members:
    """A row's *id* is its number in its VideoDataset, plus the rows of the VideoDatasets before that one."""

    def __init__(self, dataset: object) -> None:
        self.datasets: list[VideoDataset] = []
        self._starts = [0]
        ids = self._flatten(dataset)
        self.rows = len(ids)
        self._ids = None
        if not isinstance(dataset, VideoDataset):
            self._ids = ids

    def ids(self, positions: Ints) -> Ints:
        """The ids of the rows at those positions in the outer dataset. PADDING stays."""
        if self._ids is None:
            return positions
        return np.where(positions == PADDING, PADDING, self._ids[positions])

    def locate(self, row_id: int) -> tuple[int, int]:
        """Which of the datasets has the row, and its number there."""
        member = bisect.bisect_right(self._starts, row_id) - 1
        return member, row_id - self._starts[member]

    def member_numbers(self, ids: Ints) -> Ints:
        return np.searchsorted(self._starts, ids, side="right") - 1

    def failed_at_listing(self, row_id: int) -> bool:
        """Whether the manifest itself showed the row to be bad, as for a download that failed."""
        member, row = self.locate(row_id)
        return self.datasets[member]._packed_rows.failure(row) is not None

    @cached_property
    def failed_ids(self) -> Ints:
        """The rows that failed at listing."""
        pairs = zip(self._starts, self.datasets, strict=False)
        return np.concatenate([start + dataset._packed_rows.failed for start, dataset in pairs])

    @cached_property
    def digest(self) -> str:
        """It differs if the rows, their labels or their order do."""
        digest = hashlib.sha256()
        for dataset in self.datasets:
            digest.update(dataset._packed_rows.digest().encode())
        digest.update(self.ids(np.arange(self.rows)).tobytes())
        return digest.hexdigest()[:8]

    @cached_property
    def subsets(self) -> str:
        """It differs if other rows of the same datasets are chosen. Unlike ``digest``, it takes no time."""
        digest = hashlib.sha256(b"" if self._ids is None else self._ids.tobytes())
        for dataset in self.datasets:
            digest.update(dataset._packed_rows.subset_digest.encode())
        return digest.hexdigest()[:8]

    def chosen(self, name: str, values: Iterable[T | None]) -> T | None:
        """The one value that the datasets give an option which the loader needs for all of them."""
        found = list(dict.fromkeys(value for value in values if value is not None))
        if len(found) > 1:
            raise ValueError(
                f"the datasets differ in {name} ({found[0]!r} and {found[1]!r}): give the loader its own {name}="
            )
        if not found:
            return None
        return found[0]

    def require_alike(self, *, stacks: bool) -> None:
        """Refuse datasets whose clips or labels would go wrong in one batch."""
        readers = [reader_of(dataset.decoder) for dataset in self.datasets]
        settings = [reader.engine.settings for reader in readers]
        options: dict[str, list[Any]] = {
            "path": [sorted(dataset._packed_rows.videos) for dataset in self.datasets],
            "audio": [one.audio for one in settings],
            "device": [reader.converter._device for reader in readers],
        }
        # A transform may make them alike.
        if stacks and all(dataset.transform is None for dataset in self.datasets):
            options["layout"] = [one.layout for one in settings]
            options["dtype"] = [reader.converter._dtype for reader in readers]
        for name, values in options.items():
            for value in values:
                if value != values[0]:
                    raise ValueError(
                        f"the datasets differ in {name} ({values[0]} and {value}), but their clips share a batch: "
                        f"give them the same {name}="
                    )
        if stacks:
            require_stackable(settings[0].audio)
        self._require_same_classes()

    def _require_same_classes(self) -> None:
        fix = "Give every dataset the same classes=."
        id_of: dict[str, int] = {}
        for dataset in self.datasets:
            for name, number in dataset._packed_rows.class_ids.items():
                if id_of.setdefault(name, number) != number:
                    raise ValueError(
                        f"the class {name!r} is {id_of[name]} in one dataset and {number} in another. {fix}"
                    )
        # One dataset may give two names one id on purpose, and labels may be of no use to the job at all.
        is_from_one = any(id_of == dataset._packed_rows.class_ids for dataset in self.datasets)
        if len(set(id_of.values())) < len(id_of) and not is_from_one:
            emit("warning", "classes_overlap", message="different classes have the same label", fix=fix)

    def _flatten(self, dataset: Any) -> Ints:
        _require_plain(dataset)
        if isinstance(dataset, VideoDataset):
            self.datasets.append(dataset)
            self._starts.append(self._starts[-1] + len(dataset))
            return np.arange(*self._starts[-2:])
        if isinstance(dataset, Subset):
            return self._flatten(dataset.dataset)[_row_numbers(dataset.indices)]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([self._flatten(part) for part in dataset.datasets])
        raise ValueError(
            f"a {type(dataset).__name__} is not allowed as dataset: give a VideoDataset, or a Subset or "
            "ConcatDataset of them. A VideoLoader also takes a VideoStream"
        )


def _require_plain(dataset: object) -> None:
    """The loader reads the rows itself, so whatever a subclass does to its items would be left out."""
    for kind in (VideoDataset, Subset, ConcatDataset):
        if isinstance(dataset, kind) and type(dataset).__getitem__ is not kind.__getitem__:
            raise ValueError(
                f"a {type(dataset).__name__} is not allowed as dataset, since a VideoLoader would never call its "
                "__getitem__: do that work in transform= or on the batch, or use a plain DataLoader"
            )


def _row_numbers(indices: Any) -> Ints:
    numbers = np.asarray(indices)
    if numbers.size and numbers.dtype == bool:
        raise ValueError("a Subset's indices must be row numbers, and not a mask: give np.flatnonzero(mask)")
    return numbers.astype(np.int64)
