"""Tells apart the ways in which a GPU can be unavailable. CUDA is initialised only through ``start``."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
import sys
from typing import TYPE_CHECKING, Any

from sureframe.errors import BackendError, Reason

if TYPE_CHECKING:
    import torch

_DRIVER, _NVCUVID = "libcuda.so.1", "libnvcuvid.so.1"
_NOT_INITIALISED = 3
_H264, _CHROMA_420 = 4, 1
_STICKY_CODES = "214|226|700|702|710|71[4-9]|721|810|911|999"
_MESSAGES = (
    (Reason.CUDA_IN_WORKER, r"re-initialize CUDA|initialization error|InitializationError|NOT_INITIALIZED"),
    (Reason.OUT_OF_MEMORY, r"(?i:out.of.memory)|MemoryAllocation|bad_alloc|Can't allocate|Cannot allocate"),
    (
        Reason.POISONED_CONTEXT,
        rf"API error \w+ \((?:{_STICKY_CODES})\)|illegal memory access|device-side assert|launch failure"
        r"|illegal instruction|misaligned address|uncorrectable ECC",
    ),
    (Reason.NO_NVCUVID, r"nvcuvid|SYMBOL_NOT_FOUND|\(302\)"),
    (Reason.NO_GPU, r"CUDA is not available|CUDA-capable|InsufficientDriver|no NVIDIA driver|NO_DEVICE"),
    (Reason.UNSUPPORTED_SIZE, r"Video is too (?:small|large)"),
    (Reason.UNSUPPORTED_FORMAT, r"not supported on this GPU|no stream is compatible"),
)

_parent_used_cuda = False
_inherited_cuda = False


def loader_worker() -> Any:
    """torch's description of the DataLoader worker that this process is, or None."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data is not None and hasattr(data, "get_worker_info") else None


def refuse_loader_worker() -> None:
    if loader_worker() is not None:
        raise BackendError(Reason.CUDA_IN_WORKER, "the GPU is not used inside a DataLoader worker")


def has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def require_driver() -> None:
    if not has_driver():
        raise BackendError(Reason.NO_GPU, f"there is no NVIDIA driver ({_DRIVER} was not found)")


def in_bad_fork() -> bool:
    torch_cuda = sys.modules.get("torch.cuda")
    return _inherited_cuda or bool(torch_cuda and getattr(torch_cuda, "_is_in_bad_fork", bool)())


def current_gpu() -> int:
    """The GPU that this thread's work belongs on, as far as can be told without starting CUDA."""
    torch_cuda = sys.modules.get("torch.cuda")
    if torch_cuda is not None and getattr(torch_cuda, "is_initialized", bool)():
        return int(torch_cuda.current_device())
    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else 0


def start(gpu: int) -> torch.device:
    """Initialise CUDA in the process that is about to decode."""
    require_driver()
    status = _NOT_INITIALISED if in_bad_fork() else ctypes.CDLL(_DRIVER).cuInit(0)
    if status == _NOT_INITIALISED:
        raise BackendError(Reason.CUDA_IN_WORKER, "CUDA can't start in a fork of a process that used it")
    if status:
        raise BackendError(Reason.NO_GPU, f"the NVIDIA driver finds no usable GPU (cuInit returned {status})")
    try:
        ctypes.CDLL(_NVCUVID)
    except OSError:
        raise BackendError(
            Reason.NO_NVCUVID, f"the driver's video decoder ({_NVCUVID}) was not found"
        ) from None
    import torch

    if not torch.cuda.is_available():
        raise BackendError(
            Reason.NOT_INSTALLED, "torch can't use CUDA; install a build that matches the driver"
        )
    return torch.device("cuda", gpu % torch.cuda.device_count())


def nvdec_engines(gpu: int) -> int | None:
    """How many NVDEC engines decode H.264 on that GPU. None if the driver doesn't say, as older ones don't."""
    import torch

    with torch.cuda.device(device := start(gpu)):
        torch.zeros(1, device=device)  # The query needs a current context.
        return query_engines()


def query_engines() -> int | None:
    # CUVIDDECODECAPS takes the codec and the chroma format first, and gives nNumNVDECs in byte 25 of its 88.
    caps = ctypes.create_string_buffer(struct.pack("ii", _H264, _CHROMA_420), 88)
    return None if ctypes.CDLL(_NVCUVID).cuvidGetDecoderCaps(caps) else caps.raw[25] or None


def classify(error: Exception) -> BackendError:
    """DALI, torch and FFmpeg raise the same types for every fault, so only the text tells them apart."""
    text = str(error)
    reason = next((reason for reason, pattern in _MESSAGES if re.search(pattern, text)), Reason.DECODE_FAILED)
    if isinstance(error, MemoryError):
        reason = Reason.OUT_OF_MEMORY
    elif reason is Reason.NO_GPU and in_bad_fork():
        reason = Reason.CUDA_IN_WORKER
    return BackendError(reason, f"{type(error).__name__}: {' '.join(text.split())[:600]}")


def _before_fork() -> None:
    """Ask the driver, if it is loaded at all, whether any library has initialised it."""
    global _parent_used_cuda
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD | os.RTLD_LAZY)
        _parent_used_cuda = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _after_fork() -> None:
    global _inherited_cuda
    _inherited_cuda = _inherited_cuda or _parent_used_cuda


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
