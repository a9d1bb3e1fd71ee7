"""Writes the manifest of a prepared dataset."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from sureframe.audit.new_manifest import NewManifest
from sureframe.manifests.folders import PREPARED_MANIFEST
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Row
from sureframe.storage.sources import key_of

_AS_JSON = "manifest.jsonl"
_AS_PARQUET = "manifest.parquet"
MANIFEST_NAMES = (PREPARED_MANIFEST, _AS_JSON, _AS_PARQUET)

OutputOf = Callable[[str], str | None]
"""Gives the path within the output folder for a source's key, or None if the source has no output."""


class PreparedManifest:
    """It reads the input's columns when it is made, so that a bad one stops the job before any work."""

    def __init__(self, manifest: Manifest, folder: str) -> None:
        self._manifest = manifest
        self._new = NewManifest(manifest, keeps_secrets=False)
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

    def write(self, output_of: OutputOf) -> None:
        for path in self._paths:
            self._new.write(path, functools.partial(self._new_path, output_of))

    def _new_path(self, output_of: OutputOf, row: Row) -> str | None:
        if row.failure is not None:
            return None
        output = output_of(key_of(self._manifest.source(row)))
        if output is None or output[0].isalnum():
            return output
        return f"./{output}"  # This keeps a name from being read as a spreadsheet formula or a comment.
