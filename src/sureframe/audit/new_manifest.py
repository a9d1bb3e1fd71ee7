"""Writes a manifest that has every column of a dataset's rows, and new paths."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

from sureframe.audit.parquet_rows import place_of, schema_of, tables_at
from sureframe.audit.store import Record
from sureframe.manifests import writing
from sureframe.manifests.layout import Layout
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import EVERY_COLUMN, Row
from sureframe.storage.keys.credentials import without_secrets

NewPath = Callable[[Row], str | None]
"""Gives a row's path in the new manifest, or None to leave the row out. It is asked once for each row, in order."""


class NewManifest:
    """Without ``keeps_secrets``, each URL in a column loses its credentials."""

    def __init__(self, manifest: Manifest, *, keeps_secrets: bool, keeps_spans: bool = True) -> None:
        self._manifest = manifest.wanting(EVERY_COLUMN)
        self._layout = Layout(self._manifest, keeps_spans=keeps_spans)
        self._keeps_secrets = keeps_secrets
        self.is_all_text = self._layout.is_all_text

    def write(self, path: str, new_path: NewPath) -> None:
        """The name says the format: JSON Lines, Parquet if the input is Parquet too, or else CSV."""
        rows = self._rows(new_path)
        records = (record for _, record in rows)
        if path.lower().endswith(".parquet"):
            self._write_parquet(path, rows)
        elif path.lower().endswith((".json", ".jsonl", ".ndjson")):
            writing.write_json_lines(path, records)
        else:
            writing.write_csv(path, self._layout.header, records)

    def _rows(self, new_path: NewPath) -> Iterator[tuple[Row, Record]]:
        for row in self._manifest:
            path = new_path(row)
            if path is None:
                continue
            record = self._layout.record(row, path)
            if not self._keeps_secrets:
                record = without_secrets(record) | {"path": path}
            yield row, record

    def _write_parquet(self, path: str, rows: Iterator[tuple[Row, Record]]) -> None:
        """Columns are copied as Arrow arrays, so they keep their types. One that holds the videos is left out."""
        import pyarrow

        layout = self._layout
        schemas = [schema_of(self._manifest.local(file)) for file in layout.files]
        before = pyarrow.unify_schemas(schemas, promote_options="permissive")
        class_names = self._manifest.class_names()
        # For each column that is copied, its name in the input.
        copied = {new: name for name, new in layout.renamed.items() if name not in layout.paths}
        if "label" not in layout.renamed and not class_names:
            copied["label"] = "label"
        copied = {new: name for new, name in copied.items() if name in before.names}
        kinds = {"start": pyarrow.float64(), "end": pyarrow.float64()}
        kinds |= {new: before.field(name).type for new, name in copied.items()}
        features = _features(before.metadata or {}, [name for new, name in copied.items() if new == name])
        if class_names:
            # Each file may number its classes in its own way, and the rows have them as one list.
            kinds["label"] = pyarrow.int64()
            features["label"] = {"names": class_names, "_type": "ClassLabel"}
        metadata = None
        if features:
            metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        fields = [(name, kinds.get(name, pyarrow.string())) for name in layout.header]
        schema = pyarrow.schema(fields, metadata)

        def tables() -> Iterator[Any]:
            places = ((place_of(self._manifest, row), record) for row, record in rows)
            for table, records in tables_at(places, copied.values()):
                columns = {}
                for name in layout.header:
                    if copied.get(name) in table.column_names:
                        columns[name] = self._copy_of(table[copied[name]])
                    else:
                        columns[name] = _column([record[name] for record in records], schema.field(name).type)
                yield pyarrow.table(columns)

        writing.write_parquet(path, schema, tables())

    def _copy_of(self, column: Any) -> Any:
        import pyarrow

        if self._keeps_secrets or "string" not in str(column.type):
            return column
        values = column.to_pylist()
        cleaned = without_secrets(values)
        if cleaned == values:
            return column
        return pyarrow.array(cleaned, column.type)


def _column(values: list[Any], kind: Any) -> Any:
    """The values may be text or numbers, as labels are. Arrow converts them from text."""
    import pyarrow

    if all(value is None for value in values):
        return pyarrow.nulls(len(values), kind)
    texts: list[str | None] = [None] * len(values)
    for row, value in enumerate(values):
        if value is not None:
            texts[row] = str(value)
    return pyarrow.array(texts).cast(kind)


def _features(metadata: dict[bytes, bytes], names: list[str]) -> dict[str, Any]:
    """Hugging Face's description of those columns."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {name: features[name] for name in names if name in features}
