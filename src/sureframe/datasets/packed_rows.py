"""A dataset's rows, packed into one buffer that worker processes share."""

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

_SHARED_FROM = 1 << 20


class _Packed:
    """Bytes that a fork leaves shared, having no reference counts in them, and that spawn passes as a file."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self.data) < _SHARED_FROM or multiprocessing.context.get_spawning_popen() is None:
            return _Packed, (bytes(self.data),)
        if self._descriptor is None:
            with tempfile.TemporaryFile() as file:
                file.write(self.data)
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        return _mapped, (multiprocessing.reduction.DupFd(self._descriptor),)


def _mapped(handle: Any) -> _Packed:
    with open(handle.detach(), "rb") as file:
        return _Packed(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class PackedRows:
    def __init__(self, source: object, options: ManifestOptions, classes: Classes | None) -> None:
        self._objects: dict[int, SourceLike] = {}
        self._root: str | None = options.root
        if isinstance(source, str | os.PathLike):
            manifest = Manifest(source, options)
            self._root, name = manifest.root, manifest.path
            spare = empty_classes(name) if manifest.is_folder and classes is None else []
            where = "{name}, line {row.lines[0]}" if manifest.is_manifest else "{name}/{row.path}"
            self._pack(
                manifest, lambda row: where.format(name=name, row=row), classes, spare, manifest.is_folder
            )
        elif (
            isinstance(source, Iterable)
            and not isinstance(source, bytes | dict)
            and not hasattr(source, "columns")
        ):
            name = "the list of sources"
            self._pack(self._listed(source), lambda row: f"item {row.lines[0]}", classes, [], are_names=False)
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

    def _listed(self, items: Iterable[Any]) -> Iterator[Row]:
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
        spare: list[str],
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
            first_seen | dict.fromkeys(spare, ""), classes, are_names=are_names
        )
        self._label_type = np.float32 if any(isinstance(value, float) for value in values) else np.int64
        labels = np.array([*values, UNLABELLED], self._label_type)[np.array(codes, np.int64)]
        self._count = len(codes)
        self._paths, self._offsets = _Packed(bytes(paths)), _Packed(offsets.tobytes())
        self._labels, self._segments = _Packed(labels.tobytes()), _Packed(segments.tobytes())
