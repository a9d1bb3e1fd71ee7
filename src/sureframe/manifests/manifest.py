"""Reads any form of dataset as a stream of rows, and accounts for each of them."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, cast, get_args

from sureframe import arguments
from sureframe.errors import Reason, StorageError
from sureframe.events import emit
from sureframe.manifests import files, splits
from sureframe.manifests.downloads import Downloads
from sureframe.manifests.labels import is_number
from sureframe.manifests.readers import arrow, text
from sureframe.manifests.readers.folders import Folder
from sureframe.manifests.readers.records import item_rows, record_rows
from sureframe.manifests.readers.shard_listings import ShardListings, side_by_side
from sureframe.manifests.readers.shards import list_shard, shard_rows
from sureframe.manifests.rows import (
    BLANKS,
    BadLine,
    Block,
    FailedRow,
    Listed,
    ListFormat,
    ManifestOptions,
    Row,
    RowCounts,
    Skipped,
    Wanted,
    locate,
    locate_video,
    looks_like_picture,
)
from sureframe.manifests.saved import Saved
from sureframe.storage.keys.redaction import redact, scrub
from sureframe.storage.retry import RetryPolicy, storage_error
from sureframe.storage.sources import SourceLike, is_url, resolve

if TYPE_CHECKING:
    from sureframe.storage.members.tar import TarListing

MOST_UNREACHABLE_SHARDS = 20
"""If this many are unreachable before any row is found, the storage is down, and the rest aren't waited for."""

_NO_COLUMNS = Wanted()
_PICTURES_ADVICE = "pictures are read only with images=True, or a command's --images"
_USUAL_RETRIES = RetryPolicy()
_IN_NO_SPLIT = Skipped("rows that are in no split")
_NOT_KEPT = ShardListings()
_REMOTE_SHARDS_AT_ONCE = 32
_LOCAL_SHARDS_AT_ONCE = 4


class Form(Enum):
    FOLDER = auto()
    """A folder of videos, with or without metadata."""
    VIDEO = auto()
    FILES = auto()
    """Text or Parquet manifests, or tar shards."""
    OBJECT = auto()
    """A list, a DataFrame or a Hugging Face dataset."""


