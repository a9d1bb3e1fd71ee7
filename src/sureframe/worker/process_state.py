"""What the sessions of one process share."""

from __future__ import annotations

from collections.abc import Callable

from sureframe.backends.spec import BackendSpec, Device
from sureframe.backends.testclip import Traits
from sureframe.forks import Locked
from sureframe.gpu.context import Gpu, GpuChoice
from sureframe.index.cache import IndexCache
from sureframe.ipc.messages import SelfTestPassed


class ProcessState(Locked):
    """Recent indexes, GPUs, and the built-in backends' devices."""

    def __init__(self, *, is_subprocess: bool) -> None:
        super().__init__()
        self.indexes, self.is_subprocess = IndexCache(), is_subprocess
        self._gpus: dict[GpuChoice, Gpu] = {}
        self._devices: dict[tuple[BackendSpec, GpuChoice], Device] = {}
        self._passed: dict[tuple[Device, Traits], SelfTestPassed] = {}

    def device(self, backend: BackendSpec, choice: GpuChoice) -> Device:
        if (backend, choice) not in self._devices:
            with self._lock:
                if (backend, choice) not in self._devices:
                    self._devices[backend, choice] = self.open(backend, choice)
        return self._devices[backend, choice]

    def open(self, backend: BackendSpec, choice: GpuChoice) -> Device:
        """One session at a time opens a backend, since threads that import torch together can break it."""
        with self._lock:
            if backend.uses_cuda and choice not in self._gpus:
                self._gpus[choice] = Gpu(choice, is_subprocess=self.is_subprocess)
            return backend.open(choice.number, self._gpus[choice] if backend.uses_cuda else None)

    def self_test_once(
        self, device: Device, traits: Traits, test: Callable[[], SelfTestPassed]
    ) -> SelfTestPassed:
        """Sessions that share a device share its decoders, so one pass holds for them all."""
        with self._lock:
            if (device, traits) not in self._passed:
                self._passed[device, traits] = test()
            return self._passed[device, traits]

    def free_gpu_memory(self) -> None:
        for gpu in list(self._gpus.values()):
            gpu.decoders.drop_idle()
