"""Sees through Subset and ConcatDataset to the VideoDatasets in them."""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from sureframe.datasets.dataset import VideoDataset
from sureframe.sampling.timeline import Ints


class Members:
    """A row's *id* is its number in its VideoDataset, plus the rows of the VideoDatasets before that one."""

    def __init__(self, dataset: object) -> None:
        self.datasets: list[VideoDataset] = []
        self._starts = [0]
        self._ids = None if isinstance(dataset, VideoDataset) else self._flatten(dataset)
        if self._ids is None:
            self._flatten(dataset)
        self.rows = self._starts[-1] if self._ids is None else len(self._ids)
        self.has_repeats = self._ids is not None and len(np.unique(self._ids)) < self.rows

    def ids(self, positions: Ints) -> Ints:
        """The ids of the rows at those positions in the outer dataset. A position of -1 stays."""
        return positions if self._ids is None else np.where(positions < 0, -1, self._ids[positions])

    def locate(self, row_id: int) -> tuple[int, int]:
        """Which of the datasets has the row, and its number there."""
        member = bisect.bisect_right(self._starts, row_id) - 1
        return member, row_id - self._starts[member]

    def _flatten(self, dataset: Any) -> Ints:
        if isinstance(dataset, VideoDataset):
            self.datasets.append(dataset)
            self._starts.append(self._starts[-1] + len(dataset))
            return np.arange(*self._starts[-2:])
        if isinstance(dataset, Subset):
            return self._flatten(dataset.dataset)[np.asarray(dataset.indices, np.int64)]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([self._flatten(part) for part in dataset.datasets])
        raise ValueError(
            f"a {type(dataset).__name__} is not allowed as dataset: give a VideoDataset, or a Subset or "
            "ConcatDataset of them"
        )
