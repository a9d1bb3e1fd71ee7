"""A folder of numbered pictures, read as one file: a table of the pictures, and then their bytes."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import os
import re
import stat
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from sureframe import arguments
from sureframe.errors import Reason, StorageError
from sureframe.storage.block_cache import Fetch
from sureframe.storage.frame_numbers import numbered
from sureframe.storage.keys.redaction import redact
from sureframe.storage.local_file import FileIdentity, FileRange, FileVersion
from sureframe.storage.retry import changed, storage_error

FOLDER_URL = re.compile(
    r"frames://(?P<fps>[1-9]\d{0,11}(?:/[1-9]\d{0,11})?)(?::(?P<offset>\d{1,18}):(?P<count>[1-9]\d{0,17}))?"
    r"::(?P<path>.+)",
    re.DOTALL,
)

_MAGIC = b"sfframes"
_HEAD = struct.Struct("<8sQQQQ")
"""The magic, the frame rate's numerator and denominator, and the numbers of frames and of pictures."""
_ROW = struct.Struct("<QQ")
"""A picture's frame number and size."""
_LAST_FRAME = 1 << 62


@dataclass(frozen=True, repr=False)
class FrameFolder:
    """A folder of numbered pictures, as a source.

    The lowest number is frame 0. A picture that is missing or broken keeps its place, and is masked.
    ``str`` gives text such as ``frames://30::clips/7``, which is the same source in a manifest or a command.

    Args:
        path: A path or a URL. If the folder holds several series, end it with a pattern, as in ``clip/img_*.jpg``.
        fps: The frames in a second.

    Raises:
        ValueError: An argument is not allowed.

    Example:
        >>> str(sureframe.FrameFolder("s3://bucket/clip", fps=25))
        'frames://25::s3://bucket/clip'
    """

    path: str | os.PathLike[str]
    fps: float | Fraction = 30

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise ValueError(f"path={self.path!r} is not allowed: give a folder's path or URL")
        arguments.number("fps", self.fps, above_zero=True)
        if not FOLDER_URL.fullmatch(str(self)):
            raise ValueError(f"fps={self.fps!r} is not allowed: give a usual frame rate")

    def __str__(self) -> str:
        return f"frames://{arguments.exact(self.fps)}::{os.fsdecode(self.path)}"

    def __fspath__(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return f"FrameFolder({redact(os.fsdecode(self.path))!r}, fps={self.fps!r})"


@dataclass(frozen=True)
class FolderTerms:
    """What a folder's URL states before its path. ``str`` gives that start of the URL."""

    fps: Fraction = Fraction(30)
    listed: range | None = None
    """The frames that a rawframe list gives the row. They are the whole video, whichever pictures are there."""

    @classmethod
    def of(cls, url: re.Match[str]) -> FolderTerms:
        if url["count"] is None:
            return cls(Fraction(url["fps"]))
        offset = int(url["offset"])
        return cls(Fraction(url["fps"]), range(offset, offset + int(url["count"])))

    def __str__(self) -> str:
        if self.listed is None:
            return f"frames://{self.fps}::"
        return f"frames://{self.fps}:{self.listed.start}:{len(self.listed)}::"


def split_pattern(path: str) -> tuple[str, str]:
    """The folder, and the pattern for its pictures' names."""
    folder, slash, last = path.rpartition("/")
    if "*" in last and slash:
        return folder or "/", last
    return path, "*"


class Picture(NamedTuple):
    name: str
    size: int
    tag: object
    """It changes when the picture does. None if nothing tells."""


class Table(NamedTuple):
    fps: Fraction
    num_frames: int
    frames: list[int]
    """Each picture's frame number, in increasing order."""
    starts: list[int]
    """Where each picture's bytes start, and where the last one's end."""


def read_table(fetch: Fetch, size: int) -> Table | None:
    """None if the bytes are not those of a ``JoinedPictures``."""
    if size < _HEAD.size:
        return None
    magic, numerator, denominator, num_frames, count = _HEAD.unpack(fetch(0, _HEAD.size))
    first = _HEAD.size + count * _ROW.size
    if magic != _MAGIC or not (numerator and denominator and count) or first > size:
        return None
    frames, sizes = zip(*_ROW.iter_unpack(fetch(_HEAD.size, first - _HEAD.size)), strict=True)
    return Table(Fraction(numerator, denominator), num_frames, list(frames), _starts(first, sizes))


def _starts(first: int, sizes: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=first))


