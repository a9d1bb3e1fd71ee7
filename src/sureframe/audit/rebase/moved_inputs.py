"""Follows a scan's recorded input to the dataset's new place, so that a report finds it there."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace

from sureframe.audit.rebase.relocation import Relocation
from sureframe.audit.scan.inputs import ScannedInput, scanned_inputs
from sureframe.errors import SureframeError
from sureframe.manifests.files import is_shard
from sureframe.storage.keys.redaction import redact
from sureframe.storage.sources import is_url, key_of

_TICK = 0.001


def moved_inputs(folder: str, places: Relocation) -> dict[str, ScannedInput]:
    """Each scanned input that has moved, or whose root has, as it is now, by its old name."""
    moved = {}
    for scanned in scanned_inputs(folder):
        root = scanned.reading.root
        new_path = places.location(scanned.path)
        if new_path is not None and _has_stayed(scanned.path, new_path):
            new_path = None
            if root is None and os.path.isfile(scanned.path):
                root = os.path.dirname(scanned.path)
        new_root = None
        if root:
            new_root = places.location(root)
        now = scanned
        if new_path is not None:
            now = replace(now, path=redact(new_path))
        if new_root is not None:
            now = replace(now, reading=replace(now.reading, root=redact(new_root)))
        if now != scanned:
            # Which input was scanned last stays as it is.
            moved[scanned.name] = replace(now, time=scanned.time + _TICK)
    return moved


def stale_input(folder: str, places: Relocation) -> str | None:
    """The input that was scanned last, if it names files under the old place, as one with absolute paths does."""
    inputs = scanned_inputs(folder)
    if not inputs or places.old == places.new:
        return None
    last = inputs[-1]
    if not last.can_be_read or is_shard(last.path):
        return None
    with suppress(OSError, ValueError, SureframeError):
        manifest = last.manifest()
        if any(places.is_old(key_of(manifest.source(row))) for row in manifest):
            return last.path
    return None


def _has_stayed(old: str, new: str) -> bool:
    """A manifest may not have been copied with its videos, and no input but tar shards is read from a URL."""
    if is_url(new):
        return not is_shard(new)
    return os.path.exists(old) and not os.path.exists(new)
