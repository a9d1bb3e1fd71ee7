"""Makes a new manifest from a dataset's rows, with new paths and every column."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sureframe.errors import BackendError
from sureframe.manifests import folders
from sureframe.manifests.manifest import Form, Manifest
from sureframe.manifests.rows import Row, Wanted, readable
from sureframe.storage.sources import is_url

_EVERY_COLUMN = Wanted(others=True)


class WholeRows:
    """A manifest's rows with every column. A folder's videos take theirs from its metadata, if it has any."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest if manifest.form is Form.FOLDER else manifest.wanting(_EVERY_COLUMN)
        self._metadata = _metadata(manifest) if manifest.form is Form.FOLDER else {}

    def __iter__(self) -> Iterator[Row]:
        for row in self.manifest:
            for described in self._metadata.get(row.path) or [row]:
                yield described._replace(path=row.path, label=described.label or row.label)


def _metadata(folder: Manifest) -> dict[str, list[Row]]:
    found = defaultdict(list)
    try:
        if folders.metadata_files(folder.path):
            described = Manifest(folder.path, folder.options, _EVERY_COLUMN)
            for row in described:
                found[os.path.relpath(described.locate(row), folder.path)].append(row)
    except (ValueError, BackendError):  # The file is about something else.
        return {}
    return dict(found)


class Layout:
    """The new manifest's columns: ``path``, ``label``, ``start`` and ``end`` if there are spans, and then the rest.

    A column that held the path gets the new one. A column that has one of those four names but holds something else
    is kept as ``original_`` and its name.
    """

    def __init__(self, rows: WholeRows) -> None:
        options, names = rows.manifest.options, dict[str, None]()
        paths, has_spans, has_other_label = set[str](), bool(options.start or options.end), False
        self.is_all_text = True
        """Whether a CSV file holds every value as it is."""
        for row in rows:
            values, has_spans = row.values or {}, has_spans or row.segment is not None
            paths |= {name for name in values if name not in names}
            paths = {name for name in paths if name not in values or _is_path(values[name], row)}
            names |= dict.fromkeys(values)
            has_other_label |= _text(values.get("label")) not in ("", readable(row.label or ""))
            self.is_all_text &= all(
                isinstance(value, str | None) for name, value in values.items() if name != "label"
            )
        is_own = {"path": "path" in paths, "label": not has_other_label}
        if has_spans:
            is_own |= {"start": options.start in (None, "start"), "end": options.end in (None, "end")}
        self.roles = list(is_own)
        self.paths = paths
        """The input's columns that held the path."""
        self.renamed = {
            name: _free_name(name, names) if name in is_own else name
            for name in names
            if not is_own.get(name)
        }
        """The new name of each of the input's other columns."""

    @property
    def header(self) -> list[str]:
        return [*self.roles, *self.renamed.values()]

    def record(self, row: Row, path: str) -> dict[str, Any]:
        values, label = row.values or {}, row.label and readable(row.label)
        label = (
            values["label"] if label and _text(values.get("label")) == label else label
        )  # A number stays one.
        own = zip(self.roles, [path, label, *(row.segment or (None, None))[:2]], strict=False)
        return dict(own) | {
            new: path if name in self.paths else values.get(name) for name, new in self.renamed.items()
        }


def _is_path(value: object, row: Row) -> bool:
    """A URL is kept as it is, since it says where the video came from."""
    text = value.get("path") if isinstance(value, dict) and value.get("bytes", True) is None else value
    if not isinstance(text, str | os.PathLike) or not (text := os.fsdecode(text).strip()) or is_url(text):
        return False
    # A reader may have put the manifest's folder in front.
    own = readable(row.path)
    return own == text or (bool(row.file) and own == os.path.join(os.path.dirname(row.file), text))


def _text(value: Any) -> str:
    plain = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
    return "" if plain is None else str(int(plain) if isinstance(plain, bool) else plain).strip()


def _free_name(name: str, taken: dict[str, None]) -> str:
    return next(new for count in itertools.count(1) if (new := "original_" * count + name) not in taken)
