"""The few calls that sureframe makes to the CUDA driver itself. Each raises BackendError if the driver does."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_ushort, c_void_p
from dataclasses import dataclass

from sureframe.backends.cuda import errors, process
from sureframe.errors import BackendError, Reason

NVCUVID = "libnvcuvid.so.1"
_NOT_INITIALISED = 3
# Values of CUdevice_attribute, cudaVideoChromaFormat, CUipcMem_flags, CUctx_flags and cudaVideoCodec.
_COMPUTE_MODE = 20
_MPS_ENABLED = 133
_CHROMA_420 = 1
_LAZY_ENABLE_PEER_ACCESS = 1
_SCHED_BLOCKING_SYNC = 4
_CODECS = {"h264": 4, "hevc": 8, "vp9": 10, "av1": 11}


class _DecodeCaps(ctypes.Structure):
    """CUVIDDECODECAPS."""

    _fields_ = (
        ("codec", c_int),
        ("chroma_format", c_int),
        ("bit_depth_minus_8", c_uint),
        ("reserved", c_uint * 3),
        ("is_supported", c_ubyte),
        ("engines", c_ubyte),
        ("output_formats", c_ushort),
        ("max_width", c_uint),
        ("max_height", c_uint),
        ("max_macroblocks", c_uint),
        ("min_width", c_ushort),
        ("min_height", c_ushort),
        ("rest", c_uint * 11),
    )


class _IpcHandle(ctypes.Structure):
    _fields_ = (("data", c_ubyte * 64),)


@dataclass(frozen=True)
class Properties:
    number: int
    name: str
    memory: int
    is_exclusive: bool
    """Its compute mode lets at most one process use it."""
    is_under_mps: bool


@dataclass(frozen=True)
class Capability:
    """What a GPU's NVDEC can do with one codec at one bit depth. Sizes are (height, width)."""

    engines: int | None
    """Older drivers don't say."""
    smallest: tuple[int, int]
    largest: tuple[int, int]
    most_pixels: int


def properties(gpu: int) -> Properties:
    """Initialise the driver, which takes no GPU. ``gpu`` is taken modulo the number of GPUs."""
    process.require_driver()
    status = _NOT_INITIALISED
    if not process.in_bad_fork():
        status = _cuda().cuInit(0)
    if status == _NOT_INITIALISED:
        raise BackendError(Reason.CUDA_IN_WORKER, "CUDA can't start in a fork of a process that used it")
    count = c_int()
    if status or _cuda().cuDeviceGetCount(byref(count)) or not count.value:
        raise BackendError(Reason.NO_GPU, f"the NVIDIA driver finds no usable GPU (cuInit returned {status})")
    number = gpu % count.value
    device = _device(number)
    name = ctypes.create_string_buffer(256)
    memory = c_size_t()
    mode = c_int()
    mps = c_int()
    _call("cuDeviceGetName", name, len(name), device)
    _call("cuDeviceTotalMem_v2", byref(memory), device)
    _call("cuDeviceGetAttribute", byref(mode), _COMPUTE_MODE, device)
    if _cuda().cuDeviceGetAttribute(byref(mps), _MPS_ENABLED, device):  # The attribute came with CUDA 12.3.
        pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
        mps.value = os.path.exists(os.path.join(pipes, "control"))
    return Properties(number, name.value.decode(errors="replace"), memory.value, bool(mode), bool(mps))


def sleep_in_waits(gpu: int) -> None:
    """By default a thread spins while it waits for the GPU. This changes that for the whole process."""
    _call("cuDevicePrimaryCtxSetFlags_v2", _device(gpu), _SCHED_BLOCKING_SYNC)


@contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    """Make the GPU's primary context, which torch and DALI also use, current in this thread."""
    _call("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        yield
    finally:
        _cuda().cuCtxPopCurrent_v2(byref(c_void_p()))


def require_nvcuvid() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(NVCUVID)
    except OSError:
        message = f"the driver's video decoder ({NVCUVID}) was not found"
        raise BackendError(Reason.NO_NVCUVID, message) from None


def capability(codec: str, bit_depth: int) -> Capability | None:
    """None if the current GPU can't decode that codec in 4:2:0."""
    caps = _DecodeCaps(_CODECS[codec], _CHROMA_420, bit_depth - 8)
    _check("cuvidGetDecoderCaps", require_nvcuvid().cuvidGetDecoderCaps(byref(caps)))
    if not caps.is_supported:
        return None
    smallest = (caps.min_height, caps.min_width)
    largest = (caps.max_height, caps.max_width)
    return Capability(caps.engines or None, smallest, largest, 256 * caps.max_macroblocks)


def allocate(nbytes: int) -> int:
    pointer = c_uint64()
    _call("cuMemAlloc_v2", byref(pointer), c_size_t(nbytes))
    return pointer.value


def free(pointer: int) -> None:
    """Wait until the GPU has done all the work that might read the memory, and free it."""
    _call("cuCtxSynchronize")
    _call("cuMemFree_v2", c_uint64(pointer))


def export_memory(pointer: int) -> bytes:
    handle = _IpcHandle()
    _call("cuIpcGetMemHandle", byref(handle), c_uint64(pointer))
    return bytes(handle)


def import_memory(handle: bytes) -> int:
    """Map memory that another process exported, for the life of this process."""
    pointer = c_uint64()
    _call(
        "cuIpcOpenMemHandle_v2", byref(pointer), _IpcHandle.from_buffer_copy(handle), _LAZY_ENABLE_PEER_ACCESS
    )
    return pointer.value


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL(process.DRIVER)


@functools.cache
def _primary_context(gpu: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(gpu))
    return context


def _device(gpu: int) -> c_int:
    device = c_int()
    _call("cuDeviceGet", byref(device), gpu)
    return device


def _call(function: str, *arguments: object) -> None:
    _check(function, getattr(_cuda(), function)(*arguments))


def _check(function: str, status: int) -> None:
    if status:
        name = c_char_p()
        _cuda().cuGetErrorName(status, byref(name))
        text = (name.value or b"CUDA_ERROR_UNKNOWN").decode()
        raise errors.from_text(f"{function} failed: CUDA driver API error {text} ({status})")
