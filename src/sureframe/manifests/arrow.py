"""Reads the rows of Parquet files, DataFrames and Hugging Face datasets. Videos stored in them stay there."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sureframe.manifests import files, spans
from sureframe.manifests.columns import Columns, is_known_name, picture_columns, usual_columns
from sureframe.manifests.records import Record, may_be_media, record_rows, video_column
from sureframe.manifests.rows import BadLine, Listed, ManifestOptions, Wanted, find_column
from sureframe.storage.members import parquet
from sureframe.storage.named import Cell

_BATCH_ROWS = 4096
_BATCH_VIDEOS = 64
_LARGEST_ROW_GROUP = 64 << 20
"""The most rows that pyarrow writes to a group. A damaged footer may claim any number."""
_STORED = object()
"""In a record, it stands for bytes that are left in the table."""


def is_hugging_face(value: object) -> bool:
    return all(hasattr(value, name) for name in ("features", "with_format", "select_columns", "__len__"))


def is_streaming(value: object) -> bool:
    """Whether it is Hugging Face's IterableDataset, or a dict of them."""
    return any(
        kind.__name__ in ("IterableDataset", "IterableDatasetDict") for kind in _hugging_face_types(value)
    )


def _hugging_face_types(value: object) -> list[type]:
    return [kind for kind in type(value).__mro__ if kind.__module__.startswith("datasets.")]


def is_table(value: object) -> bool:
    """A DataFrame of pandas or Polars, or an Arrow table."""
    return any(hasattr(value, name) for name in ("itertuples", "iter_rows", "to_batches"))


def table_records(table: Any) -> Iterator[Record]:
    if hasattr(table, "itertuples"):
        names = list(map(str, table.columns))
        plain = table.astype(object).where(table.notna(), None)
        return enumerate(
            dict(zip(names, row, strict=True)) for row in plain.itertuples(index=False, name=None)
        )
    if hasattr(table, "iter_rows"):
        return enumerate(table.iter_rows(named=True))
    return enumerate(record for batch in table.to_batches(_BATCH_ROWS) for record in batch.to_pylist())


def parquet_rows(
    file: str,
    path: str,
    base: str,
    options: ManifestOptions,
    root: str,
    wanted: Wanted,
    class_names: Sequence[str],
) -> Iterator[Listed]:
    """``path`` is the file or a local copy of it. ``base`` is the folder that holds all of the dataset's files."""
    with contextlib.ExitStack() as stack:
        try:
            table = stack.enter_context(parquet.opened(path))
        except ValueError as error:
            raise BadLine(0, str(error).removeprefix(f"{path}: ")) from None
        schema = table.file.schema_arrow
        partitions = {
            name: value
            for name, value in files.partitions(file, base).items()
            if not _is_rival(name, schema.names, options, wanted)
        }
        plan = _plan(schema, list(partitions), options, wanted, class_names)
        if file != path and plan.options.path in plan.media:
            raise BadLine(
                0, "it holds the videos themselves, which are read only from a local file: download it"
            )
        yield from record_rows(_parquet_records(table, plan, partitions), plan.options, root, wanted)


def _is_rival(partition: str, names: list[str], options: ManifestOptions, wanted: Wanted) -> bool:
    """Whether a folder's name, such as ``class=big``, would take a role that one of the file's own columns has."""
    if find_column(partition, wanted.names) is not None:
        return False
    return any(
        getattr(options, role) is None and usual_columns([partition], role) and usual_columns(names, role)
        for role in ("label", "start", "end")
    )


def hugging_face_rows(
    dataset: Any, options: ManifestOptions, root: str, wanted: Wanted, class_names: Sequence[str]
) -> Iterator[Listed]:
    plan = _plan(dataset.features.arrow_schema, [], options, wanted, class_names)
    yield from record_rows(_hugging_face_records(dataset, plan), plan.options, root, wanted)


