"""Tells a shortage of memory from damage. When an allocation fails, FFmpeg often reports invalid data."""

from __future__ import annotations

import mmap

from sureframe.errors import MachineError, Reason

UNKNOWN_PIXELS = 3840 * 2160
"""The frame size to assume of a stream that doesn't say."""
_SPARE_BYTES = 64 << 20
_BYTES_PER_PIXEL = 48
"""A full DPB of 16 frames, with their motion vectors."""


def require(pixels: int) -> None:
    """Call this before blaming a file. It raises unless this process could still decode frames of that size.

    The memory is reserved but never touched, so the test costs nothing and can't bring on the OOM killer.
    """
    size = _SPARE_BYTES + _BYTES_PER_PIXEL * pixels
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        message = (
            f"decoding failed, and the process can't get {size >> 20} MiB more memory; check `ulimit -v`"
        )
        raise MachineError(Reason.OUT_OF_MEMORY, message) from None
