"""Reads the records of Parquet files, DataFrames and Hugging Face datasets. Videos stored in them stay there."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any

from sureframe.manifests.columns import is_known_name
from sureframe.manifests.rows import BadLine, ManifestOptions, Wanted
from sureframe.storage import parquet
from sureframe.storage.named import Cell

Records = Iterator[tuple[int, dict[str, Any]]]

_BATCH_ROWS = 4096


def is_hugging_face(value: object) -> bool:
    return all(hasattr(value, name) for name in ("features", "with_format", "select_columns", "__len__"))


def is_table(value: object) -> bool:
    """A DataFrame of pandas or Polars, or an Arrow table."""
    return any(hasattr(value, name) for name in ("itertuples", "iter_rows", "to_batches"))


def table_records(table: Any) -> Records:
    if hasattr(table, "itertuples"):
        names = list(map(str, table.columns))
        plain = table.astype(object).where(table.notna(), None)
        return enumerate(
            dict(zip(names, row, strict=True)) for row in plain.itertuples(index=False, name=None)
        )
    if hasattr(table, "iter_rows"):
        return enumerate(table.iter_rows(named=True))
    return enumerate(record for batch in table.to_batches(_BATCH_ROWS) for record in batch.to_pylist())


def parquet_records(path: str, options: ManifestOptions, wanted: Wanted) -> Records:
    with parquet.open_parquet(path) as file:
        schema, number = file.schema_arrow, 0
        names, media = _columns_to_read(schema, options, wanted)
        for group in range(file.num_row_groups):
            # A column that has bytes in every row need not be read until a row is sampled.
            full = [name for name in media if _has_no_nulls(file.metadata.row_group(group), name)]
            read = [name for name in names if name not in full]
            for batch in file.iter_batches(_BATCH_ROWS, [group], read, use_threads=False):
                for record in _without_bytes(batch, media):
                    for name in media:
                        if record.get(name, True) is True:
                            url = f"parquet://{name}/{number}::{path}"
                            record[name] = Cell(url, functools.partial(parquet.read_cell, name, number, path))
                    yield number, record
                    number += 1


def hugging_face_records(dataset: Any, options: ManifestOptions, wanted: Wanted) -> Records:
    """The Arrow format leaves a Video feature undecoded."""
    names, media = _columns_to_read(dataset.features.arrow_schema, options, wanted)
    columns = {name: dataset.select_columns([name]).with_format("arrow") for name in media}
    batches = dataset.select_columns(names).with_format("arrow").iter(256 if media else _BATCH_ROWS)
    for number, record in enumerate(record for batch in batches for record in _without_bytes(batch, media)):
        for name in media:
            if record[name] is True:
                label = f"dataset {dataset._fingerprint}, {name} of row {number}"
                record[name] = Cell(label, functools.partial(_dataset_cell, columns[name], number))
        yield number, record


def class_names(source: Any, options: ManifestOptions) -> list[str] | None:
    """The names of a ClassLabel feature, in a Hugging Face dataset or a Parquet file that one wrote."""
    if isinstance(source, str):
        with parquet.open_parquet(source) as file:
            schema = file.schema_arrow
    else:
        schema = source.features.arrow_schema
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    labels = [name for name in schema.names if name == options.label] or [
        name for name in schema.names if not options.label and is_known_name(name, options, "label")
    ]
    chosen = "label" if "label" in labels else labels[0] if len(labels) == 1 else ""
    feature = features.get(chosen)
    return feature.get("names") if isinstance(feature, dict) else None


def _dataset_cell(column: Any, row: int) -> bytes:
    return parquet.cell_bytes(column[row].column(0)[0].as_py())


def _columns_to_read(schema: Any, options: ManifestOptions, wanted: Wanted) -> tuple[list[str], list[str]]:
    """The columns that are needed, and those of them that may hold the video's bytes."""
    for name in wanted.names:
        if name not in schema.names:
            raise BadLine(0, f"columns= asks for {name!r}, but there are only {schema.names}")
    media = [field.name for field in schema if field.name not in wanted.names and _holds_bytes(field.type)]
    needed = [
        name
        for name in schema.names
        if is_known_name(name, options) or name in (*wanted.names, *media, "split")
    ]
    # With every column, an error can list them all.
    finds_path = media or any(is_known_name(name, options, "path") for name in needed)
    is_all = wanted.others or not finds_path
    return schema.names if is_all else needed, media


def _holds_bytes(kind: Any) -> bool:
    parts = {kind.field(number).name for number in range(kind.num_fields)}
    return parts == {"bytes", "path"} if parts else "binary" in str(kind)


def _has_no_nulls(group: Any, name: str) -> bool:
    chunks = (group.column(number) for number in range(group.num_columns))
    chunk = next(one for one in chunks if one.path_in_schema in (name, f"{name}.bytes"))
    return (
        chunk.statistics is not None and chunk.statistics.has_null_count and not chunk.statistics.null_count
    )


def _without_bytes(batch: Any, media: list[str]) -> list[dict[str, Any]]:
    """The batch's records, with True for a video that is stored in the table, and the path for one that isn't."""
    import pyarrow.compute

    records: list[dict[str, Any]] = [{} for _ in range(batch.num_rows)]
    for name in batch.schema.names:
        column = batch.column(name)
        if name not in media:
            values = column.to_pylist()
        elif column.type.num_fields:
            stored, paths = (pyarrow.compute.struct_field(column, field) for field in ("bytes", "path"))
            values = [
                has or path
                for has, path in zip(stored.is_valid().to_pylist(), paths.to_pylist(), strict=True)
            ]
        else:
            values = [has or None for has in column.is_valid().to_pylist()]
        for record, value in zip(records, values, strict=True):
            record[name] = value
    return records
