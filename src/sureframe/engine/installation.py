"""Notices that sureframe or PyAV was replaced on disk, after which new workers run other code than the caller."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import av

from sureframe import version

CHANGED = "sureframe or PyAV has changed on disk since this job started, as an upgrade does; restart the job"


def _snapshot() -> dict[str, tuple[int, int]]:
    found = {}
    own = (
        os.path.join(folder, name) for folder, _, names in _walk() for name in names if name.endswith(".py")
    )
    for path in (av.__file__, *own):
        with contextlib.suppress(OSError):
            stat = os.stat(path)
            found[path] = stat.st_size, stat.st_mtime_ns
    return found


def _walk() -> Iterator[tuple[str, list[str], list[str]]]:
    for entry in os.walk(os.path.dirname(version.__file__)):
        entry[1][:] = [name for name in entry[1] if name != "__pycache__"]
        yield entry


_at_import = _snapshot()
_has_changed = False


def has_changed(*, look_again: bool = False) -> bool:
    """Looking takes a millisecond, so it is done when a worker starts or meets an unforeseen error."""
    global _has_changed
    _has_changed = _has_changed or (look_again and _snapshot() != _at_import)
    return _has_changed
