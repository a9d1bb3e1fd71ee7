"""Keeps frame indexes in memory and on disk. An error in the cache never fails a sample."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cachetools
import numpy as np

from sureframe.forks import Locked
from sureframe.info import VideoInfo
from sureframe.media.container.decoder_setup import DecoderSetup
from sureframe.media.container.formats.joins import Join
from sureframe.media.container.packets import Packets
from sureframe.media.index import eviction
from sureframe.media.index.differences import CHUNK, differences
from sureframe.media.index.frame_index import DamagedGops, FrameIndex
from sureframe.media.picture.cropping import Cropping
from sureframe.sampling.timeline import Ints, Timeline
from sureframe.storage.atomic import atomic_path
from sureframe.storage.build import BUILD

FORMAT_VERSION = 1
_RULES = 10
"""The version of the indexing logic. Raise it when indexing detects more: other entries are then rebuilt."""
_MAGIC = b"sureframe index\n"
_MEMORY_ROWS = 400_000
"""About 32 MB."""
_ROWS_PER_ENTRY = 40
_UNUSABLE = (OSError, ValueError, LookupError, TypeError, MemoryError, zlib.error)
"""What an entry that is absent, damaged or out of date raises."""
_USE_GRAIN = 600
"""An entry's mtime says when it was last used, to within so many seconds."""


def default_folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.path.join(base, "sureframe", "index"))


Stamp = tuple[int, int]
"""An entry's inode and size, which show that it was replaced. Its mtime doesn't, since that marks each use."""


class _Remembered(NamedTuple):
    version: str
    stamp: Stamp | None
    frame_index: FrameIndex


class IndexCache(Locked):
    """``key`` names a source and stream. ``version`` changes whenever the source's content does."""

    def __init__(self) -> None:
        super().__init__()
        self._memory: cachetools.LRUCache[Path, _Remembered] = cachetools.LRUCache(
            _MEMORY_ROWS, getsizeof=lambda remembered: _rows_in(remembered.frame_index)
        )
        self._evictors: dict[tuple[str, int], eviction.Evictor] = {}

    def get(self, folder: str, key: str, version: str) -> FrameIndex | None:
        """The index in memory serves only until another process replaces the entry, as it does on disproving it."""
        path = _path(folder, key)
        stamp = _stamp_of(path)
        with self._lock:
            remembered = self._memory.get(path)
        index = None
        if remembered is not None and remembered.version == version:
            index = remembered.frame_index
            if stamp in (None, remembered.stamp):
                return index
        with contextlib.suppress(*_UNUSABLE):
            stored = _parse(_read(path), version)
            # A slower process may have stored its quick index over our surer one.
            if index is None or _sureness(stored) >= _sureness(index):
                index = stored
        if index is not None:
            self._remember(path, _Remembered(version, stamp, index))
        return index

    def put(self, folder: str, key: str, version: str, index: FrameIndex) -> None:
        path = _path(folder, key)
        stamp = None
        with contextlib.suppress(OSError, ValueError):
            stamp = self._write(folder, path, _serialise(index, version))
        self._remember(path, _Remembered(version, stamp, index))

    def get_bytes(self, folder: str, key: str, version: str) -> bytes | None:
        """What ``put_bytes`` stored under that key, if it is whole and for this version."""
        try:
            stored = _read(_path(folder, key))
            header, _, data = zlib.decompress(stored.removeprefix(_MAGIC)).partition(b"\n")
            _header(header, version)
        except _UNUSABLE:
            return None
        return data

    def put_bytes(self, folder: str, key: str, version: str, data: bytes) -> None:
        """Keep something else that was derived from a source. It goes on disk only."""
        header = json.dumps(_validity(version)).encode()
        with contextlib.suppress(OSError, ValueError):
            self._write(folder, _path(folder, key), _MAGIC + zlib.compress(header + b"\n" + data, 1))

    def _write(self, folder: str, path: Path, data: bytes) -> Stamp | None:
        most_bytes = eviction.bound()
        evictor = self._evictors.setdefault((folder, most_bytes), eviction.Evictor(folder, most_bytes))
        stamp = None
        if evictor.has_room_for(len(data)):
            with atomic_path(path) as temporary:
                Path(temporary).write_bytes(data)
                stamp = _stamp_of(Path(temporary))
        evictor.wrote(path, len(data))
        return stamp

    def _remember(self, path: Path, remembered: _Remembered) -> None:
        with self._lock:
            self._memory.pop(path, None)
            if _rows_in(remembered.frame_index) <= self._memory.maxsize:
                self._memory[path] = remembered


def stamp_reader(folder: str, key: str) -> Callable[[], Stamp | None]:
    """A quick function that gives the entry's present stamp."""
    return functools.partial(_stamp_of, _path(folder, key))


