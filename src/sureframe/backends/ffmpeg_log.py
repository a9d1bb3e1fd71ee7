"""Finds the CUDA error behind a failure of FFmpeg's hwaccel, which only FFmpeg's log names."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import av
import av.logging

from sureframe.backends.cuda import errors
from sureframe.errors import DeviceError

_ABOUT_DEVICE = re.compile(r"CUDA_ERROR_|nvcuvid|Failed setup for format cuda|No decoder surfaces")


def _turn_log_on() -> None:
    """PyAV's log is global, and can't safely be turned off under other threads. If it was off, it stays silent."""
    level = av.logging.get_level()
    if level is None or level < av.logging.ERROR:
        logging.getLogger("libav").setLevel(logging.CRITICAL)
        av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)


@contextmanager
def device_errors() -> Iterator[None]:
    """Raise DeviceError if FFmpeg logs one in this block, even if it goes on with a surface's old pixels."""
    _turn_log_on()
    with av.logging.Capture() as logs:
        try:
            yield
        finally:
            text = " ".join(message for level, _, message in logs if level <= av.logging.ERROR)
            if _ABOUT_DEVICE.search(text):
                found = errors.from_text(text)
                raise DeviceError(found.reason, found.message)
