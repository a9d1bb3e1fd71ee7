"""Finds what an earlier release stored about a URL under a key that other objects may have shared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sureframe.errors import StorageError
from sureframe.ledger.entry import Entry
from sureframe.storage.base import Source

Record = dict[str, Any]


def former_record(source: Source, look_up: Callable[[str], Record | None]) -> Record | None:
    """The record under one of the source's former keys that is shown to be its own, with its present key.

    ``look_up`` gives the scan row or output record under a key. Finding one costs a few requests. A record with no
    ``fingerprint`` is matched by size and version alone, so use it only if no other row has that former key.
    """
    for key in source.former_keys:
        record = look_up(key)
        if record is not None and _is_about(record, source):
            return record | {"source": source.key}
    return None


def _is_about(record: Record, source: Source) -> bool:
    if record.get("size") is None:
        return False
    try:
        if "fingerprint" in record:
            return Entry.from_record(record).describes(source)
        version = source.version()
    except StorageError:
        return False
    return (version.size, version.mtime) == (record["size"], record.get("mtime"))
