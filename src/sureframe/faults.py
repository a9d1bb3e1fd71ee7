"""The one table that says, for each reason, whose fault it is, what it affects and how long it holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from sureframe.errors import (
    BackendError,
    MachineError,
    Reason,
    StorageError,
    SureframeError,
    UnsatisfiableRequest,
    VideoError,
)


class Owner(Enum):
    FILE = auto()
    REQUEST = auto()
    STORAGE = auto()
    DEVICE = auto()
    """A backend, or the hardware that it decodes on."""
    MACHINE = auto()


class Scope(Enum):
    SAMPLE = auto()
    FILE = auto()
    FILE_ON_BACKEND = auto()
    CODEC_ON_BACKEND = auto()
    BACKEND = auto()


class Lifetime(Enum):
    ONCE = auto()
    """The next sample tries again."""
    PAUSE = auto()
    """It holds for ``Fault.pause`` seconds, which double while the fault recurs."""
    DECODER = auto()
    """It holds for as long as the Decoder lives."""
    FILE_VERSION = auto()
    """It is stored in the ledger, and holds until the file or our decoder changes."""


@dataclass(frozen=True)
class Fault:
    owner: Owner
    scope: Scope
    lifetime: Lifetime
    limits: tuple[str, ...] = ()
    """Options that also end the verdict when a run raises one of them."""
    pause: float = 0.0
    ends_worker: bool = False
    """The worker process must end, because nothing else frees its memory and its CUDA context."""
    fix: str = ""

    @property
    def disables_backend(self) -> bool:
        """Whether the fault has nothing to do with the sample at hand, and so would hit the next one too."""
        return self.scope in (Scope.CODEC_ON_BACKEND, Scope.BACKEND)


_BAD_FILE = Fault(Owner.FILE, Scope.FILE, Lifetime.FILE_VERSION)
_BAD_REQUEST = Fault(Owner.REQUEST, Scope.SAMPLE, Lifetime.ONCE)
_BAD_STORAGE = Fault(Owner.STORAGE, Scope.SAMPLE, Lifetime.ONCE)
_REFUSAL = Fault(Owner.DEVICE, Scope.FILE_ON_BACKEND, Lifetime.FILE_VERSION)
_MACHINE_ONCE = Fault(Owner.MACHINE, Scope.SAMPLE, Lifetime.ONCE)
_BAD_MACHINE = Fault(Owner.MACHINE, Scope.BACKEND, Lifetime.DECODER)

FAULTS: dict[Reason, Fault] = {
    Reason.EMPTY: _BAD_FILE,
    Reason.NOT_VIDEO: _BAD_FILE,
    Reason.NO_VIDEO_STREAM: _BAD_FILE,
    Reason.UNSUPPORTED_CODEC: _BAD_FILE,
    Reason.TRUNCATED: _BAD_FILE,
    Reason.DAMAGED: _BAD_FILE,
    Reason.ENCRYPTED: _BAD_FILE,
    Reason.TOO_LARGE: replace(_BAD_FILE, limits=("max_pixels", "max_frames")),
    Reason.TIMEOUT: replace(_BAD_FILE, limits=("timeout",)),
    Reason.CRASH: _BAD_FILE,
    Reason.TOO_SHORT: _BAD_REQUEST,
    Reason.OUT_OF_RANGE: _BAD_REQUEST,
    Reason.CANCELLED: _BAD_REQUEST,
    Reason.DEADLINE: _BAD_REQUEST,
    Reason.FAILURE_BUDGET: _BAD_REQUEST,
    Reason.MISSING: _BAD_STORAGE,
    Reason.UNREACHABLE: _BAD_STORAGE,
    Reason.BAD_ROW: _BAD_STORAGE,
    Reason.UNSUPPORTED_FORMAT: _REFUSAL,
    Reason.UNSUPPORTED_SIZE: _REFUSAL,
    Reason.UNSUPPORTED_COLOR: _REFUSAL,
    Reason.SIZE_CHANGE: _REFUSAL,
    Reason.UNTRUSTED_TIMESTAMPS: _REFUSAL,
    Reason.DECODE_FAILED: _REFUSAL,
    Reason.MAY_MISS_DAMAGE: Fault(
        Owner.DEVICE,
        Scope.SAMPLE,
        Lifetime.ONCE,
        fix="The GPU takes such files once `sureframe scan --depth full` has decoded them, or with trust_gpu=True.",
    ),
    Reason.BUSY: Fault(Owner.DEVICE, Scope.SAMPLE, Lifetime.ONCE),
    Reason.MISMATCH: Fault(
        Owner.DEVICE,
        Scope.CODEC_ON_BACKEND,
        Lifetime.DECODER,
        fix="Update the NVIDIA driver and DALI, then run `sureframe doctor`.",
    ),
    Reason.CIRCUIT_OPEN: Fault(
        Owner.DEVICE,
        Scope.BACKEND,
        Lifetime.PAUSE,
        pause=30.0,
        fix="It will be tried again later. Run `sureframe doctor` on the files.",
    ),
    Reason.POISONED_CONTEXT: Fault(
        Owner.DEVICE,
        Scope.BACKEND,
        Lifetime.DECODER,
        ends_worker=True,
        fix="Restart the job to use the GPU decoder again, and look for Xid errors in dmesg.",
    ),
    Reason.OUT_OF_MEMORY: Fault(
        Owner.MACHINE,
        Scope.BACKEND,
        Lifetime.PAUSE,
        pause=2.0,
        ends_worker=True,
        fix="It will be tried again later. Free GPU memory, lower gpu_memory, or set backends=('pyav',).",
    ),
    Reason.WORKER_FAILED: Fault(Owner.MACHINE, Scope.BACKEND, Lifetime.PAUSE, pause=30.0),
    Reason.NOT_INSTALLED: _BAD_MACHINE,
    Reason.NO_GPU: replace(
        _BAD_MACHINE,
        ends_worker=True,
        fix="If a GPU is there but not found, install the NVIDIA driver, or start the container with --gpus.",
    ),
    Reason.NO_NVCUVID: replace(
        _BAD_MACHINE,
        ends_worker=True,
        fix="In a container, add 'video' to NVIDIA_DRIVER_CAPABILITIES. "
        "Elsewhere, install the driver's decode library.",
    ),
    Reason.CUDA_IN_WORKER: replace(
        _BAD_MACHINE, fix="Use sureframe.VideoLoader in place of DataLoader to decode on the GPU."
    ),
}


def backend_fault(reason: Reason) -> Fault:
    """The fault behind a reason that a backend gave. A backend's ``damaged`` or ``crash`` blames no file."""
    return FAULTS[reason] if FAULTS[reason].owner in (Owner.DEVICE, Owner.MACHINE) else _REFUSAL


def fault_of(error: SureframeError) -> Fault:
    """The table's row for the error's reason, unless the error's class names another owner.

    Some reasons serve several owners. ``too_large`` is said of a file and of a request, and
    ``unsupported_codec`` of a file that nothing decodes and of a backend that lacks the codec.
    """
    fault = FAULTS[error.reason]
    if isinstance(error, MachineError):
        return _MACHINE_ONCE
    if isinstance(error, BackendError):
        return backend_fault(error.reason)
    if isinstance(error, UnsatisfiableRequest):
        return _BAD_REQUEST
    if isinstance(error, StorageError):
        return _BAD_STORAGE
    is_files = isinstance(error, VideoError) and fault.owner not in (Owner.FILE, Owner.REQUEST)
    return _BAD_FILE if is_files else fault


def fails_one_sample(error: BaseException) -> bool:
    """Whether a batch goes on after this error. A bad call stops it, and so does having no backend left."""
    return isinstance(error, SureframeError) and not fault_of(error).disables_backend
