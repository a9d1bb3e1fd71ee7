"""Writes the manifest of a prepared dataset, with every column of the input."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

from sureframe.jobs.store import Store
from sureframe.manifests import writing
from sureframe.manifests.copying import Layout, WholeRows
from sureframe.manifests.manifest import Manifest
from sureframe.storage.parquet import open_parquet
from sureframe.storage.sources import key_of

MANIFEST, AS_JSON, AS_PARQUET = "manifest.csv", "manifest.jsonl", "manifest.parquet"


class PreparedManifest:
    """It reads the input's columns when it is made, so that a bad one stops the job before any work."""

    def __init__(self, manifest: Manifest, folder: str) -> None:
        self._rows, self._folder = WholeRows(manifest), folder
        self._layout = Layout(self._rows)
        self._is_parquet = bool(manifest.files) and all(file.endswith(".parquet") for file in manifest.files)
        # A CSV file holds only text, so columns of other types are also written in a format that keeps them.
        self._names = [
            MANIFEST,
            *([AS_PARQUET] if self._is_parquet else [AS_JSON] * (not self._layout.is_all_text)),
        ]
        inputs = {os.path.realpath(name) for name in (manifest.path, *manifest.files)}
        for path in inputs & {os.path.join(folder, name) for name in self._names}:
            raise ValueError(f"the new manifest would replace {path}: choose another output folder")

    def write(self, done: Store) -> None:
        writing.write_csv(self._path(MANIFEST), self._layout.header, filter(None, self._records(done)))
        if AS_JSON in self._names:
            writing.write_json_lines(self._path(AS_JSON), filter(None, self._records(done)))
        if AS_PARQUET in self._names:
            self._write_parquet(done)

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _records(self, done: Store) -> Iterator[dict[str, Any] | None]:
        """One for each row of the input. It is None if the row's video has no output."""
        for row in self._rows:
            found = done.get(key_of(self._rows.manifest.source(row))) or {}
            output = found["output"] if "output_size" in found else ""
            # "./" keeps a name from being read as a spreadsheet formula or a comment.
            yield (
                self._layout.record(row, output if output[0].isalnum() else f"./{output}") if output else None
            )

    def _write_parquet(self, done: Store) -> None:
        """Columns are copied as Arrow arrays, so they keep their types. One that holds the videos is left out."""
        files, layout = self._rows.manifest.files, self._layout
        with open_parquet(files[0]) as first:
            before = first.schema_arrow
        import pyarrow

        copied = {new: name for name, new in layout.renamed.items() if name not in layout.paths}
        if "label" in before.names and "label" not in layout.renamed:
            copied["label"] = "label"
        kinds = {"start": pyarrow.float64(), "end": pyarrow.float64()}
        kinds |= {new: before.field(name).type for new, name in copied.items() if name in before.names}
        schema = pyarrow.schema(
            [(name, kinds.get(name, pyarrow.string())) for name in layout.header],
            _features(before.metadata or {}, [name for new, name in copied.items() if new == name]),
        )
        records = self._records(done)

        def prepared(table: Any) -> Any:
            found = list(itertools.islice(records, table.num_rows))
            table = table.filter(pyarrow.array([record is not None for record in found], "bool"))
            return pyarrow.table(
                {
                    field.name: table[copied[field.name]]
                    if copied.get(field.name) in table.column_names
                    else pyarrow.array([record[field.name] for record in filter(None, found)], field.type)
                    for field in schema
                }
            )

        unread = [name for name in before.names if name not in copied.values()]
        writing.write_parquet(
            self._path(AS_PARQUET), schema, map(prepared, writing.row_groups(files, unread))
        )


def _features(metadata: dict[bytes, bytes], names: list[str]) -> dict[str, str] | None:
    """Hugging Face's description of those columns, which holds the names of the classes."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    kept = {name: features[name] for name in names if name in features}
    return {"huggingface": json.dumps({"info": {"features": kept}})} if kept else None
