"""Packs a dataset's rows into flat buffers, so that worker processes share them without copying."""

from __future__ import annotations

import array
import math
import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sureframe.manifests.folders import empty_classes
from sureframe.manifests.labels import UNLABELLED, Classes, label_text, number_labels
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions, Row, locate
from sureframe.sampling.request import Segment
from sureframe.storage.sources import SourceLike

_MIN_MAPPED_BYTES = 1 << 20


class _SharedBytes:
    """A buffer that worker processes share.

    It holds no reference counts, so a fork never copies its pages. Spawn passes a large one as a mapped file.
    """

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self.data) < _MIN_MAPPED_BYTES or multiprocessing.context.get_spawning_popen() is None:
            return _SharedBytes, (bytes(self.data),)
        if self._descriptor is None:
            with tempfile.TemporaryFile() as file:
                file.write(self.data)
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        return _map_file, (multiprocessing.reduction.DupFd(self._descriptor),)


def _map_file(handle: Any) -> _SharedBytes:
    with open(handle.detach(), "rb") as file:
        return _SharedBytes(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class PackedRows:
    """The source, label and segment of each row of a folder, a manifest or a Python list."""

    def __init__(self, source: object, options: ManifestOptions, classes: Classes | None) -> None:
        self._objects: dict[int, SourceLike] = {}
        self._root: str | None = options.root
        if isinstance(source, str | os.PathLike):
            manifest = Manifest(source, options)
            self._root, name = manifest.root, manifest.path
            empty_folders = empty_classes(name) if manifest.is_folder and classes is None else []
            where = "{name}, line {row.lines[0]}" if manifest.is_manifest else "{name}/{row.path}"
            self._pack(
                manifest,
                lambda row: where.format(name=name, row=row),
                classes,
                empty_folders,
                manifest.is_folder,
            )
        elif (
            isinstance(source, Iterable)
            and not isinstance(source, bytes | dict)
            and not hasattr(source, "columns")
        ):
            name = "the list of sources"
            self._pack(
                self._rows_of_items(source), lambda row: f"item {row.lines[0]}", classes, [], are_names=False
            )
        else:
            raise ValueError(
                f"a {type(source).__name__} is not a dataset: give a folder, a manifest, "
                "or a list of sources or of (source, label) pairs"
            )
        if not self._count:
            raise ValueError(f"{name} has no videos")

    def __len__(self) -> int:
        return self._count

    @property
    def labels(self) -> NDArray[Any]:
        return np.frombuffer(self._labels.data, self._label_type)

    def source(self, row: int) -> SourceLike:
        if row in self._objects:
            return self._objects[row]
        start, end = np.frombuffer(self._offsets.data, np.int64, 2, 8 * row)
        path = self._paths.data[start:end].decode(errors="surrogatepass")
        return path if self._root is None else locate(self._root, path)

    def segment(self, row: int) -> Segment | None:
        if not len(self._segments.data):
            return None
        start, end, includes_end = np.frombuffer(self._segments.data, np.float64, 3, 24 * row).tolist()
        return (
            None
            if math.isnan(start)
            else Segment(start, None if math.isnan(end) else end, bool(includes_end))
        )

    def _rows_of_items(self, items: Iterable[Any]) -> Iterator[Row]:
        for number, item in enumerate(items):
            source, label = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
            if isinstance(source, str | os.PathLike):
                yield Row(os.fsdecode(source), label_text(label), None, (number, number))
            elif isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
                self._objects[number] = source
                yield Row("", label_text(label), None, (number, number))
            else:
                raise ValueError(f"item {number} is {item!r}: give a source, or a (source, label) pair")

    def _pack(
        self,
        rows: Iterable[Row],
        where: Callable[[Row], str],
        classes: Classes | None,
        empty_folders: list[str],
        are_names: bool,
    ) -> None:
        paths, offsets, codes, segments = (
            bytearray(),
            array.array("q", [0]),
            array.array("q"),
            array.array("d"),
        )
        code_of: dict[str | None, int] = {None: -1}
        first_seen: dict[str, str] = {}
        for row in rows:
            if row.label is not None and row.label not in code_of:
                code_of[row.label], first_seen[row.label] = len(first_seen), where(row)
            if row.segment is not None:
                start, end, includes_end = row.segment
                segments.extend([math.nan] * (3 * len(codes) - len(segments)))
                segments.extend((start, math.nan if end is None else end, includes_end))
            paths += row.path.encode(errors="surrogatepass")
            offsets.append(len(paths))
            codes.append(code_of[row.label])
        if segments:
            segments.extend([math.nan] * (3 * len(codes) - len(segments)))
        values, self.class_ids = number_labels(
            first_seen | dict.fromkeys(empty_folders, ""), classes, are_names=are_names
        )
        self._label_type = np.float32 if any(isinstance(value, float) for value in values) else np.int64
        labels = np.array([*values, UNLABELLED], self._label_type)[np.array(codes, np.int64)]
        self._count = len(codes)
        self._paths, self._offsets = _SharedBytes(bytes(paths)), _SharedBytes(offsets.tobytes())
        self._labels, self._segments = _SharedBytes(labels.tobytes()), _SharedBytes(segments.tobytes())
