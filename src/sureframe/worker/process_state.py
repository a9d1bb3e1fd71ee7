"""What the sessions of one process share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from sureframe.backends.cuda.context import Gpu, GpuChoice
from sureframe.backends.spec import BackendSpec, Device
from sureframe.forks import Locked
from sureframe.media.index.cache import IndexCache
from sureframe.worker.frame_cache.folder import BoundedFolder
from sureframe.worker.frame_cache.options import FrameCache

T = TypeVar("T")


class ProcessState(Locked):
    """Recent indexes, frame caches, GPUs, and the built-in backends' devices."""

    def __init__(self, *, is_subprocess: bool) -> None:
        super().__init__()
        self.indexes = IndexCache()
        self.is_subprocess = is_subprocess
        self.reindexes = 0
        """How often decoding has disproved an index."""
        self._frame_folders: dict[FrameCache, BoundedFolder] = {}
        self._gpus: dict[GpuChoice, Gpu] = {}
        self._devices: dict[tuple[BackendSpec, GpuChoice], Device] = {}
        self._results: dict[tuple[Device, Hashable], Any] = {}

    def frame_folder(self, cache: FrameCache) -> BoundedFolder:
        if cache not in self._frame_folders:
            self._frame_folders.setdefault(cache, BoundedFolder(str(cache.folder), cache.max_bytes))
        return self._frame_folders[cache]

    def device(self, backend: BackendSpec, choice: GpuChoice) -> Device:
        key = backend, choice
        device = self._devices.get(key)
        if device is not None:
            return device
        with self._lock:
            if key not in self._devices:
                self._devices[key] = self.open(backend, choice)
            return self._devices[key]

    def open(self, backend: BackendSpec, choice: GpuChoice) -> Device:
        """One session at a time opens a backend, since threads that import torch together can break it."""
        with self._lock:
            if backend.uses_cuda and choice not in self._gpus:
                self._gpus[choice] = Gpu(choice, is_subprocess=self.is_subprocess)
            return backend.open(choice.number, self._gpus[choice] if backend.uses_cuda else None)

    def test_once(self, device: Device, name: Hashable, test: Callable[[], T]) -> T:
        """Sessions that share a device share its decoders, so one result holds for them all."""
        with self._lock:
            if (device, name) not in self._results:
                self._results[device, name] = test()
            result: T = self._results[device, name]
            return result

    def free_gpu_memory(self) -> None:
        for gpu in list(self._gpus.values()):
            gpu.decoders.drop_idle()