def class_names(tables: Iterable[Any], options: ManifestOptions) -> list[str]:
    """The names of the ClassLabel features of Hugging Face datasets, or of Parquet files that one wrote, merged."""
    names: dict[str, None] = {}
    for table in tables:
        if isinstance(table, str):
            try:
                with parquet.open_parquet(table) as file:
                    schema = file.schema_arrow
            except (OSError, ValueError):  # Listing its rows will say why.
                continue
        else:
            schema = table.features.arrow_schema
        names |= dict.fromkeys(_class_label(schema, options)[1])
    return list(names)


@dataclass(frozen=True)
class _Plan:
    """How to read one table."""

    options: ManifestOptions
    """Its ``path`` names the column of videos, if there is one."""
    columns: list[str]
    media: list[str]
    """Those of the columns whose bytes stay in the table until they are used."""
    unread: tuple[str, ...]
    """Those, and the columns of bytes that aren't needed."""
    label: str
    class_ids: list[int]
    """For each id of the table's ClassLabel, the id of that name among all the tables' names."""

    def relabelled(self, record: dict[str, Any], number: int) -> dict[str, Any] | BadLine:
        label = record.get(self.label)
        if not self.class_ids or not isinstance(label, int):
            return record
        if not -1 <= label < len(self.class_ids):
            return BadLine(
                number, f"the label {label} is not among the table's {len(self.class_ids)} classes"
            )
        if label == -1:  # Hugging Face's mark for a row with no label.
            record[self.label] = None
        else:
            record[self.label] = self.class_ids[label]
        return record


def _plan(
    schema: Any, partitions: list[str], options: ManifestOptions, wanted: Wanted, class_names: Sequence[str]
) -> _Plan:
    """It raises BadLine if the table's columns leave the video in doubt."""
    names = [*schema.names, *(name for name in partitions if name not in schema.names)]
    binary = [
        field.name for field in schema if _holds_bytes(field.type) and may_be_media(field.name, options)
    ]
    if not picture_columns(names, options):  # Otherwise each row has its video or its picture.
        options = replace(options, path=video_column(names, binary, options, 0) or options.path)
    for field in schema:
        if _is_list_of_bytes(field.type) and not _has_other_path(names, field.name, options):
            raise BadLine(
                0, f"{field.name!r} holds a list in each row, and not one video: give each video a row"
            )
    if not any(is_known_name(name, options, "path") for name in names):
        Columns(names, [], options, "", 0)  # This raises with every name, before any column is read.

    stored_videos = [name for name in binary if options.path is None and picture_columns(names, options)]
    asked = {find_column(name, names) for name in wanted.names}
    columns = [
        name
        for name in schema.names
        if wanted.others or name in asked or name in stored_videos or _has_role(name, options)
    ]
    unread = tuple(name for name in binary if name not in asked)
    media = [name for name in unread if name in columns]
    label, own_names = _class_label(schema, options)
    ids = {name: number for number, name in enumerate(class_names)}
    if not set(own_names) <= set(ids):
        raise BadLine(0, "its classes changed while it was being listed")
    return _Plan(options, columns, media, unread, label, [ids[name] for name in own_names])


def _has_role(name: str, options: ManifestOptions) -> bool:
    return (
        is_known_name(name, options)
        or name.casefold() == "split"
        or spans.side_in_other_unit(name) is not None
    )


def _has_other_path(names: list[str], name: str, options: ManifestOptions) -> bool:
    if options.path is not None:
        return find_column(options.path, names) != name
    return any(names[column] != name for column in usual_columns(names, "path"))


def _class_label(schema: Any, options: ManifestOptions) -> tuple[str, list[str]]:
    """The column of labels, and its ClassLabel's names if it has any."""
    if options.label:
        column = find_column(options.label.strip("{}"), schema.names)
    else:
        column = next((schema.names[place] for place in usual_columns(schema.names, "label")), None)
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return column or "", [str(name) for name in features[column]["names"]]
    except (LookupError, TypeError, ValueError, RecursionError):
        return "", []


