"""Stands in for decord's video reading."""

from sureframe.compat.decord import base, bridge, logging, ndarray, video_reader
from sureframe.compat.decord.base import DECORDError, DECORDLimitReachedError
from sureframe.compat.decord.ndarray import cpu, gpu
from sureframe.compat.decord.video_reader import VideoReader
from sureframe.compat.unsupported import submodule, unsupported

__version__ = "0.6.0+sureframe"

nd = ndarray
AudioReader = unsupported("decord.AudioReader")
AVReader = unsupported("decord.AVReader")
VideoLoader = unsupported("decord.VideoLoader")

# Programs take the errors and the context's type from here, though it is private.
_ffi = submodule(
    f"{__name__}._ffi",
    base=submodule(
        f"{__name__}._ffi.base", DECORDError=DECORDError, DECORDLimitReachedError=DECORDLimitReachedError
    ),
    ndarray=submodule(f"{__name__}._ffi.ndarray", DECORDContext=ndarray.DECORDContext),
)

__all__ = [
    "AVReader",
    "AudioReader",
    "DECORDError",
    "DECORDLimitReachedError",
    "VideoLoader",
    "VideoReader",
    "base",
    "bridge",
    "cpu",
    "gpu",
    "logging",
    "nd",
    "ndarray",
    "video_reader",
]
