"""How the engine sees a backend: a description in the caller's process, and an object for each device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from sureframe.backends.cuda.context import Gpu
    from sureframe.backends.pictures import Pictures
    from sureframe.media.decode.plan import Run
    from sureframe.media.decode.video import Video
    from sureframe.media.index.frame_index import FrameIndex


class Device(ABC):
    """One backend on one device. It lives in a worker, and holds all the state that decoding needs."""

    gpu: Gpu | None = None
    """If set, the pictures are tensors on this GPU, which stay valid while they are held."""

    @abstractmethod
    def decode(self, video: Video, runs: Sequence[Run], threads: int = 1) -> Pictures:
        """Yield each frame of each run with its number, in order."""

    def engines(self) -> int | None:
        """How many hardware decoders the device has, if that is known."""
        if self.gpu is None:
            return None
        return self.gpu.engines()

    def activated(self) -> AbstractContextManager[None]:
        """A thread must be in this block to call the other methods, or to use their pictures."""
        if self.gpu is None:
            return nullcontext()
        return self.gpu.activated()


class BackendSpec(ABC):
    """Describes a backend, and holds no state. It is hashable, and travels to workers by pickle."""

    name: str
    accelerated: bool
    """The backend gets sessions in the device's worker and is verified, and its failures blame no file."""
    is_optional: bool = False
    """Nobody asked for a GPU, so on a machine without one this backend is off with no warning."""
    uses_threads: ClassVar[bool] = False
    """One sample may be split among the CPUs that other samples leave idle."""
    is_thread_safe: ClassVar[bool] = True
    """All sessions in a process share one Device. Otherwise each session opens its own."""

    @property
    def uses_cuda(self) -> bool:
        """The worker starts the GPU for it, and can leave its frames there."""
        return False

    @property
    def takes_hidden_pictures(self) -> bool:
        return True

    def preflight(self) -> None:  # noqa: B027 (a backend may need nothing)
        """Raise BackendError if the machine lacks something. Runs once in the caller's process."""

    def check(self, index: FrameIndex, frames: Sequence[int]) -> None:  # noqa: B027 (it may take everything)
        """Raise BackendError unless those frames can be decoded exactly. Runs in the caller's process."""

    @abstractmethod
    def open(self, number: int, gpu: Gpu | None) -> Device:
        """Runs in a worker, and may be slow. ``gpu`` is the GPU of that number, if the backend ``uses_cuda``."""

    def for_subprocess(self) -> BackendSpec:
        """What is sent to a worker process in this object's place."""
        return self

    @property
    def identity(self) -> object:
        """Equal for two specs if a self-test that one passed holds for the other."""
        return self
