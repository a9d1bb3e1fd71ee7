"""Gives a reason to what DALI, torch, FFmpeg and the driver say. Only the text tells their faults apart."""

from __future__ import annotations

import re

from sureframe.backends.cuda.process import in_bad_fork
from sureframe.errors import BackendError, DeviceError, Reason

# After one of these errors, every CUDA call in the process fails.
_STICKY = (
    r"API error \w+ \((?:214|226|700|702|710|71[4-9]|721|810|911|999)\)"
    r"|CUDA_ERROR_(?:ECC_UNCORRECTABLE|CONTAINED|ILLEGAL_(?:ADDRESS|INSTRUCTION)|LAUNCH_(?:TIMEOUT|FAILED)|ASSERT"
    r"|HARDWARE_STACK_ERROR|MISALIGNED_ADDRESS|INVALID_(?:ADDRESS_SPACE|PC)|MPS_CLIENT_TERMINATED|EXTERNAL_DEVICE)"
    r"|illegal memory access|device-side assert|launch failure|illegal instruction|misaligned address"
    r"|uncorrectable ECC"
)
_MESSAGES = (
    (Reason.CUDA_IN_WORKER, r"re-initialize CUDA|initialization error|InitializationError|NOT_INITIALIZED"),
    (Reason.OUT_OF_MEMORY, r"(?i:out.of.memory)|MemoryAllocation|bad_alloc|Can't allocate|Cannot allocate"),
    (Reason.POISONED_CONTEXT, _STICKY),
    (Reason.NO_NVCUVID, r"nvcuvid|SYMBOL_NOT_FOUND|\(302\)"),
    (Reason.NO_GPU, r"CUDA is not available|CUDA-capable|InsufficientDriver|no NVIDIA driver|NO_DEVICE"),
    (Reason.UNSUPPORTED_SIZE, r"Video is too (?:small|large)"),
    (Reason.UNSUPPORTED_FORMAT, r"not supported on this GPU|no stream is compatible"),
)
_FROM_DRIVER = r"CUDA_ERROR_|cudaError|CUDA error"


def classify(error: Exception) -> BackendError:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError):
        return BackendError(Reason.OUT_OF_MEMORY, _short(text))
    return from_text(text)


def from_text(text: str) -> BackendError:
    reason = next((reason for reason, pattern in _MESSAGES if re.search(pattern, text)), Reason.DECODE_FAILED)
    if reason is Reason.NO_GPU and in_bad_fork():
        reason = Reason.CUDA_IN_WORKER
    if re.search(_FROM_DRIVER, text):
        return DeviceError(reason, _short(text))
    return BackendError(reason, _short(text))


def _short(text: str) -> str:
    return " ".join(text.split())[:600]
