"""Writes a copy of the dataset's manifest without its bad rows, in the same format."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Collection

from sureframe.jobs.listing import listed
from sureframe.jobs.store import Record
from sureframe.manifests import text, writing
from sureframe.manifests.copying import Layout, WholeRows
from sureframe.manifests.manifest import Form, Manifest
from sureframe.manifests.rows import Row
from sureframe.reports.clips import Clip, identity, is_out_of_range
from sureframe.reports.findings import Findings
from sureframe.reports.tally import FILE_FLAGS, LOST, USABLE
from sureframe.storage.atomic import atomic_text
from sureframe.storage.parquet import open_parquet

IsDropped = Callable[[Row], bool]


def write_clean_manifest(
    findings: Findings, path: str, drop: Collection[str] = (), causes: Counter[str] | None = None
) -> tuple[int, int]:
    """Returns how many rows were kept and dropped. ``drop`` names findings, and ``causes`` counts why rows went.

    A folder, tar shards or several text files have no one format to keep. They give a CSV file, or JSON Lines.
    """
    manifest, path = findings.manifest(), os.fspath(path)
    if os.path.exists(path) and any(
        os.path.exists(one) and os.path.samefile(path, one) for one in manifest.files
    ):
        raise ValueError(f"{path} is the input: write the clean manifest to another file")
    counts, judge = [0, 0], _Judge(findings, drop)

    def is_dropped(row: Row) -> bool:
        cause = judge.why_dropped(manifest, row)
        counts[cause is not None] += 1
        if cause is not None and causes is not None:
            causes[cause] += 1
        return cause is not None

    files = manifest.files if manifest.form is Form.FILES else []
    is_parquet = bool(files) and all(file.endswith(".parquet") for file in files)
    if is_parquet != path.endswith(".parquet"):
        should = "must" if is_parquet else "must not"
        raise ValueError(f"a clean manifest keeps its input's format, so {path} {should} end in .parquet")
    if is_parquet:
        _write_parquet(manifest, path, is_dropped)
    elif len(files) != 1 or manifest.is_sharded:
        _write_listing(manifest, path, is_dropped)
    elif text.is_json_array(files[0]):
        _write_json_array(manifest, path, is_dropped)
    else:
        _copy_lines(manifest, path, is_dropped)
    return counts[0], counts[1]


class _Judge:
    """It must be asked about each row once, in order."""

    def __init__(self, findings: Findings, drop: Collection[str]) -> None:
        self._findings, self._drop = findings, drop
        self._kept: dict[str, tuple[str, set[str]]] = {}
        """For each group, the file that is kept, and its rows so far."""

    def why_dropped(self, manifest: Manifest, row: Row) -> str | None:
        file = self._findings.row_for(source := manifest.source(row))
        cause = self._cause(file, Clip(file["source"], *listed(row)), row)
        self._findings.unknown_rows += "status" not in file or file["status"] == "gone"
        return None if cause is None or self._findings.has_changed(source, file) else cause

    def _cause(self, file: Record, clip: Clip, row: Row) -> str | None:
        if (status := file.get("status")) not in USABLE or "duration" not in file:
            return str(status) if status in LOST else None
        if is_out_of_range(clip, file) and "out_of_range" in self._drop:
            return "out_of_range"
        if flag := next((name for name in FILE_FLAGS if name in self._drop and file.get(name)), None):
            return flag
        if "duplicates" in self._drop and (key := identity(clip, file)) in self._findings.tally.groups:
            # A copy that has been deleted since the scan must not be the only one that is kept.
            group = self._findings.tally.groups[key]
            if key not in self._kept and _is_gone(clip) and not all(map(_is_gone, group)):
                return "duplicates"
            source, rows = self._kept.setdefault(key, (clip.source, set()))
            # Another row of the same file may hold another caption or label.
            if clip.source != source or (values := repr((row.label, row.values))) in rows:
                return "duplicates"
            rows.add(values)
        return None


def _is_gone(clip: Clip) -> bool:
    return os.path.isabs(clip.source) and not os.path.exists(clip.source)


def _write_listing(manifest: Manifest, path: str, is_dropped: IsDropped) -> None:
    layout = Layout(rows := WholeRows(manifest))
    records = (layout.record(row, manifest.locate(row)) for row in rows if not is_dropped(row))
    if path.endswith((".json", ".jsonl", ".ndjson")):
        writing.write_json_lines(path, records)
    else:
        writing.write_csv(path, layout.header, records)


def _write_json_array(manifest: Manifest, path: str, is_dropped: IsDropped) -> None:
    if not path.endswith(".json"):
        raise ValueError(f"a clean manifest keeps its input's format, so {path} must end in .json")
    items = zip(text.json_array(manifest.files[0]), WholeRows(manifest), strict=True)
    with atomic_text(path, "utf-8") as file:
        kept = [item for item, row in items if not is_dropped(row)]
        file.write(writing.escaped(json.dumps(kept, ensure_ascii=False, indent=1)))


def _copy_lines(manifest: Manifest, path: str, is_dropped: IsDropped) -> None:
    """The rest of the file is copied byte for byte."""
    has_mark, codec = text.encoding(manifest.files[0])
    dropped = (row.lines for row in WholeRows(manifest) if is_dropped(row))
    span = next(dropped, None)
    with text.open_text(manifest.files[0]) as lines, atomic_text(path, codec) as file:
        file.write("\ufeff" if has_mark else "")
        for number, line in enumerate(lines, 1):
            if span is None or number < span[0]:
                file.write(line)
            elif number == span[1]:
                span = next(dropped, None)


def _write_parquet(manifest: Manifest, path: str, is_dropped: IsDropped) -> None:
    """Each row group keeps its size, less the dropped rows."""
    with open_parquet(manifest.files[0]) as first:
        schema = first.schema_arrow
    import pyarrow

    rows = iter(WholeRows(manifest))
    tables = (
        table.filter(pyarrow.array([not is_dropped(next(rows)) for _ in range(table.num_rows)], "bool"))
        for table in writing.row_groups(manifest.files)
    )
    writing.write_parquet(path, schema, tables)
