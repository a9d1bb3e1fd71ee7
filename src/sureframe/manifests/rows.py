"""Defines the rows that every manifest reader yields, and finds their paths on disk.

Whatever an input lists becomes a row that can be served, a row that has failed, or something that is skipped.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sureframe.errors import Reason, StorageError
from sureframe.sampling.request import Segment
from sureframe.storage.base import Source
from sureframe.storage.frame_folder import FOLDER_URL, FrameFolder
from sureframe.storage.keys.redaction import scrub
from sureframe.storage.local_file import FileVersion
from sureframe.storage.sources import is_url

_EXTENSIONS = (
    "264|265|3g2|3gp|asf|av1|avi|divx|dv|f4v|flv|gif|h264|h265|hevc|ivf|m2t|m2ts|m2v|m4v|mjpeg|mjpg|mkv|"
    "mov|mp4|mpeg|mpg|mts|mxf|nut|obu|ogg|ogv|ps|qt|rm|rmvb|ts|vob|webm|wmv|y4m"
)
VIDEO_SUFFIX = rf"\.(?i:{_EXTENSIONS})(?:\?\S*)?"
_PICTURES = "bmp|jpeg|jpg|png|tif|tiff|webp"
PICTURE_SUFFIX = rf"\.(?i:{_PICTURES})(?:\?\S*)?"
_PICTURE_NAME = re.compile(rf"{PICTURE_SUFFIX}$")
_VIDEO_NAME = re.compile(rf"{VIDEO_SUFFIX}$")
_WITH_QUERY = re.compile(rf"(.*?\.(?i:{_EXTENSIONS}|{_PICTURES})(?=\?)|[^?]*(?=\?[\w.-]+=))\?(\S*)")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
LONGEST_PATH = 16 << 10
"""In characters. A signed URL has about two thousand."""

BLANKS = frozenset({"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"})

ListFormat = Literal["dali", "slowfast", "rawframes", "rawframes_offset"]


class FailedRow(Source):
    """Stands for the video of a row that was found bad while it was listed. Reading it raises the cause."""

    is_stable = False
    is_reported = True
    """The manifest has warned of it, with all the others, so reading it needs no warning of its own."""

    def __init__(self, name: str, reason: Reason, message: str) -> None:
        self.key = name
        self.display_name = name
        self.reason = reason
        self.message = message

    def version(self) -> FileVersion:
        raise StorageError(self.reason, self.message)

    def fetch(self, at: int, count: int) -> bytes:
        raise StorageError(self.reason, self.message)


class Row(NamedTuple):
    path: str
    """The path as the manifest spells it. ``locate`` turns it into a source."""
    label: str | None = None
    segment: Segment | None = None
    lines: tuple[int, int] = (0, 0)
    """The row's first and last line in the manifest, counted from 1. In a table or a list, its number from 0."""
    values: Mapping[str, Any] | None = None
    """The row's columns, if any were asked for."""
    source: Any = None
    """What to read in place of ``path``: a video in memory, its place in a shard or a table, or a FailedRow."""
    file: str = ""
    """The file that holds the row, unless the input is just that file."""
    split: str | None = None

    @property
    def failure(self) -> FailedRow | None:
        if isinstance(self.source, FailedRow):
            return self.source
        return None


class Skipped(NamedTuple):
    """Something in the input that is no row, such as a README."""

    cause: str


class Block(NamedTuple):
    """Good rows of one table, by column. It stands for as many ``Row``s, and is much quicker to make and to pack."""

    numbers: Sequence[int]
    paths: list[str]
    labels: list[str | None]
    splits: list[str | None]
    segments: NDArray[np.float64] | None = None
    """Each row's start, end and ``includes_end``. NaN stands for None."""
    values: Mapping[str, list[Any]] = {}
    places: list[str | None] | None = None
    """From a saved manifest, as ``places`` writes them."""
    file: str = ""

    def where(self, is_kept: list[bool]) -> Block:
        def kept(column: Any) -> Any:
            return list(itertools.compress(column, is_kept))

        return self._replace(
            numbers=kept(self.numbers),
            paths=kept(self.paths),
            labels=kept(self.labels),
            splits=kept(self.splits),
            segments=None if self.segments is None else self.segments[is_kept],
            values={name: kept(column) for name, column in self.values.items()},
            places=self.places and kept(self.places),
        )