class JoinedPictures:
    """``pictures`` are by frame number, in order."""

    def __init__(self, terms: FolderTerms, pictures: Mapping[int, Picture]) -> None:
        self._pictures = list(pictures.values())
        rows = (_ROW.pack(min(frame, _LAST_FRAME), picture.size) for frame, picture in pictures.items())
        num_frames = min(max(pictures), _LAST_FRAME) + 1
        if terms.listed is not None:
            num_frames = len(terms.listed)
        head = _HEAD.pack(_MAGIC, terms.fps.numerator, terms.fps.denominator, num_frames, len(pictures))
        self._table = head + b"".join(rows)
        self._starts = _starts(len(self._table), (picture.size for picture in self._pictures))
        tag = None
        if all(picture.tag is not None for picture in self._pictures):
            tag = hashlib.sha256(self._table + ascii(self._pictures).encode()).hexdigest()[:32]
        self.version = FileVersion(self._starts[-1], tag)

    def fetch(self, at: int, count: int, read: Callable[[Picture, int, int], bytes]) -> bytes:
        """``read`` gives a picture's bytes at an offset and of a length."""
        end = at + count
        parts = [self._table[at:end]]
        first = max(0, bisect.bisect_right(self._starts, at) - 1)
        for number in range(first, bisect.bisect_left(self._starts, end)):
            picture = self._pictures[number]
            offset = max(0, at - self._starts[number])
            length = min(picture.size, end - self._starts[number]) - offset
            if length > 0:
                parts.append(read(picture, offset, length))
        return b"".join(parts)


@dataclass(frozen=True)
class FolderRange(FileRange):
    """A local folder. ``path`` may end in a pattern."""

    terms: FolderTerms = field(default_factory=FolderTerms)

    def version(self) -> FileVersion:
        return self.open().identity.version

    def open(self) -> OpenFolder:
        return OpenFolder(self)


class OpenFolder:
    """Stands where an ``OpenFile`` does. It holds no descriptor, and opens a picture for each read of it."""

    def __init__(self, location: FolderRange) -> None:
        self._folder, pattern = split_pattern(location.path)
        try:
            names = os.listdir(self._folder)
        except NotADirectoryError:
            raise StorageError(Reason.MISSING, "there is no such folder: the path is a file") from None
        except (OSError, ValueError) as error:
            raise storage_error(error) from None
        frames = numbered(names, pattern, location.terms.listed)
        pictures = {frame: self._describe(name) for frame, name in frames.items()}
        self._joined = JoinedPictures(location.terms, pictures)
        version = self._joined.version
        # With the tag for a head, no other listing passes for this one grown longer.
        self.identity = FileIdentity(version, 0, zlib.crc32(str(version.mtime).encode()))

    def fetch(self, at: int, count: int) -> bytes:
        return self._joined.fetch(at, count, self._read)

    def require_unchanged(self) -> None:
        """Each picture is checked as it is read."""

    def close(self) -> None:
        """Nothing is open between reads."""

    def _describe(self, name: str) -> Picture:
        try:
            with suppress(FileNotFoundError):
                found = os.stat(f"{self._folder}/{name}")
                size = found.st_size if stat.S_ISREG(found.st_mode) else 0
                return Picture(name, size, _tag_of(found))
        except OSError as error:
            raise storage_error(error) from None
        return Picture(name, 0, "a broken link")

    def _read(self, picture: Picture, at: int, count: int) -> bytes:
        try:
            # Without O_NONBLOCK, a named pipe that had taken the picture's place would wait for a writer.
            descriptor = os.open(f"{self._folder}/{picture.name}", os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = os.pread(descriptor, count, at)
                found = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise changed() from None
        except OSError as error:
            raise storage_error(error) from None
        if len(data) < count or _tag_of(found) != picture.tag:
            raise changed()
        return data


def _tag_of(found: os.stat_result) -> tuple[int, int]:
    return found.st_mtime_ns, found.st_ctime_ns
