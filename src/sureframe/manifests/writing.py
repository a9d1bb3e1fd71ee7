"""Writes records as a manifest: CSV, JSON Lines, or Parquet."""

from __future__ import annotations

import base64
import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sureframe.storage.atomic import atomic_path, atomic_text
from sureframe.storage.keys.redaction import redact
from sureframe.storage.members.listed import ListedMember
from sureframe.storage.named import Cell, Named

_LONE_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")
"""The others stand for the stray bytes of a file's name."""


def write_csv(path: str, header: Sequence[str], records: Iterable[Mapping[str, Any]]) -> None:
    """Lists and objects are written as JSON."""
    with atomic_text(path, "utf-8") as file:
        plain = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
        quoted = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        plain.writerow(header)
        for record in records:
            cells = [escaped(_cell(record.get(name))) for name in header]
            # The reader skips spaces before a field that isn't quoted, and ends a line at a carriage return.
            if any(cell.startswith(" ") or "\r" in cell for cell in cells):
                quoted.writerow(cells)
            else:
                plain.writerow(cells)


def escaped(text: str) -> str:
    """Half a surrogate pair, as in a caption cut within an emoji, is written as JSON escapes it."""
    return _LONE_SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def write_json_lines(path: str, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic_text(path, "utf-8") as file:
        file.writelines(json.dumps(record, default=plain_value) + "\n" for record in records)


def write_parquet(path: str, schema: Any, tables: Iterable[Any]) -> None:
    import pyarrow.parquet

    with atomic_path(path) as temporary, pyarrow.parquet.ParquetWriter(temporary, schema) as writer:
        for table in tables:
            if set(table.column_names) != set(schema.names):
                raise ValueError(
                    f"the Parquet files differ in their columns: {schema.names} and {table.column_names}"
                )
            writer.write_table(table.select(schema.names).cast(schema))


def _cell(value: Any) -> str:
    if not isinstance(value, str | int | float | list | tuple | dict | None):
        value = plain_value(value)
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, default=plain_value, ensure_ascii=False)
    if value is None:
        return ""
    return str(value)


def plain_value(value: Any) -> Any:
    """Something that JSON can hold. Bytes that are stored in a shard or a table are given by their URL."""
    if isinstance(value, ListedMember):
        return redact(value.url)
    if isinstance(value, Cell | Named):
        return value.name
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)