Listed = Row | Block | Skipped


@dataclass
class RowCounts:
    """What one pass over a manifest found."""

    rows: int = 0
    """Failed rows count too."""
    failed: Counter[str] = field(default_factory=Counter)
    """By reason."""
    skipped: Counter[str] = field(default_factory=Counter)
    """By cause, in words."""


class VideoColumns(NamedTuple):
    """Where one of a row's several videos is found."""

    name: str
    path: str
    start: str | None = None
    end: str | None = None


ByVideo = str | Mapping[str, str] | None
"""A column, or one for each of a row's videos."""


@dataclass(frozen=True)
class ManifestOptions:
    """Options for a manifest. A column is given by name, or by a template such as ``{Class}/{FileName}``."""

    root: str | None = None
    path: str | None = None
    label: str | None = None
    start: str | None = None
    end: str | None = None
    format: ListFormat | None = None
    split: str | None = None
    images: bool = False
    """Whether a still picture may be a row."""
    videos: tuple[VideoColumns, ...] = ()
    """If a row has several. ``path``, ``start`` and ``end`` are then those of the one that is listed."""

    def with_columns(self, path: ByVideo, start: ByVideo, end: ByVideo) -> ManifestOptions:
        """Raises ValueError unless the dicts among them name the same videos."""
        if not isinstance(path, Mapping):
            if isinstance(start, Mapping) or isinstance(end, Mapping):
                raise ValueError("a dict is not allowed as start= or end=, unless path= is a dict too")
            return replace(self, path=path, start=start, end=end)
        if not path or not all(isinstance(text, str) and text for pair in path.items() for text in pair):
            raise ValueError(
                f"path={path!r} is not allowed: give each video's name, and its column or template"
            )
        starts = _for_each_video("start", start, path)
        ends = _for_each_video("end", end, path)
        videos = tuple(VideoColumns(name, path[name], starts[name], ends[name]) for name in path)
        return replace(self, videos=videos).of_video(videos[0])

    def of_video(self, video: VideoColumns) -> ManifestOptions:
        return replace(self, path=video.path, start=video.start, end=video.end)

    def may_be_row(self, name: str) -> bool:
        """Whether a file of that name is of a kind that makes a row."""
        return looks_like_video(name) or (self.images and looks_like_picture(name))

    def refuse(self, what: str, *names: str) -> None:
        """Raise if one of those options is set, since it would have no effect on ``what``."""
        for name in names:
            value = getattr(self, name)
            if value is not None:
                raise ValueError(f"{name}={value!r} can't be used with {what}")


def _for_each_video(option: str, value: ByVideo, names: Collection[str]) -> Mapping[str, str | None]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    if set(value) != set(names) or not all(isinstance(text, str) and text for text in value.values()):
        raise ValueError(f"{option}={value!r} is not allowed: give a column for each of {listing(names)}")
    return value


@dataclass(frozen=True)
class Wanted:
    """Which columns a reader puts in each row's ``values``."""

    names: Collection[str] = ()
    """A row that lacks one of these fails."""
    others: bool = False
    is_copy: bool = False
    """The other columns are only copied, so a broken one is kept as it is and fails no row."""
    needs_spans: bool = False
    """The rows will be sampled, so a column of starts or ends that nothing uses is an error."""
    takes_blocks: bool = False

    def __bool__(self) -> bool:
        return bool(self.names) or self.others

    def among(self, record: Mapping[str, Any], line: int) -> Mapping[str, Any] | None:
        named = {}
        for name in self.names:
            column = find_column(name, record)
            if column is None:
                raise BadLine(line, f"columns= asks for {name!r}, but the row has only {listing(record)}")
            named[name] = record[column]
        if self.is_copy and not named:
            return record
        if self.others:
            return {**record, **named}
        return named or None


EVERY_COLUMN = Wanted(others=True, is_copy=True)


