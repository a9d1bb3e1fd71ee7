"""One GPU, as all the sessions and backends of a worker share it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sureframe.backends.cuda import driver
from sureframe.backends.cuda.decode_errors import DecodeErrors
from sureframe.backends.cuda.decoder_pool import DecoderPool
from sureframe.backends.cuda.memory import DeviceArray, MemoryShares
from sureframe.backends.cuda.result_buffer import DeviceAddress
from sureframe.errors import BackendError, DeviceError, Reason

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray


@dataclass(frozen=True)
class GpuChoice:
    number: int = 0
    memory: int | None = None
    """The ``gpu_memory`` option."""


class Gpu:
    """Creating one starts CUDA, unless a worker process would harm the other users of that GPU."""

    def __init__(self, choice: GpuChoice, *, is_subprocess: bool) -> None:
        found = driver.properties(choice.number)
        if is_subprocess and (found.is_exclusive or found.is_under_mps):
            why = "is in exclusive-process mode, where a worker would lock your process out"
            if found.is_under_mps:
                why = "is under MPS, where killing a hung worker could harm your other processes"
            raise BackendError(
                Reason.NO_GPU, f"GPU {found.number} {why}; isolate=False decodes on it in-process"
            )
        self.decode_errors = DecodeErrors(is_subprocess=is_subprocess)
        driver.require_nvcuvid()
        if is_subprocess:  # The caller's context is the trainer's, and is left as it is.
            driver.sleep_in_waits(found.number)
        from sureframe.backends.cuda import torch_cuda

        device = torch_cuda.device(found.number)
        if device is None:
            raise BackendError(
                Reason.NOT_INSTALLED, "torch can't use CUDA; install a build that matches the driver"
            )
        self.number = found.number
        self._device = device
        self._torch_cuda = torch_cuda
        self.shares = MemoryShares.of(choice.memory, found.memory)
        self.decoders = DecoderPool(self.shares.decoders)
        self.converting = threading.Lock()
        """Held while a session queues its conversion, so that all sessions reuse the same temporary memory."""
        self._is_subprocess = is_subprocess
        self._capability = functools.cache(driver.capability)
        self._imported: dict[bytes, int | None] = {}
        self._importing = threading.Lock()

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """The other methods need this. FFmpeg writes on the default stream, so torch reads on it and never waits."""
        with driver.on_gpu(self.number), self._torch_cuda.default_stream(self._device):
            yield

    def engines(self) -> int | None:
        capability = self._capability("h264", 8)
        if capability is None:
            return None
        return capability.engines

    def require(self, codec: str, bit_depth: int, size: tuple[int, int]) -> None:
        """Raise DeviceError unless the driver says that this GPU decodes such pictures."""
        found = self._capability(codec, bit_depth)
        if found is None:
            raise DeviceError(
                Reason.UNSUPPORTED_CODEC, f"this GPU has no decoder for {bit_depth}-bit {codec}"
            )
        sides = zip(found.smallest, size, found.largest, strict=True)
        if (
            not all(least <= side <= most for least, side, most in sides)
            or size[0] * size[1] > found.most_pixels
        ):
            raise DeviceError(
                Reason.UNSUPPORTED_SIZE, f"this GPU doesn't decode {codec} at {size[1]}x{size[0]}"
            )

    def tensor(self, array: DeviceArray) -> torch.Tensor:
        return self._torch_cuda.as_tensor(array, self._device)

    def pointer_to(self, address: DeviceAddress) -> int | None:
        """Where this process can write to the caller's buffer. None if CUDA IPC is not allowed."""
        if not self._is_subprocess:
            return address.pointer + address.offset
        with self._importing:
            if address.handle not in self._imported:
                self._imported[address.handle] = None
                with contextlib.suppress(BackendError):
                    self._imported[address.handle] = driver.import_memory(address.handle)
        base = self._imported[address.handle]
        if base is None:
            return None
        return base + address.offset

    def download(self, tensor: torch.Tensor) -> NDArray[Any]:
        """Copy to pinned memory, and wait for the copy."""
        host = self._torch_cuda.pinned(tuple(tensor.shape), tensor.dtype, self._device)
        host.copy_(tensor, non_blocking=True)
        self.synchronize()
        return host.numpy()

    def synchronize(self) -> None:
        self._torch_cuda.event(self._device).synchronize()
