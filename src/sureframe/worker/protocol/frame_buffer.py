"""Where a read's frames go in the caller's process."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec


class SharedPlace(NamedTuple):
    """A place in an anonymous file of the caller's, where a worker process can put frames by itself."""

    descriptor: int
    offset: int
    row: ArraySpec | None
    """The one array that fits, in a row of a batch. A stream's ring has None, and takes any."""


class FrameBuffer(Protocol):
    def allocate(self, spec: ArraySpec) -> Pixels:
        """Memory for one try at a read. Any thread may call it, and calls it again after a fallback."""

    def shared(self) -> SharedPlace | None:
        """Where the memory that ``allocate`` gives can be written from another process, if it can."""


class NewArray:
    """The frame buffer of a read that stands alone."""

    def allocate(self, spec: ArraySpec) -> Pixels:
        return np.empty(spec.shape, spec.dtype)

    def shared(self) -> None:
        return None
