"""Opens Parquet files, and reads a video that one holds, named ``parquet://column/row::file``."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from sureframe.errors import BackendError, Reason

CELL_URL = re.compile(r"parquet://(.+)/(\d+)::(.+)", re.DOTALL)


def open_parquet(path: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        message = f"pyarrow can't be imported ({error}); sureframe's 'parquet' extra adds it"
        raise BackendError(Reason.NOT_INSTALLED, message) from None
    try:
        return pyarrow.parquet.ParquetFile(path)
    except ValueError as error:
        raise ValueError(f"{path}: it is not a whole Parquet file ({error})") from None


def read_cell(column: str, row: int, path: str) -> bytes:
    """Parquet is read a row group at a time, so small row groups make shuffled reading cheap."""
    with open_parquet(path) as file:
        for group in range(file.num_row_groups):
            if row < (count := file.metadata.row_group(group).num_rows):
                return cell_bytes(_column(path, os.stat(path).st_mtime_ns, group, column)[row].as_py())
            row -= count
    raise FileNotFoundError(path)


def cell_bytes(value: Any) -> bytes:
    """The bytes of a binary cell, or of Hugging Face's ``{"bytes", "path"}``."""
    return (value["bytes"] if isinstance(value, dict) else value) or b""


@functools.lru_cache(maxsize=2)
def _column(path: str, mtime: int, group: int, column: str) -> Any:
    with open_parquet(path) as file:
        return file.read_row_group(group, [column], use_threads=False)[column]
