"""Writes a copy of the dataset's manifest without its bad rows, in the same format."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Callable

from sureframe.manifests import text
from sureframe.manifests.manifest import Form, Manifest
from sureframe.manifests.rows import Row
from sureframe.reports.findings import Findings
from sureframe.storage.atomic import atomic_path, atomic_text
from sureframe.storage.parquet import open_parquet

IsDropped = Callable[[Row], bool]


def write_clean_manifest(findings: Findings, path: str) -> tuple[int, int]:
    """Returns how many rows were kept and dropped. A folder, tar shards or several text files give a CSV."""
    manifest = findings.manifest()
    if os.path.exists(path) and any(
        os.path.exists(one) and os.path.samefile(path, one) for one in manifest.files
    ):
        raise ValueError(f"{path} is the input: write the clean manifest to another file")
    counts = [0, 0]

    def is_dropped(row: Row) -> bool:
        dropped = findings.is_lost(manifest.source(row))
        counts[dropped] += 1
        return dropped

    files = manifest.files if manifest.form is Form.FILES else []
    if files and all(file.endswith(".parquet") for file in files):
        _write_parquet(manifest, path, is_dropped)
    elif len(files) != 1 or manifest.is_sharded:
        _write_listing(manifest, path, is_dropped)
    elif text.is_json_array(files[0]):
        kept = [
            item for item, row in zip(text.json_array(files[0]), manifest, strict=True) if not is_dropped(row)
        ]
        with atomic_text(path, "utf-8") as file:
            json.dump(kept, file, ensure_ascii=False, indent=1)
    else:
        _copy_lines(manifest, path, is_dropped)
    return counts[0], counts[1]


def _write_listing(manifest: Manifest, path: str, is_dropped: IsDropped) -> None:
    with atomic_text(path, "utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["path", "label"])
        writer.writerows([manifest.locate(row), row.label] for row in manifest if not is_dropped(row))


def _copy_lines(manifest: Manifest, path: str, is_dropped: IsDropped) -> None:
    """The rest of the file is copied byte for byte."""
    has_mark, codec = text.encoding(manifest.files[0])
    dropped = (row.lines for row in manifest if is_dropped(row))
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
    import pyarrow.parquet

    rows = iter(manifest)
    with atomic_path(path) as temporary, pyarrow.parquet.ParquetWriter(temporary, schema) as writer:
        for name in manifest.files:
            with open_parquet(name) as file:
                for table in map(file.read_row_group, range(file.num_row_groups)):
                    kept = [not is_dropped(next(rows)) for _ in range(table.num_rows)]
                    writer.write_table(table.filter(pyarrow.array(kept, "bool")))