def _parquet_records(
    table: parquet.ParquetTable, plan: _Plan, partitions: dict[str, str | None]
) -> Iterator[Record]:
    import pyarrow

    given = {name: _typed(value) for name, value in partitions.items()}
    leaves = parquet.leaves(table.file.metadata)
    version = None
    if plan.media:
        version = table.listing_version(plan.unread)
    number = 0
    for group in range(table.file.num_row_groups):
        metadata = table.file.metadata.row_group(group)
        end = number + metadata.num_rows
        # A column that has bytes in every row need not be read until a row is sampled.
        full = [
            name
            for name in plan.media
            if _has_no_nulls(metadata, leaves.get(f"{name}.bytes", leaves.get(name)))
        ]
        read = [name for name in plan.columns if name not in full]
        size = _BATCH_ROWS if full == plan.media else _BATCH_VIDEOS
        cause = "it holds fewer rows than it says"
        try:
            for batch in table.file.iter_batches(size, [group], read, use_threads=False):
                for record in _without_bytes(batch, plan.media):
                    for name in plan.media:
                        if record.get(name, _STORED) is _STORED:
                            cell = parquet.ParquetCell(name, number, table.path, version)
                            record[name] = Cell(cell.url, cell)
                    yield number, plan.relabelled(given | record, number)
                    number += 1
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
            cause = str(error).partition("\n")[0]
        if end - number > _LARGEST_ROW_GROUP:
            raise BadLine(number, f"its row group can't be read: {cause}")
        for lost in range(number, end):
            yield lost, BadLine(lost, f"its row group can't be read: {cause}")
        number = max(number, end)


def _hugging_face_records(dataset: Any, plan: _Plan) -> Iterator[Record]:
    """The Arrow format leaves a Video feature undecoded."""
    columns = {name: dataset.select_columns([name]).with_format("arrow") for name in plan.media}
    size = _BATCH_VIDEOS if plan.media else _BATCH_ROWS
    batches = dataset.select_columns(plan.columns).with_format("arrow").iter(size)
    records = (record for batch in batches for record in _without_bytes(batch, plan.media))
    for number, record in enumerate(records):
        for name in plan.media:
            if record[name] is _STORED:
                label = f"dataset {dataset._fingerprint}, {name} of row {number}"
                record[name] = Cell(label, functools.partial(_dataset_cell, columns[name], number))
        yield number, plan.relabelled(record, number)


def _dataset_cell(column: Any, row: int) -> bytes:
    return parquet.cell_bytes(column[row].column(0)[0].as_py())


def _typed(partition: str | None) -> str | int | None:
    if partition is not None and re.fullmatch("0|-?[1-9][0-9]{0,17}", partition):
        return int(partition)
    return partition


def _holds_bytes(kind: Any) -> bool:
    """Whether it is bytes, or a struct of ``bytes`` and other fields, as Hugging Face stores a video."""
    name = str(kind)
    if name.startswith("struct<"):
        return any(field.name == "bytes" and _holds_bytes(field.type) for field in kind)
    return name in ("binary", "large_binary", "binary_view")


def _is_list_of_bytes(kind: Any) -> bool:
    return "list<" in str(kind) and hasattr(kind, "value_type") and _holds_bytes(kind.value_type)


def _has_no_nulls(group: Any, leaf: int | None) -> bool:
    if leaf is None:
        return False
    statistics = group.column(leaf).statistics
    return statistics is not None and statistics.has_null_count and not statistics.null_count


def _without_bytes(batch: Any, media: list[str]) -> list[dict[str, Any]]:
    """The batch's records, with _STORED for a video that is in the table, and the path for one that isn't."""
    records: list[dict[str, Any]] = [{} for _ in range(batch.num_rows)]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name in media:
            values = _videos_without_bytes(column)
        else:
            values = column.to_pylist()
        for record, value in zip(records, values, strict=True):
            record[name] = value
    return records


def _videos_without_bytes(column: Any) -> list[Any]:
    import pyarrow.compute

    stored = column
    values: list[Any] = [None] * len(column)
    if column.type.num_fields:
        stored = pyarrow.compute.struct_field(column, "bytes")
        if any(field.name == "path" for field in column.type):
            values = pyarrow.compute.struct_field(column, "path").to_pylist()
    for row, has_bytes in enumerate(stored.is_valid().to_pylist()):
        if has_bytes:
            values[row] = _STORED
    return values
