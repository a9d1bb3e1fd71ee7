"""Reads the rows of Parquet files, DataFrames and Hugging Face datasets. Videos stored in them stay there."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sureframe.manifests import files, places, saved
from sureframe.manifests.readers import spans
from sureframe.manifests.readers.blocks import ArrowBlocks, as_list
from sureframe.manifests.readers.columns import Columns, is_known_name, picture_columns, usual_columns
from sureframe.manifests.readers.records import Readers, Record, may_be_media, record_rows, video_column
from sureframe.manifests.rows import BadLine, Block, Listed, ManifestOptions, Wanted, column_key, find_column
from sureframe.storage.members import parquet
from sureframe.storage.named import Cell

_BATCH_ROWS = 8192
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


def snapshot(table: Any) -> Any:
    """The same cells, with no copy of them, in a table that sorting the original in place leaves alone."""
    if hasattr(table, "itertuples"):
        return table.copy(deep=False)
    if hasattr(table, "iter_rows"):
        return table.clone()
    return table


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
        options = saved.with_roles(options, schema.names)
        plan = _plan(schema, list(partitions), options, wanted, class_names)
        if file != path and plan.options.path in plan.media:
            raise BadLine(
                0, "it holds the videos themselves, which are read only from a local file: download it"
            )
        yield from _ParquetReader(table, plan, partitions, root, wanted).rows()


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


def saved_in(path: str) -> saved.Saved:
    try:
        with parquet.open_parquet(path) as file:
            return saved.Saved.of(file.schema_arrow)
    except (OSError, ValueError):  # Listing its rows will say why.
        return saved.Saved()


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
        or column_key(name) == "split"
        or saved.is_own(name)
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


class _ParquetReader:
    def __init__(
        self,
        table: parquet.ParquetTable,
        plan: _Plan,
        partitions: dict[str, str | None],
        root: str,
        wanted: Wanted,
    ) -> None:
        self._table = table
        self._plan = plan
        self._root = root
        self._wanted = wanted
        self._given = {name: _typed(value) for name, value in partitions.items()}
        self._saved = saved.Saved.of(table.file.schema_arrow)
        self._is_saved = bool(self._saved.json_columns) or any(map(saved.is_own, plan.columns))
        self._readers = Readers(plan.options, root, wanted)
        self._version = table.listing_version(plan.unread) if plan.media else None
        has_bytes = any(_holds_bytes(one.type) for one in table.file.schema_arrow if one.name in plan.columns)
        self._makes_blocks = wanted.takes_blocks and not has_bytes and saved.INCLUDES_END not in plan.columns
        self._number = 0
        """Of the next row."""

    def rows(self) -> Iterator[Listed]:
        for group in range(self._table.file.num_row_groups):
            for found in self._group(group):
                if isinstance(found, Block):
                    yield found
                else:
                    yield self._row(*found)

    def _row(self, number: int, record: Mapping[str, Any] | BadLine) -> Listed:
        if isinstance(record, BadLine):
            return record.row()
        if not self._is_saved:
            return self._readers.row(record, number)
        try:
            values = self._saved.values(record, self._root)
        except (ValueError, TypeError, RecursionError):
            return BadLine(number, "a column that was saved as JSON is damaged").row()
        return saved.placed(
            self._readers.row(values, number), record, self._plan.options.path or "", self._root
        )

    def _group(self, group: int) -> Iterator[Record | Block]:
        import pyarrow

        plan = self._plan
        file = self._table.file
        metadata = file.metadata.row_group(group)
        end = self._number + metadata.num_rows
        # A column that has bytes in every row need not be read until a row is sampled.
        full = [
            name
            for name in plan.media
            if _has_no_nulls(metadata, self._leaves.get(f"{name}.bytes", self._leaves.get(name)))
        ]
        read = [name for name in plan.columns if name not in full]
        size = _BATCH_ROWS if full == plan.media else _BATCH_VIDEOS
        cause = "it holds fewer rows than it says"
        try:
            for batch in file.iter_batches(size, [group], read, use_threads=False):
                if self._makes_blocks:
                    yield from self._blocks_and_records(batch)
                else:
                    yield from self._records(batch)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
            cause = str(error).partition("\n")[0]
        if end - self._number > _LARGEST_ROW_GROUP:
            raise BadLine(self._number, f"its row group can't be read: {cause}")
        for lost in range(self._number, end):
            yield lost, BadLine(lost, f"its row group can't be read: {cause}")
        self._number = max(self._number, end)

    @functools.cached_property
    def _leaves(self) -> dict[str, int]:
        return parquet.leaves(self._table.file.metadata)

    def _records(self, batch: Any) -> Iterator[Record]:
        for record in _without_bytes(batch, self._plan.media):
            for name in self._plan.media:
                if record.get(name, _STORED) is _STORED:
                    cell = parquet.ParquetCell(name, self._number, self._table.path, self._version)
                    record[name] = Cell(cell.url, cell)
            yield self._number, self._plan.relabelled(self._given | record, self._number)
            self._number += 1

    def _blocks_and_records(self, batch: Any) -> Iterator[Record | Block]:
        done = 0
        if self._number == 0:  # The first row settles which column has which role.
            yield from self._records(batch[:1])
            done = 1
        roles = self._readers.plain_columns()
        columns = self._columns(batch)
        if roles is not None and columns is not None and not set(roles[:5]) & set(self._saved.json_columns):
            stored_places = columns.get(saved.place_column(roles.path))
            has_place = None if stored_places is None else np.array(stored_places.is_valid())
            blocks = ArrowBlocks(columns, roles, has_place)
            for run in blocks.runs(done):
                yield from self._records(batch[done : run.start])
                part = {name: column[run.start : run.stop] for name, column in columns.items()}
                yield self._completed(blocks.block(run, self._number), part, roles.path)
                self._number += len(run)
                done = run.stop
        yield from self._records(batch[done:])

    def _columns(self, batch: Any) -> dict[str, Any] | None:
        """The arrays of what ``_records`` would give. None if the rows must be read one by one."""
        import pyarrow

        columns = {name: pyarrow.repeat(value, len(batch)) for name, value in self._given.items()}
        columns |= zip(batch.schema.names, batch.columns, strict=True)
        if any(find_column(name, columns) is None for name in self._wanted.names):
            return None
        ids = self._plan.class_ids
        labels = columns.get(self._plan.label)
        if ids and labels is not None and pyarrow.types.is_integer(labels.type):
            own = labels.cast(pyarrow.int64(), safe=False).fill_null(-1).to_numpy()
            if not ((own >= -1) & (own < len(ids))).all():
                return None
            columns[self._plan.label] = pyarrow.array(np.array(ids)[own], mask=own == -1)
        return columns

    def _completed(self, block: Block, columns: Mapping[str, Any], path_column: str) -> Block:
        """The block with its values and its places."""
        own = {name: column for name, column in columns.items() if not saved.is_own(name)}
        values = {}
        for name, column in (self._wanted.among(own, 0) or {}).items():
            values[name] = column.to_pylist()
            stored_as = find_column(name, own) or name
            if stored_as in self._saved.json_columns:
                values[name] = [self._saved.value(stored_as, one, self._root) for one in values[name]]
        stored = columns.get(saved.place_column(path_column))
        if stored is None or stored.null_count == len(stored):
            return block._replace(values=values)
        found = as_list(stored)
        paths = places.rooted(self._root, block.paths, found)
        return block._replace(values=values, paths=paths, places=found)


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
