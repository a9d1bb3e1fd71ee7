"""Writes a copy of the dataset's manifest without its bad rows."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from sureframe.audit.new_manifest import NewManifest
from sureframe.audit.parquet_rows import ParquetPlace, place_of, schema_of, tables_at
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.row_filter import RowFilter, Rules, Unchecked
from sureframe.audit.scan.inputs import EVERY_SPLIT
from sureframe.manifests import writing
from sureframe.manifests.manifest import Form, Manifest
from sureframe.manifests.readers import text
from sureframe.manifests.rows import EVERY_COLUMN, Row
from sureframe.storage.atomic import atomic_text
from sureframe.storage.frame_folder import FOLDER_URL
from sureframe.storage.keys.redaction import redact
from sureframe.storage.named import Cell
from sureframe.storage.sources import is_url

IsKept = Callable[[Row], bool]


@dataclass
class CleanManifest:
    """What was written."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Rows by cause."""
    kept_unchecked: int = 0
    unchecked_elsewhere: int = 0
    """The files of other inputs that could not be compared with these for leaks."""
    lost_classes: list[str] = field(default_factory=list)
    """The labels that no kept row has. A dataset would number the classes after them differently."""
    needs_root: bool = False
    """Its paths are as the input has them, and are not relative to its own folder."""
    lost_credentials: bool = False
    """The shards or the root were given with credentials, which are left out of its paths."""


def write_clean_manifest(
    findings: Findings,
    path: str | os.PathLike[str],
    drop: Collection[str] = (),
    unchecked: Unchecked = "refuse",
    *,
    min_duration: float | None = None,
    min_size: int | None = None,
) -> CleanManifest:
    """``drop`` names findings. Raises ValueError, with nothing written, at a row that ``unchecked`` refuses.

    The copy keeps the input's form where its paths still work. Otherwise it is a new manifest with whole paths.
    """
    manifest = findings.manifest().wanting(EVERY_COLUMN)
    path = os.fspath(path)
    for file in manifest.files:
        if os.path.exists(path) and os.path.exists(file) and os.path.samefile(path, file):
            raise ValueError(f"{path} is the input: write the clean manifest to another file")
    if manifest.is_parquet != path.lower().endswith(".parquet"):
        should = "must" if manifest.is_parquet else "must not"
        raise ValueError(f"a clean manifest keeps its input's format, so {path} {should} end in .parquet")
    row_filter = RowFilter(findings, Rules(drop, unchecked, min_duration, min_size))
    result = CleanManifest()
    kept_labels: set[str | None] = set()
    dropped_labels: set[str | None] = set()

    def is_kept(row: Row) -> bool:
        cause = row_filter.why_dropped(manifest, row)
        if cause is None:
            result.kept += 1
            kept_labels.add(row.label)
        else:
            result.dropped[cause] += 1
            dropped_labels.add(row.label)
        return cause is None

    def new_path(row: Row) -> str | None:
        if not is_kept(row):
            return None
        if isinstance(row.source, Cell):
            return row.source.name
        location = manifest.locate(row)
        if row.source is None and is_url(row.path):
            return location  # The user's own manifest spells it so.
        result.lost_credentials |= redact(location) != location
        return redact(location)

    folder = os.path.dirname(os.path.abspath(path))
    if not _can_be_copied(manifest, folder):
        # Shards have no manifest that this is a copy of, and their sidecars may hold signed URLs.
        NewManifest(manifest, keeps_secrets=not manifest.is_sharded).write(path, new_path)
    else:
        result.needs_root = manifest.options.root is not None and not _is_same_folder(folder, manifest.root)
        if manifest.is_parquet:
            _copy_parquet(manifest, path, is_kept)
        elif text.is_json_array(manifest.files[0]):
            _copy_json_array(manifest, path, is_kept)
        else:
            _copy_lines(manifest, path, is_kept)
    result.kept_unchecked = row_filter.kept_unchecked
    result.unchecked_elsewhere = row_filter.unchecked_elsewhere
    result.lost_classes = sorted(label for label in dropped_labels - kept_labels if label is not None)
    return result


def _can_be_copied(manifest: Manifest, folder: str) -> bool:
    """Whether the input's own rows would mean the same in a file in that folder."""
    if manifest.form is not Form.FILES or manifest.is_sharded or any(map(is_url, manifest.files)):
        return False
    if manifest.is_parquet:
        if not _is_one_table(manifest):
            return False
    elif len(manifest.files) > 1 or manifest.options.split not in (None, EVERY_SPLIT):
        return False
    if is_url(manifest.root):
        return True
    homes = {os.path.dirname(file) for file in manifest.files}
    if len(homes) == 1 and any(_is_same_folder(folder, home) for home in (*homes, manifest.root)):
        return True
    return not manifest.is_saved and not any(map(_is_relative, manifest))


def _is_one_table(manifest: Manifest) -> bool:
    """Whether the files agree in their columns and classes, and take no column from a folder's or a file's name."""
    try:
        first, *others = map(schema_of, manifest.files)
    except (OSError, ValueError):
        return False
    if not all(first.equals(other, check_metadata=True) for other in others):
        return False
    return all(set(row.values or ()) <= set(first.names) for row in manifest)


def _is_relative(row: Row) -> bool:
    """A row that is read from one of several files may have been given that file's folder."""
    frames = FOLDER_URL.fullmatch(row.path)
    if frames:
        row = row._replace(path=frames["path"])
    if row.source is not None or is_url(row.path):
        return False
    return bool(row.file) or not os.path.isabs(row.path)


def _is_same_folder(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _copy_json_array(manifest: Manifest, path: str, is_kept: IsKept) -> None:
    if not path.lower().endswith(".json"):
        raise ValueError(f"a clean manifest keeps its input's format, so {path} must end in .json")
    dropped = {row.lines[0] for row in manifest if not is_kept(row)}
    kept = [item for number, item in enumerate(text.json_array(manifest.files[0])) if number not in dropped]
    with atomic_text(path, "utf-8") as file:
        file.write(writing.escaped(json.dumps(kept, ensure_ascii=False, indent=1)))


def _copy_lines(manifest: Manifest, path: str, is_kept: IsKept) -> None:
    """The rest of the file is copied byte for byte."""
    has_mark, codec = text.encoding(manifest.files[0])
    dropped = (row.lines for row in manifest if not is_kept(row))
    span = next(dropped, None)
    with text.open_text(manifest.files[0]) as lines, atomic_text(path, codec) as file:
        if has_mark:
            file.write("\ufeff")
        for number, line in enumerate(lines, 1):
            if span is None or number < span[0]:
                file.write(line)
            elif number == span[1]:
                span = next(dropped, None)


def _copy_parquet(manifest: Manifest, path: str, is_kept: IsKept) -> None:
    """Each row group keeps its size, less the dropped rows."""
    places: Iterator[tuple[ParquetPlace, None]] = (
        (place_of(manifest, row), None) for row in manifest if is_kept(row)
    )
    tables = (table for table, _ in tables_at(places))
    writing.write_parquet(path, schema_of(manifest.files[0]), tables)
