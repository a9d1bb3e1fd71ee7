"""Gathers a dataset's rows, in its order and with every column, for a saved manifest."""

from __future__ import annotations

import functools
import os
from typing import Any

from sureframe.datasets.rows.dataset_rows import DatasetRows
from sureframe.datasets.several import Videos
from sureframe.manifests import files, saved
from sureframe.manifests.labels import UNLABELLED
from sureframe.manifests.layout import free_name
from sureframe.manifests.readers.records import cell_text
from sureframe.manifests.rows import EVERY_COLUMN
from sureframe.storage.keys.credentials import without_secrets
from sureframe.storage.keys.redaction import redact
from sureframe.storage.sources import is_url


def save(rows: DatasetRows, path: str) -> None:
    if is_url(path) or not files.is_parquet(path):
        raise ValueError(f"path={redact(path)!r} is not allowed: give a local name that ends in .parquet")
    path = files.absolute(path)
    if os.path.realpath(path) in map(os.path.realpath, rows.input_files):
        raise ValueError(
            f"path={path!r} is not allowed, since the dataset reads that file: give another name"
        )
    if not len(rows):
        raise ValueError("a dataset with no rows can't be saved")
    rows = rows.wanting(EVERY_COLUMN)
    videos = _videos(rows)
    labels = _labels(rows)

    roles: dict[str, list[Any]] = {"label": labels}
    for video in videos:
        path_name, start_name, end_name = saved.role_names(video.name)
        roles[path_name] = list(video.sources)
        roles[start_name] = [segment and segment.start for segment in video.segments]
        roles[end_name] = [segment and segment.end for segment in video.segments]
    columns = {}
    for name, values in _columns(rows).items():
        if name not in roles:
            columns[name] = values
        elif not all(map(functools.partial(_says_the_same, is_label=name == "label"), values, roles[name])):
            columns[free_name(name, rows.column_names)] = values
    saved.write(path, videos, labels, rows.class_ids, without_secrets(columns))


def _videos(rows: DatasetRows) -> list[saved.SavedVideo]:
    sources = list(map(rows.sources, range(len(rows))))
    if not rows.videos:
        return [saved.SavedVideo("", sources, list(map(rows.segment, range(len(rows)))))]
    videos = []
    for name in rows.videos:
        # A row that has failed has one source for all of its videos.
        found = [one.by_name[name] if isinstance(one, Videos) else (one, None) for one in sources]
        videos.append(saved.SavedVideo(name, *zip(*found, strict=True)))
    return videos


def _labels(rows: DatasetRows) -> list[Any]:
    """Class names where there are classes, and else numbers."""
    if rows.labels.dtype.kind == "f":
        return [float(str(label)) for label in rows.labels]  # So that 0.1 is not 0.10000000149.
    class_of = {number: name for name, number in rows.class_ids.items()}
    labels: list[Any] = []
    for label in rows.labels.tolist():
        if label in class_of:
            labels.append(class_of[label])
        elif label == UNLABELLED:
            labels.append(None)
        else:
            labels.append(str(label) if class_of else label)
    return labels


def _columns(rows: DatasetRows) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in rows.column_names}
    for row in range(len(rows)):
        values = rows.values(row)
        for name, column in columns.items():
            column.append(values.stored(name))
    return columns


def _says_the_same(value: Any, role: Any, *, is_label: bool) -> bool:
    """Whether a column that has a role's name adds nothing to that role's own."""
    text = cell_text(value).strip()
    if not text:
        return True
    if isinstance(role, str):
        return role == text or (not is_label and role.endswith(f"/{text}"))
    try:
        return float(text) == (role or 0)
    except ValueError:
        return text == getattr(role, "url", None) or text.partition("::")[0] + "::" in getattr(
            role, "url", ""
        )
