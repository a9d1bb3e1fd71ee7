"""What can go wrong, and whose fault it is: the file's, the storage's or the environment's."""

from __future__ import annotations

from enum import StrEnum
from typing import Any


class Reason(StrEnum):
    """Why a sample failed or a backend was passed over. Compares equal to its text."""

    # The file.
    EMPTY = "empty"
    NOT_VIDEO = "not_video"
    NO_VIDEO_STREAM = "no_video_stream"
    UNSUPPORTED_CODEC = "unsupported_codec"
    TRUNCATED = "truncated"
    DAMAGED = "damaged"
    TOO_LARGE = "too_large"
    TIMEOUT = "timeout"
    CRASH = "crash"
    # The storage.
    MISSING = "missing"
    UNREACHABLE = "unreachable"
    # The environment.
    NOT_INSTALLED = "not_installed"
    NO_GPU = "no_gpu"
    NO_NVCUVID = "no_nvcuvid"
    CUDA_IN_WORKER = "cuda_in_worker"
    OUT_OF_MEMORY = "out_of_memory"
    POISONED_CONTEXT = "poisoned_context"
    MISMATCH = "mismatch"
    CIRCUIT_OPEN = "circuit_open"
    WORKER_FAILED = "worker_failed"
    # One backend on one file.
    UNSUPPORTED_FORMAT = "unsupported_format"
    UNSUPPORTED_SIZE = "unsupported_size"
    UNSUPPORTED_COLOR = "unsupported_color"
    SIZE_CHANGE = "size_change"
    UNTRUSTED_TIMESTAMPS = "untrusted_timestamps"
    DECODE_FAILED = "decode_failed"
    # A dataset.
    OUT_OF_RANGE = "out_of_range"
    FAILURE_BUDGET = "failure_budget"


class SureframeError(Exception):
    """Base of every error that sureframe raises for a fault other than the caller's."""

    def __init__(self, reason: Reason | str, message: str, source: str | None = None) -> None:
        super().__init__(reason, message)
        self.reason = Reason(reason)
        self.message = message
        self.source = source

    def __str__(self) -> str:
        where = "" if self.source is None else f"{self.source!r}: "
        return f"{where}{self.message} [{self.reason}]"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, self.message, self.source), self.__dict__


class VideoError(SureframeError):
    """The file is at fault. Only this kind is quarantined."""


class StorageError(SureframeError):
    """The source is missing, or stayed unreadable through every retry."""

    transient = False
    """Whether another try is still worth making."""


class BackendError(SureframeError):
    """The environment is at fault, or no configured backend takes this video."""


class FailureBudgetExceeded(SureframeError):
    """A loader met more failed samples than ``max_failures`` allows."""
