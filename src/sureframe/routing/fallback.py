"""Keeps track of which backends may still decode one video, and why the others may not."""

from __future__ import annotations

import time

from sureframe.backends.pyav import PyAVSpec
from sureframe.backends.spec import BackendSpec
from sureframe.errors import BackendError, DeviceError, MachineError, Reason, SureframeError, VideoError
from sureframe.faults import backend_fault
from sureframe.media.decode.deinterlace import NEVER_INTERLACED
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.output import OutputSpec
from sureframe.options.settings import Settings
from sureframe.routing.breaker import Attempt, CircuitBreaker
from sureframe.routing.router import BackendOff, format_of
from sureframe.routing.trust import why_untrusted
from sureframe.runtime.process import WorkerInterrupted, WorkerLost

_FOR_THE_CPU = (Reason.DAMAGED, Reason.MISMATCH)


class Fallback:
    """``refused_by`` names the backends that the ledger says this file should skip."""

    def __init__(
        self, settings: Settings, breaker: CircuitBreaker, key: str, refused_by: tuple[str, ...]
    ) -> None:
        self._settings = settings
        self._key = key
        self._backends = settings.backends
        self._is_ordered = settings.schedule == "ordered"
        self._breaker = breaker
        self._refused_by = refused_by
        self._started = time.perf_counter()
        self._output = settings.output
        self._failures: dict[str, Attempt] = {}
        """The backends that tried this file and failed."""
        self._errors: dict[str, SureframeError] = {}
        """Their errors, whose classes say whose fault each was."""
        self._ruled_out: dict[str, Attempt] = {}
        """The failures, and the backends that are off or refuse the frames now wanted."""

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def start_request(self, output: OutputSpec) -> None:
        self._ruled_out = dict(self._failures)
        self._output = output

    def able(self, index: FrameIndex, frames: list[int]) -> list[BackendSpec]:
        """The backends to choose among, which under ``"ordered"`` is just the first."""
        able = []
        ruled_out = self._ruled_out
        for backend in self._backends:
            if backend.name not in ruled_out:
                refusal = self._refusal(backend, index, frames)
                if refusal is not None:
                    ruled_out[backend.name] = refusal
                    continue
                able.append(backend)
                if self._is_ordered:
                    break
        has_mismatch = any(attempt.reason is Reason.MISMATCH for attempt in ruled_out.values())
        if not able and has_mismatch and PyAVSpec.name not in ruled_out:
            return [PyAVSpec()]  # A mismatch shows that the CPU can decode the file, even if it isn't listed.
        return able

    def failed(self, name: str, error: SureframeError) -> None:
        self._ruled_out[name] = Attempt(name, error.reason, error.message)
        if not isinstance(error, BackendOff):
            self._failures[name] = self._ruled_out[name]
            self._errors[name] = type(error)(error.reason, error.message)

    def attempts_before(self, used: str, busy: dict[str, Attempt]) -> tuple[Attempt, ...]:
        """In the order listed: every backend before the one used, and any later one that failed."""
        names = [backend.name for backend in self._backends]
        attempts = busy | self._ruled_out
        earlier = names[: names.index(used)] if used in names else names
        return tuple(attempts[name] for name in names if name in earlier or name in self._failures)

    def error(self) -> VideoError | BackendError:
        """For when no backend is left. The file is blamed only if it crashed or hung the last one on the CPU."""
        ruled_out = dict(self._ruled_out)
        on_cpu = [self._errors.get(backend.name) for backend in self._backends if not backend.accelerated]
        last = on_cpu[-1] if on_cpu else None
        if isinstance(last, WorkerLost):
            return VideoError(last.reason, last.message)
        listed = [ruled_out.pop(backend.name) for backend in self._backends]
        error = no_backend([*listed, *ruled_out.values()])
        return MachineError(last.reason, error.message) if isinstance(last, MachineError) else error

    def report_intact_file(self, index: FrameIndex) -> tuple[str, ...]:
        """Tell the breaker which devices failed on this intact file. Returns those that the ledger should note."""
        noted = []
        for name in (backend.name for backend in self._backends if backend.accelerated):
            attempt = self._failures.get(name)
            error = self._errors.get(name)
            is_devices = isinstance(error, DeviceError)
            if attempt is None or (is_devices and attempt.reason is not Reason.DECODE_FAILED):
                continue  # A known limit of the device is no failure of it.
            if self._breaker.failed_on_intact_file(
                attempt,
                format_of(index),
                None if is_devices or isinstance(error, WorkerInterrupted) else self._key,
                self._started,
            ):
                noted.append(name)
        return tuple(noted)

    def _refusal(self, backend: BackendSpec, index: FrameIndex, frames: list[int]) -> Attempt | None:
        codec = format_of(index)
        off = self._breaker.why_off(backend, codec) or self._breaker.why_mismatched(backend, codec, self._key)
        if off:
            return off
        try:
            if backend.uses_cuda and any(one.reason in _FOR_THE_CPU for one in self._failures.values()):
                raise BackendError(
                    Reason.DAMAGED, "another backend met signs of damage, which the CPU must judge"
                )
            if backend.name in self._refused_by and backend is not self._backends[-1]:
                raise BackendError(Reason.DECODE_FAILED, "it failed on this file before, and the CPU did not")
            if backend.accelerated:
                _require_plain_picture(index, self._output)
            backend.check(index, frames)
        except BackendError as error:
            return Attempt(backend.name, error.reason, error.message)
        return why_untrusted(self._settings, self._breaker, backend, index)


def _require_plain_picture(index: FrameIndex, output: OutputSpec) -> None:
    if index.cropping is not None:
        raise BackendError(Reason.UNSUPPORTED_SIZE, "only the CPU applies a container's cropping")
    if output.channels == 1:
        raise BackendError(Reason.UNSUPPORTED_COLOR, "only the CPU gives gray frames")
    if output.dtype != "uint8":
        raise BackendError(Reason.UNSUPPORTED_COLOR, "only the CPU keeps more than 8 bits")
    if output.resize.tonemap:
        message = "only the CPU maps tones; set hdr='keep' to decode it on a device"
        raise BackendError(Reason.UNSUPPORTED_COLOR, message)
    if output.resize.deinterlace and index.info.codec not in NEVER_INTERLACED:
        raise BackendError(Reason.UNSUPPORTED_FORMAT, "only the CPU finds and deinterlaces flagged frames")


def no_backend(attempts: list[Attempt]) -> BackendError:
    """The error takes the reason of the last backend that judged the file, or else of the last backend."""
    about_file = [attempt for attempt in attempts if not backend_fault(attempt.reason).disables_backend]
    causes = "; ".join(f"{attempt.backend}: {attempt.message}" for attempt in attempts)
    return BackendError((about_file or attempts)[-1].reason, f"no backend can decode it ({causes})")
