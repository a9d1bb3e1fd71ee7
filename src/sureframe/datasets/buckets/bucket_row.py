"""How a row's bucket gets from a batch sampler to its dataset, in a plain DataLoader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class BucketRow(int):
    """A row's number. It pickles, and so reaches a DataLoader's workers."""

    in_bucket: Callable[[Any], Any]
    """Takes the dataset, and returns it with the bucket's size and length."""
