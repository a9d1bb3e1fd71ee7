"""The stored form of one result: a line that names the format, a CRC, a line of JSON, the pixels and the sound."""

from __future__ import annotations

import json
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sureframe.info import VideoInfo
from sureframe.sampling.timeline import Bools, Ints

FORMAT_VERSION = 1
_MAGIC = b"sureframe frames %d\n" % FORMAT_VERSION
_BODY = len(_MAGIC) + 4


class CachedResult(NamedTuple):
    pixels: NDArray[np.uint8]
    audio: NDArray[np.float32] | None
    indices: Ints
    timestamps: NDArray[np.float64]
    mask: Bools
    info: VideoInfo
    backend: str
    audio_rate: int | None = None


def serialise(name: str, entry: CachedResult) -> bytes:
    arrays = [np.ascontiguousarray(array) for array in (entry.pixels, entry.audio) if array is not None]
    header = {
        "name": name,
        "arrays": [(array.dtype.str, array.shape) for array in arrays],
        "indices": entry.indices.tolist(),
        "timestamps": entry.timestamps.tolist(),
        "mask": entry.mask.tolist(),
        "info": vars(entry.info),
        "backend": entry.backend,
        "audio_rate": entry.audio_rate,
    }
    parts: list[Any] = [
        json.dumps(header).encode() + b"\n",
        *(array.reshape(-1).view(np.uint8) for array in arrays),
    ]
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return b"".join([_MAGIC, crc.to_bytes(4), *parts])


def parse(name: str, data: bytes) -> CachedResult | None:
    """None for an entry that is torn, damaged, of another version or under the wrong name. Pixels are read-only."""
    if data[:_BODY] != _MAGIC + zlib.crc32(memoryview(data)[_BODY:]).to_bytes(4) or len(data) == _BODY:
        return None
    at = data.index(b"\n", _BODY) + 1
    header = json.loads(data[_BODY:at])
    arrays = []
    if header["name"] != name:
        return None
    for dtype, shape in header["arrays"]:
        arrays.append(np.ndarray(shape, dtype, data, at))
        at += arrays[-1].nbytes
    return CachedResult(
        arrays[0],
        arrays[1].copy() if len(arrays) > 1 else None,
        np.array(header["indices"], np.int64),
        np.array(header["timestamps"], np.float64),
        np.array(header["mask"], np.bool_),
        VideoInfo(**header["info"]),
        header["backend"],
        header.get("audio_rate"),
    )
