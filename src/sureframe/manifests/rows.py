"""What every kind of listing yields, and how its paths are found on disk."""

from __future__ import annotations

import os
import re
import unicodedata
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sureframe.sampling.request import Segment
from sureframe.storage.sources import is_url

EXTENSIONS = [
    "264",
    "265",
    "3g2",
    "3gp",
    "asf",
    "av1",
    "avi",
    "divx",
    "dv",
    "f4v",
    "flv",
    "gif",
    "h264",
    "h265",
    "hevc",
    "ivf",
    "m2t",
    "m2ts",
    "m2v",
    "m4v",
    "mjpeg",
    "mjpg",
    "mkv",
    "mov",
    "mp4",
    "mpeg",
    "mpg",
    "mts",
    "mxf",
    "nut",
    "obu",
    "ogg",
    "ogv",
    "ps",
    "qt",
    "rm",
    "rmvb",
    "ts",
    "vob",
    "webm",
    "wmv",
    "y4m",
]
VIDEO_SUFFIX = rf"\.(?i:{'|'.join(EXTENSIONS)})(?:\?\S*)?"
_VIDEO_NAME = re.compile(rf"{VIDEO_SUFFIX}$")

ListFormat = Literal["dali", "slowfast"]


class Row(NamedTuple):
    path: str
    """As written: see ``locate``."""
    label: str | None = None
    segment: Segment | None = None
    lines: tuple[int, int] = (0, 0)
    """The first and last line of the manifest that it takes up, from 1."""


@dataclass(frozen=True)
class ManifestOptions:
    """How to read a manifest. Each column is a name, or a template such as ``"{Class}/{FileName}"``."""

    root: str | None = None
    path: str | None = None
    label: str | None = None
    start: str | None = None
    end: str | None = None
    format: ListFormat | None = None


class BadLine(ValueError):
    """Raised by readers, which don't know the manifest's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def looks_like_video(name: str) -> bool:
    return _VIDEO_NAME.search(name) is not None


def locate(root: str, path: str) -> str:
    """The source that a row names. A spelling from another system is tried when the literal one is absent."""
    if is_url(path):
        return path
    if is_url(root):
        return root.rstrip("/") + "/" + path.replace("\\", "/").removeprefix("./")
    literal = os.path.join(root, path)
    if (path.isascii() and "\\" not in path) or os.path.lexists(literal):
        return literal
    portable = readable(path).replace("\\", "/")
    forms = [portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)]
    candidates = [os.path.join(root, form) for form in forms]
    return next(filter(os.path.lexists, candidates), candidates[0])


def readable(text: str) -> str:
    """Bytes that weren't UTF-8 are taken for Windows-1252, which is what Excel saves."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape").decode("cp1252", "replace")
    return text