def _stamp_of(path: Path) -> Stamp | None:
    """None if there is no such entry."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size


def _sureness(index: FrameIndex) -> tuple[int, bool, int]:
    return ("table", "scan", "count").index(index.info.numbering), index.audited, len(index.damaged_gops)


def _rows_in(index: FrameIndex) -> int:
    return _ROWS_PER_ENTRY + len(index.packets)


def key_for(source_key: str, stream: int | None) -> str:
    return f"{stream}:{source_key}"


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


@functools.lru_cache(maxsize=4)  # A read asks for its path several times, and making one is slow.
def _path(folder: str, key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:40]
    return Path(folder, name[:2], f"{name}.index")


def _read(path: Path) -> bytes:
    """The entry's bytes. It is marked as used."""
    with open(path, "rb", opener=_without_blocking) as file:
        data = file.read() or b""
        with contextlib.suppress(OSError):
            if os.fstat(file.fileno()).st_mtime < time.time() - _USE_GRAIN:
                os.utime(file.fileno())
    return data


def _validity(version: str) -> dict[str, object]:
    return {"version": FORMAT_VERSION, "source_version": version, "build": BUILD, "rules": _RULES}


def _serialise(index: FrameIndex, version: str) -> bytes:
    timeline = index.timeline
    arrays = [getattr(index.packets, column.name) for column in fields(Packets)]
    arrays += [timeline.ticks, index.packet_of, index.entry_of, index.state, index.checksums]
    header = _validity(version) | {
        "info": vars(index.info),
        "time_base": str(timeline.time_base),
        "duration": str(timeline.duration),
        "coded_size": index.coded_size,
        "reorder_depth": index.reorder_depth,
        "audited": index.audited,
        "doubt": index.count_reason,
        "cropping": index.cropping,
        "cause": index.damage_cause,
        "setup": index.setup and vars(index.setup) | {"extradata": index.setup.extradata.hex()},
        "joins": index.joins,
        "damaged_gops": index.damaged_gops,
        "lengths": [len(array) for array in arrays],
    }
    packer = zlib.compressobj(1)
    parts = [_MAGIC, packer.compress(json.dumps(header).encode() + b"\n")]
    parts += (packer.compress(steps.astype("<i8", copy=False).data) for steps in differences(arrays))
    return b"".join([*parts, packer.flush()])


def _inflated(data: bytes) -> Iterator[bytes]:
    """A piece at a time, so that a long video's index is not held twice."""
    unpacker = zlib.decompressobj()
    for start in range(0, len(data), CHUNK):
        yield unpacker.decompress(data[start : start + CHUNK], 8 * CHUNK)
        while unpacker.unconsumed_tail and not unpacker.eof:
            yield unpacker.decompress(unpacker.unconsumed_tail, 8 * CHUNK)
    yield unpacker.flush()
    if not unpacker.eof:
        raise ValueError("the entry is cut off")


def _values(pieces: Iterable[bytes], count: int) -> Ints:
    values = np.empty(count, "<i8")
    rest = values.data.cast("B")
    for piece in pieces:
        rest[: len(piece)] = piece
        rest = rest[len(piece) :]
    if rest:
        raise ValueError("the entry has too few values")
    return np.cumsum(values, out=values)


def _header(text: bytes, version: str) -> Any:
    header = json.loads(text)
    if any(header[name] != value for name, value in _validity(version).items()):
        raise ValueError("the entry is for other content, or was made by other code")
    return header


def _parse(data: bytes, version: str) -> FrameIndex:
    pieces = _inflated(data.removeprefix(_MAGIC))
    text, _, body = next(pieces).partition(b"\n")
    header = _header(text, version)
    values = _values(itertools.chain([body], pieces), sum(header["lengths"]))
    bounds = itertools.pairwise(itertools.accumulate(header["lengths"], initial=0))
    *columns, ticks, packet_of, entry_of, state, checksums = (values[start:end] for start, end in bounds)
    cropping = header["cropping"]
    if cropping:
        cropping = Cropping(tuple(cropping[0]), *cropping[1:])
    setup = header["setup"]
    if setup:
        setup = DecoderSetup(**setup | {"extradata": bytes.fromhex(setup["extradata"])})
    return FrameIndex(
        info=VideoInfo(**header["info"]),
        timeline=Timeline(ticks, Fraction(header["time_base"]), Fraction(header["duration"])),
        coded_size=(header["coded_size"][0], header["coded_size"][1]),
        packets=Packets(*columns),
        packet_of=packet_of,
        entry_of=entry_of,
        state=state,
        checksums=checksums,
        reorder_depth=header["reorder_depth"],
        audited=header["audited"],
        count_reason=header["doubt"],
        cropping=cropping,
        damage_cause=header["cause"],
        setup=setup,
        joins=tuple(Join(*join) for join in header["joins"]),
        damaged_gops=tuple(DamagedGops(*gops) for gops in header["damaged_gops"]),
    )
