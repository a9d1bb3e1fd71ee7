"""Writes a manifest that has every column of a dataset's rows, and new paths."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from sureframe.jobs.credentials import without_secrets
from sureframe.jobs.store import Record
from sureframe.manifests import writing
from sureframe.manifests.copying import Layout, WholeRows
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Row
from sureframe.storage.parquet import open_parquet

NewPath = Callable[[Row], str | None]
"""Gives a row's path in the new manifest, or None to leave the row out. It is asked once for each row, in order."""


def is_parquet(manifest: Manifest) -> bool:
    return bool(manifest.files) and all(file.lower().endswith(".parquet") for file in manifest.files)


class NewManifest:
    """Without ``keeps_secrets``, each URL in a column loses its credentials."""

    def __init__(self, manifest: Manifest, *, keeps_secrets: bool) -> None:
        self._rows = WholeRows(manifest)
        self._layout = Layout(self._rows)
        self._keeps_secrets = keeps_secrets
        self.is_from_parquet = is_parquet(manifest)
        self.is_all_text = self._layout.is_all_text

    def write(self, path: str, new_path: NewPath) -> None:
        """The name says the format: JSON Lines, Parquet if the input is Parquet too, or else CSV."""
        records = self._records(new_path)
        if path.lower().endswith(".parquet"):
            self._write_parquet(path, records)
        elif path.lower().endswith((".json", ".jsonl", ".ndjson")):
            writing.write_json_lines(path, filter(None, records))
        else:
            writing.write_csv(path, self._layout.header, filter(None, records))

    def _records(self, new_path: NewPath) -> Iterator[Record | None]:
        """One for each row of the input. It is None for a row that is left out."""
        for row in self._rows:
            path = new_path(row)
            if path is None:
                yield None
            elif self._keeps_secrets:
                yield self._layout.record(row, path)
            else:
                yield without_secrets(self._layout.record(row, path))

    def _write_parquet(self, path: str, records: Iterator[Record | None]) -> None:
        """Columns are copied as Arrow arrays, so they keep their types. One that holds the videos is left out."""
        files = self._rows.manifest.files
        layout = self._layout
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

        def rewritten(table: Any) -> Any:
            found = list(itertools.islice(records, table.num_rows))
            kept = [record for record in found if record is not None]
            table = table.filter(pyarrow.array([record is not None for record in found], "bool"))
            columns = {}
            for field in schema:
                if copied.get(field.name) in table.column_names:
                    columns[field.name] = self._copy_of(table[copied[field.name]])
                else:
                    columns[field.name] = pyarrow.array([record[field.name] for record in kept], field.type)
            return pyarrow.table(columns)

        unread = [name for name in before.names if name not in copied.values()]
        writing.write_parquet(path, schema, map(rewritten, writing.row_groups(files, unread)))

    def _copy_of(self, column: Any) -> Any:
        import pyarrow

        if self._keeps_secrets or "string" not in str(column.type):
            return column
        values = column.to_pylist()
        cleaned = without_secrets(values)
        if cleaned == values:
            return column
        return pyarrow.array(cleaned, column.type)


def _features(metadata: dict[bytes, bytes], names: list[str]) -> dict[str, str] | None:
    """Hugging Face's description of those columns, which holds the names of the classes."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    kept = {name: features[name] for name in names if name in features}
    return {"huggingface": json.dumps({"info": {"features": kept}})} if kept else None
