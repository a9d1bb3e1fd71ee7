"""Finds the CUDA error behind a failure of FFmpeg's hwaccel, which only FFmpeg's log names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import av
import av.logging

from sureframe.errors import DeviceError
from sureframe.forks import Locked
from sureframe.gpu import errors

_ABOUT_DEVICE = re.compile(r"CUDA_ERROR_|nvcuvid|Failed setup for format cuda|No decoder surfaces")


class _LogSwitch(Locked):
    """PyAV's log settings are global, so they are changed only while some session decodes."""

    _users = 0

    @contextmanager
    def on(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = av.logging.get_level(), av.logging.get_skip_repeated()
                av.logging.set_level(max(av.logging.ERROR, self._before[0] or 0))
                av.logging.set_skip_repeated(False)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    av.logging.set_level(self._before[0])
                    av.logging.set_skip_repeated(self._before[1])


_switch = _LogSwitch()


@contextmanager
def device_errors() -> Iterator[None]:
    """Raise DeviceError if FFmpeg logs one in this block, even if it goes on with a surface's old pixels."""
    with _switch.on(), av.logging.Capture() as logs:
        try:
            yield
        finally:
            text = " ".join(message for level, _, message in logs if level <= av.logging.ERROR)
            if _ABOUT_DEVICE.search(text):
                found = errors.from_text(text)
                raise DeviceError(found.reason, found.message)
