"""The record of each input that was scanned into a folder, by which a report reads it again."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

from sureframe.audit.store import Record, Store
from sureframe.ledger.journal import Journal
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions
from sureframe.storage.keys.redaction import HIDDEN, redact
from sureframe.storage.sources import is_url

FORMAT_VERSION = 1
EVERY_SPLIT = "all"
_READING = ("root", "path", "label", "start", "end", "format")
"""The keys of a record's ``reading``. Earlier releases, which may share the folder, fail on any other."""


def input_journal(folder: str) -> Journal:
    return Journal(os.path.join(folder, "scan"), "inputs", FORMAT_VERSION)


@dataclass(frozen=True)
class ScannedInput:
    """Its ``path`` and its root hold no secret."""

    path: str
    reading: ManifestOptions
    is_in_memory: bool
    skipped: Mapping[str, int]
    """What the input holds that is not a row, by cause."""
    time: float
    files: int = 0
    """How many it lists, which shows whether its scan has finished. Earlier releases did not store it."""

    @classmethod
    def of(cls, manifest: Manifest, files: int, time: float, *, is_in_memory: bool) -> ScannedInput:
        """Call it once the manifest's rows have been read."""
        root = manifest.options.root
        if root is not None and is_url(root):
            root = redact(root)
        elif root is not None:
            root = os.path.abspath(os.path.expanduser(root))
        reading = replace(manifest.options, root=root)
        skipped = dict(manifest.tally.skipped)
        return cls(redact(manifest.path), reading, is_in_memory, skipped, time, files)

    @classmethod
    def from_record(cls, record: Record) -> ScannedInput:
        stored = record.get("reading", {})
        reading = ManifestOptions(
            **{name: stored.get(name) for name in _READING},
            split=record.get("split", EVERY_SPLIT),
            images=record.get("images", False),
        )
        path = record["source"].removesuffix(_suffix(reading))
        # Earlier releases stored a root though none was given.
        if reading.root in (path, os.path.dirname(path), ""):
            reading = replace(reading, root=None)
        is_in_memory = bool(record.get("is_in_memory"))
        return cls(
            path, reading, is_in_memory, record.get("skipped", {}), record["time"], record.get("files", 0)
        )

    def to_record(self) -> Record:
        return {
            "source": self.name,
            "time": self.time,
            "reading": {name: getattr(self.reading, name) for name in _READING},
            "split": self.reading.split,
            "images": self.reading.images,
            "is_in_memory": self.is_in_memory,
            "skipped": dict(self.skipped),
            "files": self.files,
        }

    @property
    def name(self) -> str:
        """What a scan's rows call it. Each split of a dataset is an input of its own."""
        return self.path + _suffix(self.reading)

    @property
    def can_be_read(self) -> bool:
        """Rows under a root that has lost its signature can't be opened, but they still have their keys."""
        root = self.reading.root or ""
        return not self.is_in_memory and HIDDEN not in self.path and redact(root) == root

    def manifest(self) -> Manifest:
        return Manifest(self.path, self.reading)


def name_of(manifest: Manifest) -> str:
    """What a scan of it would call it."""
    return redact(manifest.path) + _suffix(manifest.options)


def scanned_inputs(folder: str) -> list[ScannedInput]:
    """Those that were scanned last come last. Inputs that were scanned together have one time."""
    with closing(Store.of(input_journal(folder))) as records:
        return sorted(map(ScannedInput.from_record, records), key=lambda scanned: scanned.time)


def _suffix(reading: ManifestOptions) -> str:
    if reading.split in (None, EVERY_SPLIT):
        return ""
    return f"/{reading.split}"
