"""Follows a scan's recorded input to the dataset's new place, so that a report finds it there."""

from __future__ import annotations

import os
from contextlib import closing, suppress

from sureframe.errors import SureframeError
from sureframe.jobs.relocation import Relocation
from sureframe.jobs.scanning import input_journal
from sureframe.jobs.store import Record, Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions
from sureframe.storage.redaction import redact
from sureframe.storage.sources import is_url, key_of


def moved_inputs(folder: str, places: Relocation) -> dict[str, Record]:
    """The new record of each scanned input that has moved, or whose root has, by the input's old name."""
    moved = {}
    with closing(Store.of(input_journal(folder))) as inputs:
        for record in inputs:
            name, reading = record["source"], record.get("reading", {})
            source, root = places.location(name), places.location(reading.get("root") or "")
            if source and _has_stayed(name, source):
                source = None
            if source or root:
                moved[name] = record | {
                    "source": redact(source or name),
                    "reading": reading | ({"root": redact(root)} if root else {}),
                    "time": record["time"] + 0.001,  # Which input was scanned last stays as it is.
                }
    return moved


def with_input(row: Record, inputs: dict[str, Record]) -> Record:
    return row | {"input": inputs[row["input"]]["source"]} if row.get("input") in inputs else row


def stale_input(folder: str, places: Relocation) -> str | None:
    """The input that was scanned last, if it names files under the old place, as one with absolute paths does."""
    with closing(Store.of(input_journal(folder))) as inputs:
        last = max(inputs, key=lambda record: float(record["time"]), default=None)
    if last is None or last.get("is_in_memory") or places.old == places.new or ".tar" in last["source"]:
        return None
    with suppress(OSError, ValueError, TypeError, SureframeError):
        manifest = Manifest(last["source"], ManifestOptions(**last["reading"]))
        if any(places.is_old(key_of(manifest.source(row))) for row in manifest):
            return str(last["source"])
    return None


def _has_stayed(old: str, new: str) -> bool:
    """A manifest may not have been copied with its videos, and no input but tar shards is read from a URL."""
    return ".tar" not in new if is_url(new) else os.path.exists(old) and not os.path.exists(new)
