"""Lists a folder's videos: by its metadata file where it has one, and else each labelled with its class folder."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sureframe.errors import Reason
from sureframe.manifests import files, splits
from sureframe.manifests.rows import (
    BadLine,
    FailedRow,
    Listed,
    ManifestOptions,
    Row,
    Skipped,
    Wanted,
    locate,
    looks_like_picture,
    looks_like_video,
)

DEEPEST_FOLDER = 100
BY_FOLDER = "{folder}"
"""As ``label=``, it labels a video with the folder that it lies in."""

PREPARED_MANIFEST = "manifest.csv"
PREPARED_RECORDS = ".sureframe"
"""A folder that holds both was written by ``prepare``. Its subfolders may be named after shards, and not classes."""

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_NOTES = frozenset({".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".srt", ".vtt"})
"""Nobody means such a file as a video, so it is not counted as skipped."""


class _File(NamedTuple):
    path: str
    """From the root."""
    fault: str | None = None
    """If set, the path is a folder that can't be listed."""


class Folder:
    """A folder that is given as a dataset."""

    def __init__(self, path: str, options: ManifestOptions) -> None:
        self.path = path
        self._options = options
        entries = _entries(path)
        self._subfolders = [name for name, is_folder in entries if is_folder]
        self._own_metadata = _metadata_among(entries)
        self._is_prepared = self._own_metadata is None and _is_prepared(path)
        if self._is_prepared:
            self._own_metadata = PREPARED_MANIFEST
        self.containers: list[str] = []
        """Its tar shards or Parquet files, if it has those in place of videos."""
        if not any(looks_like_video(file.path) for file in self._walk("")):
            self.containers = self._find_containers()
        self.has_split_folders = not self.containers and self._are_subfolders_splits()
        self.has_class_folders = False
        """Whether labels are the names of folders. It is known once the rows have been read."""

    def metadata_files(self) -> list[str]:
        """The one in the folder itself, or else those in its subfolders."""
        if self._own_metadata:
            return [os.path.join(self.path, self._own_metadata)]
        found = map(self._metadata_in, self._subfolders)
        return [os.path.join(self.path, file) for file in found if file]

    def split_names(self) -> list[str]:
        return self._subfolders if self.has_split_folders else []

    def sibling_splits(self) -> list[str]:
        """If this folder is itself a split, as ``data/val`` is, the paths of the other splits beside it."""
        parent, own = os.path.split(self.path)
        if self.has_split_folders or not splits.is_split_name(own):
            return []
        try:
            names = [name for name, is_folder in _entries(parent) if is_folder and name != own]
        except OSError:
            return []
        return [os.path.join(parent, name) for name in names if splits.is_split_name(name)]

    def with_every_split(self) -> Folder:
        other = copy.copy(self)
        other._options = replace(self._options, split=splits.ALL)
        return other

    def rows(self, wanted: Wanted, read: Callable[[str], Iterator[Listed]]) -> Iterator[Listed]:
        """In name order, less the splits that weren't asked for. ``read`` reads a metadata file."""
        self.has_class_folders = False
        walked = False
        video_stems = self._video_stems()
        for file in self._chosen_files():
            if file.fault:
                failure = FailedRow(
                    f"all of {os.path.join(self.path, file.path)}", Reason.UNREACHABLE, file.fault
                )
                yield Row("", source=failure, split=self._split_of(file.path + os.sep))
            elif file.path == self._own_metadata or os.path.basename(file.path).lower() in _METADATA:
                yield from self._metadata_rows(file.path, read)
            elif video_stems and _is_thumbnail(file.path, video_stems):
                yield Skipped("pictures that are named after a video beside them")
            elif self._options.may_be_row(file.path):
                if not walked:
                    self._refuse_column_options()
                    walked = True
                yield self._video_row(file.path, wanted)
            else:
                yield from _skipped(file.path)

    def beside_containers(self) -> Iterator[Skipped]:
        """What a folder of shards or Parquet files holds besides, such as a download that never finished."""
        containers = set(self.containers)
        for file in self._walk(""):
            if file.fault:
                yield Skipped("folders that can't be listed")
            elif os.path.join(self.path, file.path) not in containers and not files.is_parquet(file.path):
                yield from _skipped(file.path)

    def empty_classes(self) -> list[str]:
        """The empty class folders. They count as classes, so that removing bad files changes no class id."""
        found = []
        for base in self.split_names() or [""]:
            try:
                folders = [name for name, is_folder in _entries(os.path.join(self.path, base)) if is_folder]
                found += [name for name in folders if not os.listdir(os.path.join(self.path, base, name))]
            except OSError:  # It has been counted as a failed row.
                continue
        return found

    def _find_containers(self) -> list[str]:
        paths = [file.path for file in self._walk("") if not file.fault]
        found = list(filter(files.is_shard, paths))
        if not found and not self.metadata_files():
            # Spark and Delta Lake keep files of their own under names such as _temporary.
            found = [path for path in paths if files.is_parquet(path) and f"{os.sep}_" not in os.sep + path]
            # Among pictures, a Parquet file or two is a table about them.
            if sum(map(self._options.may_be_row, paths)) > len(found):
                return []
        return [os.path.join(self.path, path) for path in found]

    def _are_subfolders_splits(self) -> bool:
        if self._is_prepared:
            return False  # Its manifest has a column for them.
        chosen = self._options.split
        if chosen not in (None, splits.ALL):
            return any(self._is_chosen(name) or splits.is_split_name(name) for name in self._subfolders)
        if self._options.label == BY_FOLDER and not any(map(self._has_subfolders, self._subfolders)):
            return False
        named = [name for name in self._subfolders if splits.is_split_name(name) and self._has_rows(name)]
        if len(named) == 1:
            # Beside other classes, a folder called "train" holds videos of trains.
            return not any(self._has_rows(name) for name in self._subfolders if name not in named)
        if chosen is None:
            splits.require_choice(self.path, named, f". If they are classes, give label={BY_FOLDER!r}")
        return bool(named)

    def _has_subfolders(self, within: str) -> bool:
        return any(os.sep in os.path.relpath(file.path, within) for file in self._walk(within))

    def _has_videos(self, within: str) -> bool:
        return any(self._options.may_be_row(file.path) for file in self._walk(within))

    def _video_stems(self) -> set[str]:
        """Where pictures are rows, the paths of the videos, with and without their extensions."""
        if not self._options.images:
            return set()
        videos = [file.path for file in self._chosen_files() if looks_like_video(file.path)]
        return {*videos, *(os.path.splitext(path)[0] for path in videos)}

    def _has_rows(self, within: str) -> bool:
        return self._metadata_in(within) is not None or self._has_videos(within)

    def _is_chosen(self, split: str | None) -> bool:
        return splits.is_chosen(split, self._options.split)

    def _chosen_files(self) -> Iterator[_File]:
        if self._own_metadata:
            yield _File(self._own_metadata)
            return
        if self._options.split in (None, splits.ALL) or not self.has_split_folders:
            yield from self._walk("", stops_at_metadata=True)
            return
        for name in filter(self._is_chosen, self._subfolders):
            yield from self._walk(name, stops_at_metadata=True)

    def _refuse_column_options(self) -> None:
        if self.metadata_files():
            return
        what = f"{self.path}, a folder with no metadata file"
        self._options.refuse(what, "path", "start", "end", "format")
        if self._options.label not in (None, BY_FOLDER):
            self._options.refuse(what, "label")

    def _video_row(self, path: str, wanted: Wanted) -> Row:
        label = self._class_of(path)
        if label is not None:
            self.has_class_folders = True
        try:
            values = None
            if wanted:
                values = wanted.among({"label": label}, 0)
            row = Row(path, label, values=values)
        except BadLine as error:
            failure = FailedRow(f"the row of {os.path.join(self.path, path)}", error.reason, error.cause)
            row = Row("", label, source=failure)
        if self.has_split_folders:
            row = row._replace(split=self._split_of(path))
        return row

    def _metadata_rows(self, metadata: str, read: Callable[[str], Iterator[Listed]]) -> Iterator[Listed]:
        """If it gives no labels, a video keeps that of its class folder."""
        file = os.path.join(self.path, metadata)
        if self._is_prepared:
            has_labels = True
            self.has_class_folders = all(map(self._lies_in_its_class, read(file)))
        else:
            has_labels = any(isinstance(row, Row) and row.label is not None for row in read(file))
        named = set()
        for row in read(file):
            if isinstance(row, Row):
                path = self._within(row.path)
                named.add(path)
                if not has_labels and path:
                    row = row._replace(label=self._class_of(path))
                    self.has_class_folders |= row.label is not None
                row = row._replace(split=row.split or self._split_of(metadata) or self._split_of(path))
            yield row
        for other in self._walk(os.path.dirname(metadata)):
            if other.path in named or not self._is_chosen(self._split_of(other.path)):
                continue
            if self._options.may_be_row(other.path):
                yield Skipped("videos that no row of the metadata names")

    def _lies_in_its_class(self, row: Listed) -> bool:
        if not isinstance(row, Row) or row.failure is not None:
            return True
        return row.label is not None and row.label == self._class_of(self._within(row.path))

    def _within(self, path: str) -> str:
        """A row's path from this folder, or nothing if it lies elsewhere."""
        if not path:
            return ""
        located = os.path.normpath(locate(self.path, path))
        inside = os.path.join(self.path, "")
        if not located.startswith(inside):
            return ""
        return located.removeprefix(inside)

    def _split_of(self, path: str) -> str | None:
        top, separator, _ = path.partition(os.sep)
        if separator and self.has_split_folders:
            return top
        return None

    def _class_of(self, path: str) -> str | None:
        folders = path.split(os.sep)[:-1]
        if self.has_split_folders:
            folders = folders[1:]
        if not folders:
            return None
        if self._options.label == BY_FOLDER:
            return folders[-1]
        return folders[0]

    def _metadata_in(self, within: str) -> str | None:
        paths = (os.path.join(within, name) for name in _METADATA)
        return next((path for path in paths if os.path.isfile(os.path.join(self.path, path))), None)

    def _walk(
        self, within: str, stops_at_metadata: bool = False, ancestors: frozenset[str] = frozenset()
    ) -> Iterator[_File]:
        """The files in name order. Hidden files and folders are left out, and links are followed."""
        folder = os.path.join(self.path, within)
        real = os.path.realpath(folder)
        if real in ancestors:
            return
        if len(ancestors) > DEEPEST_FOLDER:
            yield _File(within, f"folders are nested deeper than the limit of {DEEPEST_FOLDER}")
            return
        try:
            entries = _entries(folder)
        except OSError as error:
            yield _File(within, f"the folder can't be listed: {error.strerror}")
            return
        if stops_at_metadata:
            metadata = _metadata_among(entries)
            if metadata:
                yield _File(os.path.join(within, metadata))
                return
        for name, is_folder in entries:
            if is_folder:
                yield from self._walk(os.path.join(within, name), stops_at_metadata, ancestors | {real})
            else:
                yield _File(os.path.join(within, name))


def _is_thumbnail(path: str, video_stems: set[str]) -> bool:
    return looks_like_picture(path) and os.path.splitext(path)[0] in video_stems


def _is_prepared(folder: str) -> bool:
    return all(os.path.exists(os.path.join(folder, name)) for name in (PREPARED_MANIFEST, PREPARED_RECORDS))


def _metadata_among(entries: list[tuple[str, bool]]) -> str | None:
    found = [name for name, is_folder in entries if not is_folder and name.lower() in _METADATA]
    return min(found, key=str.lower, default=None)


def _skipped(path: str) -> Iterator[Skipped]:
    extension = os.path.splitext(path)[1].lower()
    if not extension:
        yield Skipped("files with no extension")
    elif extension not in _NOTES:
        yield Skipped(f"{extension} files")


def _entries(folder: str) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder."""
    with os.scandir(folder) as entries:
        return sorted((entry.name, _is_folder(entry)) for entry in entries if not _is_hidden(entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # The entry is a symbolic link that loops.
        return False


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "lost+found")
