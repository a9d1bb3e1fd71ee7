"""The errors that sureframe raises, and their reasons. faults.py says what follows from each reason."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from enum import StrEnum
from typing import Any, TypeVar, cast


class Reason(StrEnum):
    """Why a sample failed or a backend was passed over. A member compares equal to its text.

    Args:
        value: A member's text, such as ``"not_video"``.

    Raises:
        ValueError: No member has that text.

    Example:
        >>> sureframe.Reason("not_video") is sureframe.Reason.NOT_VIDEO
        True
    """

    EMPTY = "empty"
    NOT_VIDEO = "not_video"
    NO_VIDEO_STREAM = "no_video_stream"
    UNSUPPORTED_CODEC = "unsupported_codec"
    TRUNCATED = "truncated"
    DAMAGED = "damaged"
    ENCRYPTED = "encrypted"
    TOO_LARGE = "too_large"
    TIMEOUT = "timeout"
    CRASH = "crash"
    MISSING = "missing"
    UNREACHABLE = "unreachable"
    BAD_ROW = "bad_row"
    NOT_INSTALLED = "not_installed"
    NO_GPU = "no_gpu"
    NO_NVCUVID = "no_nvcuvid"
    CUDA_IN_WORKER = "cuda_in_worker"
    OUT_OF_MEMORY = "out_of_memory"
    POISONED_CONTEXT = "poisoned_context"
    MISMATCH = "mismatch"
    CIRCUIT_OPEN = "circuit_open"
    WORKER_FAILED = "worker_failed"
    UNSUPPORTED_FORMAT = "unsupported_format"
    UNSUPPORTED_SIZE = "unsupported_size"
    UNSUPPORTED_COLOR = "unsupported_color"
    SIZE_CHANGE = "size_change"
    UNTRUSTED_TIMESTAMPS = "untrusted_timestamps"
    DECODE_FAILED = "decode_failed"
    MAY_MISS_DAMAGE = "may_miss_damage"
    BUSY = "busy"
    TOO_SHORT = "too_short"
    OUT_OF_RANGE = "out_of_range"
    CANCELLED = "cancelled"
    DEADLINE = "deadline"
    FAILURE_BUDGET = "failure_budget"


_Init = TypeVar("_Init", bound=Callable[..., None])
_LAST_LINE = re.compile(
    r"""^[\w.]+: (?:('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"): )?(.*) \[(\w+)\]\s*\Z""", re.MULTILINE
)


def _also_from_traceback(init: _Init) -> _Init:
    """A DataLoader makes a worker's error anew by calling its class with the text of the traceback alone."""

    @functools.wraps(init)
    def wrapper(self: Exception, *args: Any, **kwargs: Any) -> None:
        if len(args) == 1 and not kwargs and (found := _LAST_LINE.search(str(args[0]))):
            init(self, found[3], found[2], found[1] and ast.literal_eval(found[1]))
            self.add_note(args[0])
        else:
            init(self, *args, **kwargs)

    return cast(_Init, wrapper)


class SureframeError(Exception):
    """The base of every error that sureframe raises, apart from ValueError and IndexError for a bad call.

    Each of these errors pickles, and keeps its arguments as attributes of the same names.

    Args:
        reason: A ``Reason``, or its text.
        message: The cause, in words.
        source: The name of the video, if the error concerns one.

    Raises:
        ValueError: ``reason`` is not a ``Reason``.

    Example:
        >>> try:
        ...     sureframe.sample("broken.mp4", 8)
        ... except sureframe.SureframeError as error:
        ...     print(error.reason)
        not_video
    """

    @_also_from_traceback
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
    """The file is bad, or can't meet the request. No other kind of error leads to quarantine.

    Args:
        reason, message, source: As for ``SureframeError``.

    Example:
        >>> sureframe.probe(b"")
        Traceback (most recent call last):
        sureframe.errors.VideoError: ...: the file is empty (0 bytes) [empty]
    """

    quarantined_at: float | None = None
    """If the file was skipped without being opened, when the ledger's verdict was made, in seconds since 1970."""


class StorageError(SureframeError):
    """The source is missing, or stayed unreadable through every retry.

    Args:
        reason, message, source: As for ``SureframeError``.

    Example:
        >>> sureframe.probe("absent.mp4")
        Traceback (most recent call last):
        sureframe.errors.StorageError: ...: there is no such file [missing]
    """

    transient = False
    """Whether another try is still worth making."""
    retry_after = 0.0
    """The seconds that the server asked us to wait."""


class BackendError(SureframeError):
    """A device or the machine is at fault, or no listed backend takes this video.

    A backend of your own raises it to pass a video on to the next backend.

    Args:
        reason, message, source: As for ``SureframeError``.

    Example:
        >>> print(sureframe.BackendError("unsupported_codec", "it decodes only H.264"))
        it decodes only H.264 [unsupported_codec]
    """


class FailureBudgetExceeded(SureframeError):
    """A loader met more failed samples than ``max_failures`` allows.

    Args:
        reason, message, source: As for ``SureframeError``.

    Example:
        >>> list(sureframe.VideoLoader(sureframe.VideoDataset(["broken.mp4"], 8, crop=96)))
        Traceback (most recent call last):
        sureframe.errors.FailureBudgetExceeded: 1 of 1 samples failed, ...
    """


class DeviceError(BackendError):
    """The driver's own error, or a limit of this GPU or library. It is never stored against the file."""


class UnsatisfiableRequest(SureframeError):
    """A usable video can't meet this request. The caller sees a VideoError, but the file is not blamed."""


class MachineError(BackendError):
    """This machine failed one sample, as by lack of memory or a signal. No backend is turned off."""


class UnforeseenError(MachineError):
    """A worker met a Python exception that has nothing to do with FFmpeg or the file's bytes."""


class SourceChanged(StorageError):
    """The source was replaced or rewritten while it was read, so what was read of it before no longer holds."""