class BadLine(ValueError):
    """An error in one line. The readers don't know the file's name, so ``Manifest`` adds it.

    A reader turns it into a failed row, or raises it if it concerns the whole file.
    """

    def __init__(self, line: int, cause: str, reason: Reason = Reason.BAD_ROW) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line = line
        self.cause = cause
        self.reason = reason

    def row(self, lines: tuple[int, int] | None = None, label: str | None = None) -> Row:
        """The failed row. ``Manifest`` gives it its name."""
        failure = FailedRow("", self.reason, self.cause)
        return Row("", label, None, lines or (self.line, self.line), None, failure)


@functools.lru_cache(maxsize=1 << 14)
def column_key(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of that name, or else the only one that differs from it just in case, spaces or punctuation."""
    if name in columns:
        return name
    key = column_key(name)
    alike = [column for column in columns if column_key(str(column)) == key]
    if key and len(alike) == 1:
        return alike[0]
    return None


def brief(text: str, most: int = 80) -> str:
    """The start of a user's text, for a message. Secrets go first, since half a URL may not be recognised as one."""
    return scrub(text[:LONGEST_PATH])[:most]


def listing(names: Collection[str]) -> str:
    """The first of the names, for a message."""
    shown = [brief(str(name)) for name, _ in zip(names, range(30), strict=False)]
    if len(shown) < len(names):
        return f"{shown} and {len(names) - len(shown)} more"
    return str(shown)


def require_path(path: str, line: int) -> None:
    if not path:
        raise BadLine(line, "the path is empty, so the row has no video", Reason.MISSING)
    if len(path) > LONGEST_PATH:
        raise BadLine(line, f"the path is longer than the limit of {LONGEST_PATH:,} characters")
    if "\0" in path:
        raise BadLine(line, "the path holds a zero byte")


def has_stray_bytes(text: str) -> bool:
    """Whether decoding met bytes that aren't in the file's encoding."""
    return not text.isascii() and _STRAY_BYTE.search(text) is not None


def looks_like_video(name: str) -> bool:
    return len(name) <= LONGEST_PATH and _VIDEO_NAME.search(name) is not None


def looks_like_picture(name: str) -> bool:
    return len(name) <= LONGEST_PATH and _PICTURE_NAME.search(name) is not None


def locate(root: str, path: str) -> str:
    """Return the file or URL that a row's path names.

    If no file has the literal name, try it with forward slashes, in NFC and NFD, and in Windows-1252's bytes.
    """
    if is_url(path):
        frames = FOLDER_URL.fullmatch(path)
        if frames and root:
            return path[: frames.start("path")] + locate(root, frames["path"])
        return path
    if is_url(root):
        return _joined(root, path.replace("\\", "/").removeprefix("./"))
    literal = os.path.join(root, path)
    if (path.isascii() and "\\" not in path) or os.path.lexists(literal):
        return literal
    portable = path.replace("\\", "/")
    forms = [portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)]
    with contextlib.suppress(UnicodeError):
        # A listing of files whose names aren't UTF-8 is read as Windows-1252.
        forms.append(os.fsdecode(portable.encode("cp1252")))
    candidates = [os.path.join(root, form) for form in forms]
    return next(filter(os.path.lexists, candidates), candidates[0])


def locate_video(root: str, path: str) -> str:
    """As ``locate``, but a local folder stands for its numbered pictures. An empty root is the working folder."""
    if root:
        path = locate(root, path)
    if looks_like_video(path) or is_url(path) or not os.path.isdir(path):
        return path
    return str(FrameFolder(path))


def _joined(root: str, path: str) -> str:
    """Under an HTTP root, ``#`` and ``?`` belong to the file's name, unless they start a query such as a signature."""
    if not root.startswith(("http://", "https://")):
        return f"{root.rstrip('/')}/{path}"
    folder, _, shared = root.partition("?")
    found = _WITH_QUERY.fullmatch(path)
    name = path
    query = ""
    if found:
        name, query = found.groups()
    url = f"{folder.rstrip('/')}/{name.replace('#', '%23').replace('?', '%3F')}"
    queries = "&".join(filter(None, (query, shared)))
    if queries:
        url += f"?{queries}"
    return url
