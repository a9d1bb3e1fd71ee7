"""Adapts a user's object of the ``Backend`` protocol to the engine."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import av

from sureframe.backends.cuda.context import Gpu
from sureframe.backends.pictures import Pictures
from sureframe.backends.protocol import Backend
from sureframe.backends.spec import BackendSpec, Device
from sureframe.errors import BackendError, Reason
from sureframe.media.decode.plan import Run, plan
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex


def import_path() -> tuple[str, ...]:
    """This process's module search path, in a form that holds in any working directory."""
    return tuple(os.path.abspath(folder) for folder in sys.path if isinstance(folder, str))


class UserBackend(BackendSpec):
    """``pickled`` is the backend as it was first pickled, or None if it never leaves this process."""

    is_thread_safe = False

    def __init__(self, backend: Backend, pickled: bytes | None) -> None:
        self.name = backend.name
        self.accelerated = backend.accelerated
        self._backend = backend
        self._pickled = pickled

    def preflight(self) -> None:
        self._backend.preflight()

    def check(self, index: FrameIndex, frames: Sequence[int]) -> None:
        self._backend.check(index, plan(index, frames))

    def open(self, number: int, gpu: Gpu | None) -> Device:
        return _UserDevice(self._backend, number)

    def for_subprocess(self) -> BackendSpec:
        return _PickledBackend(self.name, self.accelerated, pickle.dumps(self._backend), import_path())

    @property
    def identity(self) -> object:
        return self._pickled or id(self._backend)


@dataclass(frozen=True)
class _PickledBackend(BackendSpec):
    """The backend stays as bytes until it is opened, so that a failed import is an error and not a crash."""

    name: str
    accelerated: bool
    data: bytes
    path: tuple[str, ...]
    is_thread_safe = False

    def open(self, number: int, gpu: Gpu | None) -> Device:
        sys.path += [folder for folder in self.path if folder not in sys.path]
        try:
            return _UserDevice(pickle.loads(self.data), number)
        except Exception as error:
            raise BackendError(Reason.NOT_INSTALLED, f"a worker can't import it: {error!r}") from error


@dataclass(frozen=True)
class _UserDevice(Device):
    backend: Backend
    gpu_number: int

    def decode(self, video: Video, runs: Sequence[Run], threads: int = 1) -> Pictures:
        for number, picture in self.backend.decode(video, runs, self.gpu_number):
            if isinstance(picture, av.VideoFrame):
                yield number, picture
            else:
                from sureframe.media.picture.tensors import TensorPicture

                yield number, TensorPicture((picture,))
