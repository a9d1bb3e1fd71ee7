"""NVDEC's own verdict on each picture, as forwarder.c collects it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sureframe.backends.cuda import driver
from sureframe.backends.cuda.forwarder_build import LIBRARY
from sureframe.errors import DeviceError, Reason

NOT_BUILT = "sureframe was installed with no C compiler, so it can't see NVDEC's decode errors"
HOW_TO_BUILD = "Install gcc, and then reinstall sureframe with pip's --no-cache-dir and --force-reinstall."

# These two must match forwarder.c. DALI keeps timestamps in 32 bits, which bounds both.
_TAGS = 128
_TAG_SHIFT = 24

_PRINT_PATH = """
import ctypes, sys
function = ctypes.CDLL(sys.argv[1]).cuvidCreateDecoder
info = (ctypes.c_char_p * 4)()  # Dl_info, which starts with the library's path.
ctypes.CDLL(None).dladdr(function, info)
sys.stdout.buffer.write(info[0])
"""


def is_built() -> bool:
    return LIBRARY.exists()


class DecodeErrors:
    """Create it before anything loads the driver's libnvcuvid. Outside a worker it sees no errors."""

    def __init__(self, *, is_subprocess: bool) -> None:
        self._forwarder: ctypes.CDLL | None = None
        if is_subprocess:
            self._forwarder = _load_forwarder()
        # Tag 0 is for threads that have none.
        self._tags = itertools.cycle(range(1, _TAGS))

    @contextmanager
    def watch(self) -> Iterator[int]:
        """Raise DeviceError after the block, if NVDEC reported an error in one of the block's pictures.

        Those are the pictures that this thread decodes, and those of any stream whose timestamps count from the
        value that is yielded.
        """
        if self._forwarder is None:
            yield 0
            return
        tag = next(self._tags)
        self._forwarder.sureframe_tag_thread(tag)
        before = self._forwarder.sureframe_errors(tag)
        yield tag << _TAG_SHIFT
        if self._forwarder.sureframe_errors(tag) != before:
            raise DeviceError(Reason.DAMAGED, "NVDEC reported an error in a picture")


@functools.cache
def _load_forwarder() -> ctypes.CDLL | None:
    """None if it or the driver's library can't be loaded."""
    if not is_built():
        return None
    # The first library to be loaded under a name keeps that name. So another process looks for the driver's.
    found = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _PRINT_PATH, driver.NVCUVID], capture_output=True
    )
    if found.returncode:
        return None
    try:
        forwarder = ctypes.CDLL(os.fspath(LIBRARY))
    except OSError:
        return None
    if forwarder.sureframe_forward_to(found.stdout):
        raise DeviceError(Reason.NO_NVCUVID, f"{os.fsdecode(found.stdout)} can't be loaded")
    return forwarder
