"""Defines the rows that every manifest reader yields, and finds their paths on disk."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sureframe.sampling.request import Segment
from sureframe.storage.sources import is_url

_EXTENSIONS = (
    "264|265|3g2|3gp|asf|av1|avi|divx|dv|f4v|flv|gif|h264|h265|hevc|ivf|m2t|m2ts|m2v|m4v|mjpeg|mjpg|mkv|"
    "mov|mp4|mpeg|mpg|mts|mxf|nut|obu|ogg|ogv|ps|qt|rm|rmvb|ts|vob|webm|wmv|y4m"
)
VIDEO_SUFFIX = rf"\.(?i:{_EXTENSIONS})(?:\?\S*)?"
_VIDEO_NAME = re.compile(rf"{VIDEO_SUFFIX}$")
_WITH_QUERY = re.compile(rf"(.*?\.(?i:{_EXTENSIONS})(?=\?)|[^?]*(?=\?[\w.-]+=))\?(\S*)")

ListFormat = Literal["dali", "slowfast"]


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
    """What to read in place of ``path``, if the video is in memory or its place in an archive is known."""
    file: str = ""
    """The file that holds the row, if the dataset has several."""


@dataclass(frozen=True)
class ManifestOptions:
    """Options for a manifest. A column is given by name, or by a template such as ``{Class}/{FileName}``."""

    root: str | None = None
    path: str | None = None
    label: str | None = None
    start: str | None = None
    end: str | None = None
    format: ListFormat | None = None


@dataclass(frozen=True)
class Wanted:
    """Which columns a reader puts in each row's ``values``."""

    names: Collection[str] = ()
    """Every row must have these."""
    others: bool = False

    def __bool__(self) -> bool:
        return bool(self.names) or self.others

    def among(self, record: Mapping[str, Any], line: int) -> Mapping[str, Any] | None:
        for name in self.names:
            if name not in record:
                raise BadLine(line, f"columns= asks for {name!r}, but the row has only {list(record)}")
        return record if self.others else {name: record[name] for name in self.names} or None


class BadLine(ValueError):
    """An error in one line. The readers don't know the file's name, so ``Manifest`` adds it."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line, self.cause = line, cause


def looks_like_video(name: str) -> bool:
    return _VIDEO_NAME.search(name) is not None


def locate(root: str, path: str) -> str:
    """Return the file or URL that a row's path names.

    If no file has the literal name, try it as Windows-1252, with forward slashes, and in NFC and NFD.
    """
    if is_url(path):
        return path
    if is_url(root):
        return _joined(root, path.replace("\\", "/").removeprefix("./"))
    literal = os.path.join(root, path)
    if (path.isascii() and "\\" not in path) or os.path.lexists(literal):
        return literal
    portable = readable(path).replace("\\", "/")
    forms = [portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)]
    candidates = [os.path.join(root, form) for form in forms]
    return next(filter(os.path.lexists, candidates), candidates[0])


def _joined(root: str, path: str) -> str:
    """Under an HTTP root, ``#`` and ``?`` belong to the file's name, unless they start a query such as a signature."""
    if not root.startswith(("http://", "https://")):
        return f"{root.rstrip('/')}/{path}"
    folder, _, shared = root.partition("?")
    name, query = found.groups() if (found := _WITH_QUERY.fullmatch(path)) else (path, "")
    queries = "&".join(filter(None, (query, shared)))
    return (
        f"{folder.rstrip('/')}/{name.replace('#', '%23').replace('?', '%3F')}{'?' * bool(queries)}{queries}"
    )


def readable(text: str) -> str:
    """Decode a field as Windows-1252, which Excel saves, if its bytes aren't UTF-8.

    Each field is judged alone, because a file may mix both, and a path's raw bytes may name a real file.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape").decode("cp1252", "replace")
    return text
