"""Writes the manifest of a prepared dataset."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from sureframe.audit.new_manifest import NewManifest
from sureframe.audit.prepare.output_record import OutputRecord
from sureframe.audit.prepare.parts import Part, Parts
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.readers.folders import PREPARED_MANIFEST
from sureframe.manifests.rows import Row

_AS_JSON = "manifest.jsonl"
_AS_PARQUET = "manifest.parquet"
MANIFEST_NAMES = (PREPARED_MANIFEST, _AS_JSON, _AS_PARQUET)

RecordOf = Callable[[Part], OutputRecord | None]


class PreparedManifest:
    """It reads the input's columns when it is made, so that a bad one stops the job before any work."""

    def __init__(self, manifest: Manifest, parts: Parts, folder: str) -> None:
        self._parts = parts
        self._new = NewManifest(manifest, keeps_secrets=False, keeps_spans=not parts.cuts_spans)
        names = [PREPARED_MANIFEST]
        # A CSV file holds only text, so columns of other types are also written in a format that keeps them.
        if manifest.is_parquet:
            names.append(_AS_PARQUET)
        elif not self._new.is_all_text:
            names.append(_AS_JSON)
        self._paths = [os.path.join(folder, name) for name in names]
        inputs = {os.path.realpath(name) for name in (manifest.path, *manifest.files)}
        for path in inputs.intersection(self._paths):
            raise ValueError(f"the new manifest would replace {path}: choose another output folder")

    def write(self, record_of: RecordOf) -> None:
        for path in self._paths:
            self._new.write(path, functools.partial(self._new_path, record_of))

    def _new_path(self, record_of: RecordOf, row: Row) -> str | None:
        if row.failure is not None:
            return None
        record = record_of(self._parts.of(row))
        if record is None or record.output is None or record.output_size is None:
            return None
        if record.output[0].isalnum():
            return record.output
        return (
            f"./{record.output}"  # This keeps a name from being read as a spreadsheet formula or a comment.
        )
