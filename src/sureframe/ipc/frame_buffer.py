"""Where a sample's frames go. The engine asks for memory only once it knows which backend will decode."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sureframe.ipc.ring import RingOffset
from sureframe.picture.convert import Pixels
from sureframe.picture.output import ArraySpec


@dataclass(frozen=True, eq=False)
class Destination:
    pixels: Pixels
    shared: RingOffset | None = None
    """Where a worker process can write ``pixels`` directly. Without it, the caller copies them."""


class FrameBuffer(Protocol):
    def allocate(self, spec: ArraySpec) -> Destination:
        """Memory for one try at a sample. Any thread may call it, and calls it again after a fallback."""


class NewArray:
    """The frame buffer of a sample that stands alone."""

    def allocate(self, spec: ArraySpec) -> Destination:
        return Destination(np.empty(spec.shape, spec.dtype))
