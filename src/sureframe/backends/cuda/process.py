"""Says whether this process may use CUDA, and which GPU is its own. Nothing here initialises CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import sys
from typing import Any

from sureframe.errors import BackendError, Reason

DRIVER = "libcuda.so.1"
# Set by torchrun, Open MPI, Intel MPI and MPICH, MVAPICH, and Slurm.
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
)

_parent_used_cuda = False
_inherited_cuda = False


def loader_worker() -> Any:
    """torch's description of the DataLoader worker that this process is, or None."""
    data = sys.modules.get("torch.utils.data")
    if data is None or not hasattr(data, "get_worker_info"):
        return None
    return data.get_worker_info()


def refuse_loader_worker() -> None:
    if loader_worker() is not None:
        raise BackendError(Reason.CUDA_IN_WORKER, "the GPU is not used inside a DataLoader worker")


def has_driver() -> bool:
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return False
    return True


def has_gpu() -> bool:
    return has_driver() and visible_gpus() > 0


def require_driver() -> None:
    if not has_driver():
        raise BackendError(Reason.NO_GPU, f"there is no NVIDIA driver ({DRIVER} was not found)")


def in_bad_fork() -> bool:
    torch_cuda = sys.modules.get("torch.cuda")
    return _inherited_cuda or bool(torch_cuda and getattr(torch_cuda, "_is_in_bad_fork", bool)())


def current_gpu() -> int:
    """The GPU that this thread's work belongs on.

    torch's current device is 0 until ``set_device`` is called, so 0 counts only if the process has tensors there.
    """
    cuda = sys.modules.get("torch.cuda")
    rank = _local_rank()
    if cuda is None or not getattr(cuda, "is_initialized", bool)():
        return rank
    current = cuda.current_device()
    if current:
        return int(current)
    reserved = [cuda.memory_reserved(gpu) for gpu in range(cuda.device_count())]
    rank %= len(reserved)
    if reserved[rank] or not any(reserved):
        return rank
    return reserved.index(max(reserved))


def _local_rank() -> int:
    """The rank among this machine's processes, modulo the number of GPUs if that is known."""
    distributed: Any = sys.modules.get("torch.distributed")
    values = (os.environ.get(name, "") for name in _LOCAL_RANK_VARIABLES)
    rank = int(next(filter(str.isdecimal, values), 0))
    is_explicit = "LOCAL_RANK" in os.environ
    if not is_explicit and getattr(distributed, "is_initialized", bool)():
        # Processes from torch.multiprocessing.spawn have a rank, but all inherit one launcher's variables.
        rank = int(distributed.get_rank())
    if not rank:
        return 0
    count = visible_gpus()
    if count:
        return rank % count
    return rank if is_explicit else 0


def visible_gpus() -> int:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return len(listed.replace(",", " ").split())


def _before_fork() -> None:
    """Ask the driver, if it is loaded at all, whether any library has initialised it."""
    global _parent_used_cuda
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL(DRIVER, os.RTLD_NOLOAD | os.RTLD_LAZY)
        _parent_used_cuda = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _after_fork() -> None:
    global _inherited_cuda
    _inherited_cuda = _inherited_cuda or _parent_used_cuda


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
