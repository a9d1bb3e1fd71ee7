"""Takes chosen rows out of Parquet files as Arrow tables, so that a copy of them keeps every type."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Row
from sureframe.storage.members.parquet import open_parquet

T = TypeVar("T")


class ParquetPlace(NamedTuple):
    file: str
    number: int


def place_of(manifest: Manifest, row: Row) -> ParquetPlace:
    return ParquetPlace(manifest.local(row.file or manifest.files[0]), row.lines[0])


def schema_of(file: str) -> Any:
    with open_parquet(file) as parquet:
        return parquet.schema_arrow


def tables_at(
    rows: Iterable[tuple[ParquetPlace, T]], columns: Collection[str] | None = None
) -> Iterator[tuple[Any, list[T]]]:
    """A table for each row group that has some of those places, with what came with them. They are in order."""
    for file, in_file in itertools.groupby(rows, lambda row: row[0].file):
        with open_parquet(file) as parquet:
            yield from _tables_of(parquet, in_file, columns)


def _tables_of(
    parquet: Any, rows: Iterable[tuple[ParquetPlace, T]], columns: Collection[str] | None
) -> Iterator[tuple[Any, list[T]]]:
    sizes = (parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups))
    starts = list(itertools.accumulate(sizes, initial=0))
    names = [name for name in parquet.schema_arrow.names if columns is None or name in columns]
    for group, found in itertools.groupby(rows, lambda row: bisect.bisect_right(starts, row[0].number) - 1):
        in_group = list(found)
        table = parquet.read_row_group(group, names)
        yield (
            table.take([place.number - starts[group] for place, _ in in_group]),
            [item for _, item in in_group],
        )
