"""Lays out a new manifest for a dataset's rows, with new paths and every column."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection
from typing import Any

from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Row
from sureframe.storage.sources import is_url


class Layout:
    """The new manifest's columns: ``path``, ``label``, ``start`` and ``end`` if there are spans, and then the rest.

    A column that held the path gets the new one. A column that has one of those four names but holds something else
    is kept as ``original_`` and its name.
    """

    def __init__(self, manifest: Manifest, *, keeps_spans: bool = True) -> None:
        """The manifest must want every column. Without ``keeps_spans``, each new file is just its row's span."""
        options = manifest.options
        self._keeps_spans = keeps_spans
        self.is_all_text = True
        """Whether a CSV file holds every value as it is."""
        self.paths: set[str] = set()
        """The input's columns that held the path."""
        names: dict[str, None] = {}
        files: dict[str, None] = {}
        has_spans = bool(options.start or options.end)
        has_other_label = False
        labels: set[str] = set()
        for row in manifest:
            if row.label is not None and manifest.has_class_folders:
                labels.add(row.label)
            if row.failure is not None:
                continue
            values = row.values or {}
            files[row.file] = None
            has_spans |= row.segment is not None
            has_other_label |= _text(values.get("label")) not in ("", row.label)
            for name, value in values.items():
                if name not in names:
                    names[name] = None
                    self.paths.add(name)
                if name in self.paths and not _is_path(value, row):
                    self.paths.remove(name)
                if name != "label" and not isinstance(value, str | None):
                    self.is_all_text = False
        self.files = [file for file in files if file] or manifest.files
        """The input's files that have a good row."""
        self._class_ids = _ids_of_numbered_folders(manifest, labels)
        is_own = {"path": "path" in self.paths, "label": not has_other_label}
        if has_spans:
            # They stay, though blank, where spans are cut. No other column is then taken for a span.
            is_own["start"] = keeps_spans and options.start in (None, "start")
            is_own["end"] = keeps_spans and options.end in (None, "end")
        self.roles = list(is_own)
        if not keeps_spans:
            # Read with the same start= and end=, the new manifest must not cut its files a second time.
            is_own |= dict.fromkeys(filter(None, (options.start, options.end)), False)
        self.renamed: dict[str, str] = {}
        """The new name of each of the input's other columns."""
        for name in names:
            if name not in is_own:
                self.renamed[name] = name
            elif not is_own[name]:
                self.renamed[name] = free_name(name, names)

    @property
    def header(self) -> list[str]:
        return [*self.roles, *self.renamed.values()]

    def record(self, row: Row, path: str) -> dict[str, Any]:
        values = row.values or {}
        record: dict[str, Any] = {"path": path, "label": row.label}
        if row.label and _text(values.get("label")) == row.label:
            record["label"] = values["label"]  # A number stays one.
        if row.label in self._class_ids:
            record["label"] = self._class_ids[row.label]
        if "start" in self.roles:
            record["start"] = None
            record["end"] = None
            if row.segment and self._keeps_spans:
                record["start"] = row.segment.start
                record["end"] = row.segment.end
        for name, new in self.renamed.items():
            if name in self.paths:
                record[new] = path
            else:
                record[new] = values.get(name)
        return record


def _ids_of_numbered_folders(manifest: Manifest, labels: set[str]) -> dict[str, int]:
    """A folder called 10 is a class like any other, but in a manifest its name would be read as the id 10."""
    if not labels or not all(map(str.isdecimal, labels)):
        return {}
    names = sorted(labels.union(manifest.other_classes()))
    return {name: number for number, name in enumerate(names)}


def _is_path(value: object, row: Row) -> bool:
    """A URL is kept, since it says where the video came from."""
    if isinstance(value, dict) and value.get("bytes", True) is None:
        value = value.get("path")
    if not isinstance(value, str | os.PathLike):
        return False
    text = os.fsdecode(value).strip()
    if not text or is_url(text):
        return False
    # A reader may have put the manifest's folder in front.
    return row.path == text or (bool(row.file) and row.path.endswith(f"/{text.removeprefix('./')}"))


def _text(value: Any) -> str:
    if hasattr(value, "item") and not getattr(value, "ndim", 0):
        value = value.item()
    if value is None:
        return ""
    if isinstance(value, bool):
        value = int(value)
    return str(value).strip()


def free_name(name: str, taken: Collection[str]) -> str:
    candidates = ("original_" * count + name for count in itertools.count(1))
    return next(new for new in candidates if new not in taken)