class Manifest:
    """A dataset's rows. Each iteration rereads the source.

    A bad row is yielded with its ``failure``, and so is a file of several that can't be listed. An iteration that
    finds no other row ends in a ValueError.
    """

    def __init__(
        self,
        source: object,
        options: ManifestOptions,
        wanted: Wanted = _NO_COLUMNS,
        storage_options: Mapping[str, Any] | None = None,
        retry_policy: RetryPolicy = _USUAL_RETRIES,
        listings: ShardListings = _NOT_KEPT,
    ) -> None:
        if options.format is not None:
            arguments.one_of("format", options.format, get_args(ListFormat))
        for name in ("path", "label", "start", "end", "split"):
            value = getattr(options, name)
            if value is not None and not (isinstance(value, str) and value):
                raise ValueError(f"{name}={value!r} is not allowed: give a name")
        self.options = options
        self.files: list[str] = []
        """The manifests, shards or metadata files."""
        self.root = options.root or ""
        """What paths are relative to. If empty, the working folder."""
        self.tally = RowCounts()
        """Of the last whole iteration."""
        self.wanted = wanted
        self.storage_options = storage_options or {}
        self.retry_policy = retry_policy
        self._listings = listings
        self._downloads = Downloads(retry_policy, self.storage_options)
        self._folder: Folder | None = None
        self._objects: dict[str | None, Any] = {}
        """The list or table of each split, or the only one under None."""
        self._file_splits: dict[str, str | None] = {}
        self._units: dict[str, str] = {}
        """For each file, whether its rows are known by their lines. Finding out may read all of it."""
        self._class_names: list[str] | None = None
        self._warned: set[str] = set()
        """Copies share it, so that a job which makes several passes warns once."""
        if isinstance(source, str | os.PathLike):
            self._locate_files(os.fsdecode(source))
        else:
            self._take_object(source)
        self._base = self.path
        """The folder that holds all of the files."""
        if self._folder is None:
            self._base = files.common_folder(self.files)
        self._split_files()

    def __iter__(self) -> Iterator[Row]:
        return cast(Iterator[Row], self._counted(takes_blocks=False))

    def rows_and_blocks(self) -> Iterator[Row | Block]:
        """The same rows, with the plain ones of a Parquet or CSV manifest in blocks."""
        return self._counted(takes_blocks=True)

    def _counted(self, *, takes_blocks: bool) -> Iterator[Row | Block]:
        tally = RowCounts()
        first_failed: Row | None = None
        for row in self._in_split(self._listed(takes_blocks=takes_blocks)):
            if isinstance(row, Block):
                tally.rows += len(row.paths)
                yield row
                continue
            if isinstance(row, Skipped):
                tally.skipped[row.cause] += 1
                continue
            tally.rows += 1
            if row.source is not None and row.failure is not None:
                tally.failed[str(row.failure.reason)] += 1
                if first_failed is None:
                    first_failed = row
                if tally.rows == tally.failed[Reason.UNREACHABLE] == MOST_UNREACHABLE_SHARDS:
                    break
            yield row
        self.tally = tally
        if first_failed is not None and tally.failed.total() == tally.rows:
            raise self._no_good_row(first_failed)
        self._warn(first_failed)

    @property
    def is_sharded(self) -> bool:
        return any(map(files.is_shard, self.files))

    @property
    def is_parquet(self) -> bool:
        return self.form is Form.FILES and all(map(files.is_parquet, self.files))

    @property
    def is_saved(self) -> bool:
        """Whether ``dataset.save`` wrote any of the files. Its shards' paths may then be relative to it."""
        return any(saved.is_saved for saved in self._saved())

    @property
    def has_class_folders(self) -> bool:
        """Whether labels are the names of folders. It is known once the rows have been read."""
        return self._folder is not None and self._folder.has_class_folders

    def wanting(self, wanted: Wanted) -> Manifest:
        """The same rows, with those columns."""
        other = copy.copy(self)
        other.wanted = wanted
        return other

    def with_saved_videos(self) -> Manifest:
        """A saved manifest names its rows' videos itself."""
        options = self.options
        videos = next((saved.videos for saved in self._saved()), ())
        if not videos or options.path or options.start or options.end:
            return self
        other = copy.copy(self)
        other.options = replace(options, videos=videos).of_video(videos[0])
        return other

    def saved_classes(self) -> Mapping[str, int] | None:
        """The id of each class, if the manifests were saved and agree in them."""
        found = (saved.class_ids for saved in self._saved())
        first = next(found, None)
        if not first or self.options.label not in (None, "label") or any(ids != first for ids in found):
            return None
        return first

    def has_saved_float_labels(self) -> bool:
        """Whether the saved labels were floats. Those of a subset may all be whole numbers."""
        is_saved_column = self.options.label in (None, "label")
        return is_saved_column and any(saved.has_float_labels for saved in self._saved())

    def _saved(self) -> Iterator[Saved]:
        return map(arrow.saved_in, self._parquet_paths())

    def other_videos(self) -> dict[str, Manifest]:
        """If a row has several videos, the same rows for each of those after the first."""
        found = {}
        # Whether a split must be chosen is settled by the first video's rows, which hold the columns.
        options = replace(self.options, split=self.options.split or splits.ALL)
        for video in options.videos[1:]:
            found[video.name] = self.wanting(_NO_COLUMNS)
            found[video.name].options = options.of_video(video)
        return found

    def locate(self, row: Row) -> str:
        """The path or URL of a row whose video isn't in memory."""
        return locate_video(self.root, row.path)

    def source(self, row: Row) -> SourceLike:
        if row.source is None:
            return self.locate(row)
        found: SourceLike = row.source
        return found

    def local(self, file: str) -> str:
        """The path of one of the ``files``, or of a copy if it is a URL. Raises StorageError."""
        return self._downloads.local(file)

    def where(self, row: Row) -> str:
        """The row's place, for an error message."""
        if self.form in (Form.FOLDER, Form.VIDEO) and not row.file:
            return redact(self.locate(row))
        return self._place(row.file or next(iter(self.files), ""), row.lines[0])

    def no_videos(self) -> ValueError:
        """The error for an iteration that found no row."""
        skipped = ", ".join(f"{cause}: {count}" for cause, count in self.tally.skipped.most_common(10))
        message = f"{redact(self.path)} has no videos"
        if skipped:
            message += f" (skipped {skipped})"
        # A folder counts the files that it skips by their extensions, as in ".jpg files".
        extensions = (cause.removesuffix(" files") for cause in self.tally.skipped)
        if not self.options.images and any(map(looks_like_picture, extensions)):
            message += f"; {_PICTURES_ADVICE}"
        return ValueError(message)

    def class_names(self) -> list[str]:
        """The names that Hugging Face's datasets have for numeric labels, over all files and splits."""
        if self._class_names is None:
            tables = [
                *self._parquet_paths(),
                *filter(arrow.is_hugging_face, self._objects.values()),
            ]
            self._class_names = arrow.class_names(tables, self.options)
        return self._class_names

    def other_classes(self) -> list[str]:
        """The labels that count as classes though no row here may have them: other splits' and empty folders'."""
        found: dict[str, None] = {}
        if self._folder is not None and self.has_class_folders:
            found |= dict.fromkeys(self._folder.empty_classes())
        if self.options.split not in (None, splits.ALL):
            whole = self.wanting(_NO_COLUMNS)
            whole.options = replace(self.options, split=splits.ALL)
            if self._folder is not None:
                whole._folder = self._folder.with_every_split()
            found |= dict.fromkeys(whole._labels())
        if self._folder is not None:
            found |= dict.fromkeys(self._classes_of_splits(self._folder.sibling_splits()))
        return list(found)

    def _parquet_paths(self) -> list[str]:
        paths = []
        for file in filter(files.is_parquet, self.files):
            with contextlib.suppress(StorageError):  # Listing its rows will say why.
                paths.append(self.local(file))
        return paths

    def _classes_of_splits(self, folders: list[str]) -> list[str]:
        """Labels that are numbers are ids already, so such a split neither takes classes nor gives any."""
        if not folders or not self._are_names(self._labels()):
            return []
        classes = []
        for folder in folders:
            try:
                other = Manifest(folder, replace(self.options, root=None, split=splits.ALL))
            except (OSError, ValueError):
                continue
            labels = other._labels()
            if other._are_names(labels):
                classes += labels
            if other._folder is not None and other.has_class_folders:
                classes += other._folder.empty_classes()
        return classes

    def _are_names(self, labels: list[str]) -> bool:
        return self.has_class_folders or any(label not in BLANKS and not is_number(label) for label in labels)

    def _labels(self) -> list[str]:
        """The distinct labels of the good rows, with no warning of the others."""
        found: dict[str, None] = {}
        with contextlib.suppress(ValueError):  # A test set may lack the column of labels.
            for row in self._listed(takes_blocks=True):
                if isinstance(row, Block):
                    found |= dict.fromkeys(filter(None, row.labels))
                elif isinstance(row, Row) and row.label is not None and row.failure is None:
                    found[row.label] = None
        return list(found)

    def _locate_files(self, name: str) -> None:
        self.path = files.absolute(name)
        self.form = Form.FILES
        self.root = files.folder_of(self.path)
        if os.path.isdir(self.path):
            self._folder = Folder(self.path, self.options)
            self.form = Form.FILES if self._folder.containers else Form.FOLDER
            self.files = self._folder.containers or self._folder.metadata_files()
            self.root = self.path
        elif self.options.may_be_row(name) or files.is_part(name):
            self.form = Form.VIDEO
            self.options.refuse("one video", "path", "label", "start", "end", "format")
            if not is_url(self.path) and not os.path.exists(self.path):
                raise files.no_such_input(self.path)
        elif looks_like_picture(name):
            raise ValueError(f"{redact(self.path)} is a picture; {_PICTURES_ADVICE}")
        else:
            self.files = files.expand([self.path])
            self.root = files.folder_of(self.files[0])
        if self.options.root is None:
            return
        root = files.absolute(self.options.root)
        if self.files and not self.is_sharded:
            self.root = root
        elif root != self.root and not (is_url(root) and is_url(self.root)):
            raise ValueError(f"root= can't be used with {redact(self.path)}, which lists no paths")

    def _take_object(self, source: object) -> None:
        self.form = Form.OBJECT
        self.path = f"the {type(source).__name__} of rows"
        if arrow.is_streaming(source):
            raise ValueError(
                f"a streaming dataset ({type(source).__name__}) has no row numbers to read by: "
                "give it to a VideoStream, or load it without streaming=True"
            )
        if arrow.is_hugging_face(source) or arrow.is_table(source):
            self._objects = {None: arrow.snapshot(source)}
        elif isinstance(source, Mapping) and source and all(map(arrow.is_hugging_face, source.values())):
            self._objects = {str(name): dataset for name, dataset in source.items()}
            if self.options.split is None and len(source) > 1:
                raise splits.choice_needed(self.path, map(str, source))
        elif isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
            self._take_list(list(source))  # A copy, since its owner may shuffle it before the next pass.
        else:
            raise ValueError(
                f"a {type(source).__name__} is not a dataset: give a folder, a manifest, tar shards, a table, "
                "or a list of sources, of (source, label) pairs or of dicts"
            )
        if self.form is Form.OBJECT:
            self.options.refuse(self.path, "format")

    def _take_list(self, items: list[Any] | tuple[Any, ...]) -> None:
        self.path = "the list of sources"
        are_containers = all(
            isinstance(item, str | os.PathLike) and files.is_container(os.fsdecode(item)) for item in items
        )
        if not items or not are_containers:
            self._objects = {None: items}
            return
        self.form = Form.FILES
        self.files = files.expand([files.absolute(locate(self.root, os.fsdecode(item))) for item in items])
        self.root = self.root or files.folder_of(self.files[0])

    def _split_files(self) -> None:
        """Tell each file's split by its name. Files that the user named are taken together unless one is asked for."""
        chosen = self.options.split
        if self.form is not Form.FILES or (self._folder is None and chosen is None):
            return
        if len(self.files) == 1 and not self.is_sharded and self._folder is None:
            return  # Its `split` column decides.
        for file in self.files:
            self._file_splits[file] = splits.of_file(file.removeprefix(self._base).lstrip(os.sep), chosen)
        if chosen is None:
            splits.require_choice(self.path, self._file_splits.values())

    def _known_splits(self) -> set[str]:
        """Those that folders, files or keys name."""
        names = [*self._file_splits.values(), *self._objects]
        if self._folder is not None:
            names += self._folder.split_names()
        return {name for name in names if name}

    def _listed(self, *, takes_blocks: bool) -> Iterator[Listed]:
        """Everything in the input, less whole folders and files of other splits."""
        wanted = self.wanted
        if self._known_splits():
            wanted = replace(wanted, names=[name for name in wanted.names if name != "split"])
        if self.form is Form.VIDEO:
            yield from self._named("", item_rows([self.path], self.options, wanted))
        elif self._folder is not None and self.form is Form.FOLDER:
            yield from self._folder.rows(wanted, lambda file: self._file_rows(file, wanted))
        elif self.form is Form.OBJECT:
            for split, table in self._objects.items():
                if splits.is_chosen(split, self.options.split):
                    yield from _with_split(self._object_rows(table, split, wanted), split)
        else:
            yield from self._rows_of_files(replace(wanted, takes_blocks=takes_blocks))
            if self._folder is not None:
                yield from self._folder.beside_containers()

    def _rows_of_files(self, wanted: Wanted) -> Iterator[Listed]:
        """Shards are listed ahead of their turn."""
        chosen = [
            file for file in self.files if splits.is_chosen(self._file_splits.get(file), self.options.split)
        ]
        shards = list(filter(files.is_shard, chosen))
        at_once = _REMOTE_SHARDS_AT_ONCE if any(map(is_url, shards)) else _LOCAL_SHARDS_AT_ONCE
        calls = (functools.partial(self._list_shard, shard, wanted) for shard in shards)
        with contextlib.closing(side_by_side(calls, at_once)) as listings:
            for file in chosen:
                listing = next(listings) if files.is_shard(file) else None
                yield from _with_split(self._file_rows(file, wanted, listing), self._file_splits.get(file))

    def _list_shard(self, shard: str, wanted: Wanted) -> TarListing:
        archive = resolve(shard, self.retry_policy, self.storage_options)
        return list_shard(archive, self.options, wanted, self._listings)

    def _in_split(self, rows: Iterator[Listed]) -> Iterator[Listed]:
        chosen = self.options.split
        names = self._known_splits()
        has_column = bool(names) and (self.wanted.others or "split" in self.wanted.names)
        if chosen in (None, splits.ALL) and not has_column:
            yield from rows
            return
        is_found = False
        has_good_rows = False
        for row in rows:
            if isinstance(row, Skipped):
                yield row
                continue
            if isinstance(row, Block):
                has_good_rows = True
                names.update(filter(None, set(row.splits)))
                block, in_no_split = _block_in_split(row, chosen)
                yield from [_IN_NO_SPLIT] * in_no_split
                is_found |= any(block.splits)
                if has_column:
                    block = block._replace(values={"split": block.splits, **block.values})
                if block.paths:
                    yield block
                continue
            has_good_rows |= row.failure is None
            if row.split is not None:
                names.add(row.split)
            if not splits.is_chosen(row.split, chosen):
                continue
            # A row that failed before its split was read may belong to any.
            if row.split is None and row.failure is None and chosen not in (None, splits.ALL):
                yield _IN_NO_SPLIT
                continue
            is_found |= row.split is not None
            if has_column:
                row = row._replace(values={"split": row.split, **(row.values or {})})
            yield row
        if chosen is not None and chosen != splits.ALL and not is_found and (names or has_good_rows):
            raise splits.not_found(redact(self.path), chosen, names)

    def _object_rows(self, table: Any, split: str | None, wanted: Wanted) -> Iterator[Listed]:
        options = self.options
        if arrow.is_hugging_face(table):
            rows = arrow.hugging_face_rows(table, options, self.root, wanted, self.class_names())
        elif arrow.is_table(table):
            rows = record_rows(arrow.table_records(table), options, self.root, wanted)
        else:
            rows = item_rows(table, options, wanted)
        name = ""
        if split:
            name = f"the split {split!r}"
        try:
            yield from self._named(name, rows)
        except BadLine as error:
            raise ValueError(f"{self._place('', error.line)}: {scrub(error.cause)}") from None

    def _file_rows(
        self, file: str, wanted: Wanted, listing: Future[TarListing] | None = None
    ) -> Iterator[Listed]:
        """A file that can't be listed becomes one failed row, since nothing says how many it held."""
        is_whole_input = self.form is Form.FILES and len(self.files) == 1
        folder = self._own_folder(file)
        is_started = False
        try:
            for row in self._named(file, self._read(file, folder or self.root, wanted, listing)):
                is_started = True
                if isinstance(row, Row) and (folder or not is_whole_input):
                    path = row.path
                    if folder and path and row.source is None:
                        path = locate(folder, path)
                    row = row._replace(file=file, path=path)
                elif isinstance(row, Block) and (folder or not is_whole_input):
                    paths = row.paths
                    if folder:
                        paths = list(map(functools.partial(locate, folder), paths))
                    row = row._replace(file=file, paths=paths)
                yield row
            return
        except BadLine as error:
            if is_whole_input:
                raise ValueError(f"{self._place(file, error.line)}: {scrub(error.cause)}") from None
            reason = error.reason
            message = f"{self._unit(file)} {error.line}: {error.cause}"
        except UnicodeError as error:
            reason = Reason.BAD_ROW
            message = f"the text is cut short or damaged ({error})"
        except StorageError as error:
            reason = error.reason
            message = error.message
        except OSError as error:
            found = storage_error(error)
            reason = found.reason
            message = found.message
        if is_whole_input:
            raise ValueError(f"{redact(file)}: {scrub(message)}")
        part = "the rest" if is_started else "all"
        name = f"{part} of {redact(file)}"
        yield Row("", source=FailedRow(name, reason, scrub(message)), file=file)

    def _own_folder(self, file: str) -> str:
        """The folder that the file's paths are relative to, if that isn't the root."""
        has_root = self.options.root is not None and not (self._folder and self.root == self.path)
        folder = files.folder_of(file)
        if has_root or files.is_shard(file) or folder == self.root:
            return ""
        return folder

    def _read(
        self, file: str, root: str, wanted: Wanted, listing: Future[TarListing] | None
    ) -> Iterator[Listed]:
        if files.is_container(file):
            self.options.refuse("shards or Parquet files", "format")
        if listing is not None:
            return shard_rows(file, listing.result(), self.options, wanted)
        path = self.local(file)
        if files.is_parquet(file):
            return arrow.parquet_rows(file, path, self._base, self.options, root, wanted, self.class_names())
        return text.text_rows(path, self.options, root, wanted)

    def _named(self, file: str, rows: Iterator[Listed]) -> Iterator[Listed]:
        """Give each failed row a name that no other has, and a message that holds no secret."""
        for row in rows:
            if isinstance(row, Row) and row.source is not None and row.failure is not None:
                name = f"{self._unit(file)} {row.lines[0]}"
                if file:
                    name = f"{name} of {redact(file)}"
                row = row._replace(source=FailedRow(name, row.failure.reason, scrub(row.failure.message)))
            yield row

    def _unit(self, file: str) -> str:
        if self.form in (Form.OBJECT, Form.VIDEO):
            is_list = isinstance(self._objects.get(None), list | tuple)
            return "item" if is_list else "row"
        if file not in self._units:
            has_rows = files.is_container(file) or text.is_json_array(self.local(file))
            self._units[file] = "row" if has_rows else "line"
        return self._units[file]

    def _place(self, file: str, number: int) -> str:
        unit = self._unit(file)
        if unit == "item":
            return f"item {number}"
        return f"{redact(file or self.path)}, {unit} {number}"

    def _no_good_row(self, first: Row) -> ValueError:
        assert first.failure is not None
        name = first.failure.key
        if name.startswith(("line ", "row ", "item ")):
            name = self.where(first)
        message = f"{name}: {first.failure.message}"
        if self.tally.rows > 1:
            message += f" (all {self.tally.rows} rows that were listed failed, and this is the first)"
        return ValueError(message)

    def _warn(self, first_failed: Row | None) -> None:
        tally = self.tally
        source = redact(self.path)
        if first_failed is not None and first_failed.failure is not None and "failed" not in self._warned:
            self._warned.add("failed")
            first = f"{first_failed.failure.key}: {first_failed.failure.message}"
            message = f"{tally.failed.total()} of {tally.rows} rows can't be used. The first is {first}"
            counts = {"count": tally.failed.total(), "reasons": dict(tally.failed)}
            emit("warning", "rows_failed", source=source, **counts, message=message)
        if tally.skipped and "skipped" not in self._warned:
            self._warned.add("skipped")
            emit(
                "warning",
                "rows_skipped",
                source=source,
                count=tally.skipped.total(),
                skipped=dict(tally.skipped),
            )


def _with_split(rows: Iterator[Listed], split: str | None) -> Iterator[Listed]:
    if split is None:
        return rows
    return (_in_default_split(row, split) for row in rows)


def _in_default_split(row: Listed, split: str) -> Listed:
    if isinstance(row, Row) and not row.split:
        return row._replace(split=split)
    if isinstance(row, Block):
        return row._replace(splits=[own or split for own in row.splits])
    return row


def _block_in_split(block: Block, chosen: str | None) -> tuple[Block, int]:
    """The rows of the chosen split, and how many were left out for being in none."""
    if chosen in (None, splits.ALL):
        return block, 0
    kept = {name for name in set(block.splits) if name is not None and splits.is_chosen(name, chosen)}
    return block.where([name in kept for name in block.splits]), block.splits.count(None)
