"""Keeps frame indexes in memory and on disk. An error in the cache never fails a sample."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zlib
from collections import OrderedDict
from dataclasses import fields
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from sureframe.container.packets import Packets
from sureframe.forks import Locked
from sureframe.index.frame_index import FrameIndex
from sureframe.info import VideoInfo
from sureframe.picture.cropping import Cropping
from sureframe.sampling.timeline import Timeline
from sureframe.storage.atomic import atomic_path

FORMAT_VERSION = 1
_RULES = 5
"""The version of the indexing logic. Raise it when indexing detects more: other entries are then rebuilt."""
_MAGIC = b"sureframe index\n"
_MEMORY_ROWS = 400_000
"""About 32 MB."""
_ROWS_PER_ENTRY = 40


def default_folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.path.join(base, "sureframe", "index"))


class IndexCache(Locked):
    """``key`` names a source and stream. ``version`` changes whenever the source's content does."""

    def __init__(self) -> None:
        super().__init__()
        self._memory: OrderedDict[Path, tuple[str, FrameIndex]] = OrderedDict()
        self._rows = 0

    def get(self, folder: str, key: str, version: str) -> FrameIndex | None:
        path = _path(folder, key)
        with self._lock:
            remembered = self._memory.get(path)
        if remembered is not None and remembered[0] == version:
            index = remembered[1]
        else:
            try:
                with open(
                    path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
                ) as file:
                    index = _parse(file.read() or b"", version)
            except (OSError, ValueError, LookupError, TypeError, zlib.error):
                return None
        self._remember(path, version, index)
        return index

    def put(self, folder: str, key: str, version: str, index: FrameIndex) -> None:
        path = _path(folder, key)
        self._remember(path, version, index)
        with contextlib.suppress(OSError), atomic_path(path) as temporary:
            Path(temporary).write_bytes(_serialise(index, version))

    def _remember(self, path: Path, version: str, index: FrameIndex) -> None:
        with self._lock:
            if path in self._memory:
                self._rows -= _ROWS_PER_ENTRY + len(self._memory.pop(path)[1].packets)
            self._memory[path] = version, index
            self._rows += _ROWS_PER_ENTRY + len(index.packets)
            while self._rows > _MEMORY_ROWS:
                self._rows -= _ROWS_PER_ENTRY + len(self._memory.popitem(last=False)[1][1].packets)


def _path(folder: str, key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:40]
    return Path(folder, name[:2], f"{name}.index")


def _validity(version: str) -> dict[str, object]:
    # Another FFmpeg may split packets differently.
    return {"version": FORMAT_VERSION, "stamp": version, "av": av.__version__}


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
        "rules": _RULES,
        "lengths": [len(array) for array in arrays],
    }
    # Differences are small and repeat, so they compress well. They wrap, and so does the sum that undoes them.
    values = np.concatenate([[0], *arrays])
    steps, packer = np.diff(values).astype("<i8", copy=False), zlib.compressobj(1)
    parts = packer.compress(json.dumps(header).encode() + b"\n"), packer.compress(steps.data), packer.flush()
    return _MAGIC + b"".join(parts)


def _parse(data: bytes, version: str) -> FrameIndex:
    text, _, body = zlib.decompress(data.removeprefix(_MAGIC)).partition(b"\n")
    header = json.loads(text)
    if any(header[name] != value for name, value in _validity(version).items()):
        raise ValueError("the entry is for other content, or of another version")
    if header["rules"] != _RULES:
        raise ValueError("the entry was built by other indexing rules")
    values = np.cumsum(np.frombuffer(body, "<i8"), dtype=np.int64)
    *columns, ticks, packet_of, entry_of, state, checksums = np.split(
        values, np.cumsum(header["lengths"])[:-1]
    )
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
        cropping=(cropping := header["cropping"]) and Cropping(tuple(cropping[0]), *cropping[1:]),
        damage_cause=header["cause"],
    )
