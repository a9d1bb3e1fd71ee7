"""Turns what a stream yields into rows to read, by the rules that a manifest's rows follow."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sureframe.errors import Reason, StorageError
from sureframe.manifests.labels import UNLABELLED, Classes, is_number, number_labels
from sureframe.manifests.readers.records import Record, item_rows, record_rows
from sureframe.manifests.readers.shards import is_text, sidecar_columns
from sureframe.manifests.rows import (
    BLANKS,
    FailedRow,
    ManifestOptions,
    Row,
    Wanted,
    brief,
    find_column,
    locate,
)
from sureframe.sampling.request import Segment
from sureframe.storage.base import Source
from sureframe.storage.keys.redaction import redact, scrub
from sureframe.storage.named import Named
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import Buffer, FileObject, SourceLike, is_bytes_or_path, is_url, resolve

_SHARD_COLUMNS = ("__url__", "__local_path__")
"""WebDataset names the shard in these, and a row without its video must not take that for its path."""
_SHARD_IN_COMMAND = re.compile(r"[^\s'\"]+\.(?:tar|tgz)[^\s'\"]*")
_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,18}")


class StreamRow(NamedTuple):
    source: SourceLike | Source
    name: str
    """What a batch shows for the source. Bytes would keep each whole file alive."""
    label: float
    segment: Segment | None
    values: Mapping[str, Any]


class RowParser:
    """Serves one pass, in one thread."""

    def __init__(self, options: ManifestOptions, wanted: Wanted, classes: Classes | None) -> None:
        self._options = options
        self._wanted = wanted
        self._class_ids = None
        if classes is not None:
            self._class_ids = number_labels({}, classes, are_names=False)[1]
        self._record: Record = (0, {})
        # One run of the readers serves all rows, so that each shape of row has its columns found once.
        names = [name for name in wanted.names if name not in _SHARD_COLUMNS]
        self._rows = record_rows(self._records(), options, options.root or "", replace(wanted, names=names))

    def parse(self, item: Any, number: int) -> StreamRow | None:
        """None for something that is no row, such as a table's line of totals."""
        record: Mapping[str, Any] = {}
        if isinstance(item, Mapping) and not is_bytes_or_path(item):
            record = item
            self._record = number, _with_sidecars(record)
            row = next(self._rows)
        else:
            row = next(item_rows([_with_text_label(item)], self._options, self._wanted))
        if not isinstance(row, Row):
            return None
        if row.failure is not None:
            return _failed(record, number, row.failure.reason, row.failure.message)
        try:
            label = self._label(row.label)
        except ValueError as error:
            return _failed(record, number, Reason.BAD_ROW, str(error))
        values = {**(row.values or {}), **{name: record[name] for name in _SHARD_COLUMNS if name in record}}
        if row.source is None:
            path = locate(self._options.root or "", row.path)
            return StreamRow(path, path, label, row.segment, values)
        try:
            source = _detached(row.source)
        except StorageError as error:
            return _failed(record, number, error.reason, error.message)
        name = _name_of(record or {"": item}, row.source)
        if name is not None and not isinstance(source, Named):
            source = Named(source, name)
        if isinstance(source, Named):
            return StreamRow(source, redact(source.name), label, row.segment, values)
        unnamed = resolve(source, RetryPolicy())
        return StreamRow(unnamed, unnamed.display_name, label, row.segment, values)

    def _records(self) -> Iterator[Record]:
        while True:
            yield self._record

    def _label(self, text: str | None) -> float:
        if text is None:
            return UNLABELLED
        if self._class_ids is not None:
            return number_labels({text: "the row"}, self._class_ids, are_names=False)[0][0]
        if text in BLANKS:
            return UNLABELLED
        if _WHOLE_NUMBER.fullmatch(text):
            return int(text)
        if is_number(text):
            return float(text)
        raise ValueError(
            f"the label {brief(text)!r} is no number, and a stream can't be read ahead for its classes: give classes="
        )


def _detached(source: Any) -> Any:
    """The rows' code may close a file object, or fill a buffer anew, as soon as it is asked for the next row."""
    if isinstance(source, Named):
        return Named(_detached(source.source), source.name)
    if isinstance(source, bytes | str | os.PathLike):
        return source
    found = resolve(source, RetryPolicy())
    if isinstance(found, FileObject):
        return Buffer(found.fetch(0, found.version().size))
    return found


def _with_text_label(item: Any) -> Any:
    """WebDataset's ``to_tuple("mp4", "cls")`` leaves the label as its file's bytes."""
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], bytes):
        return item[0], item[1].decode(errors="replace").strip()
    return item


def _with_sidecars(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A sample of a tar shard gets the columns that it would have in a dataset, whether or not it was decoded."""
    if "__key__" not in record:
        return record
    columns: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, bytes) and is_text(name):
            # A broken file leaves its column out, which fails the row only if the column is needed.
            with contextlib.suppress(ValueError):
                columns |= sidecar_columns(name, value)
        elif name not in _SHARD_COLUMNS:
            columns[name] = value
            if isinstance(value, dict) and name.endswith("json"):
                columns |= {f"{name}.{field}": one for field, one in value.items()}
    if "cls" in record and find_column("label", columns) is None:
        columns["label"] = columns.get("cls", "a cls file that is not text")
    return columns


def _name_of(record: Mapping[str, Any], video: object) -> str | None:
    """A shard's member has the name that a dataset gives it. Hugging Face's datasets keep a file's beside its bytes."""
    for column, value in record.items():
        is_struct = isinstance(value, Mapping) and value.get("bytes") is video
        if value is not video and not is_struct:
            continue
        if "__key__" in record:
            return _member_name(record, f"{record['__key__']}.{column}")
        if is_struct and value.get("path"):
            return str(value["path"])
    return None


def _member_name(record: Mapping[str, Any], member: str) -> str:
    shard = record.get("__url__")
    if not isinstance(shard, str):
        return member
    if shard.startswith("pipe:"):
        # The rest of a command may hold a password or a token.
        found = _SHARD_IN_COMMAND.search(shard)
        shard = found[0] if found else f"pipe:{hashlib.sha256(os.fsencode(shard)).hexdigest()[:16]}"
    elif not is_url(shard):
        shard = os.path.abspath(shard)
    return f"tar://{member}::{shard}"


def _failed(record: Mapping[str, Any], number: int, reason: Reason, message: str) -> StreamRow:
    name = f"row {number} of the stream"
    if "__key__" in record:
        name = redact(_member_name(record, str(record["__key__"])))
    source = FailedRow(name, reason, scrub(message))
    source.is_reported = False  # No listing has warned of it.
    return StreamRow(source, name, UNLABELLED, None, {})
