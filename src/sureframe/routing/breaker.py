"""Turns off backends that fail, and says which samples to check against the CPU."""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import dataclass

from sureframe.backends.cuda import errors, process
from sureframe.backends.spec import BackendSpec
from sureframe.errors import BackendError, Reason, SureframeError
from sureframe.events import Level, emit
from sureframe.faults import FAULTS, Lifetime, Scope, backend_fault
from sureframe.forks import Locked

_FIRST_CHECKS = 4
_CHECK_EVERY = 50
_FAILURES_TO_OPEN = 8
_LONGEST_PAUSE = 600.0
_MOST_SUSPECTS = 10_000
_LEAST_SECONDS_BETWEEN_RESTARTS = 600.0
_LOST = (Reason.CRASH, Reason.TIMEOUT)

_Key = tuple[str, str | None]
"""A backend's name, with a codec (as ``Traits.format`` names it) or with None for all codecs."""


@dataclass(frozen=True)
class Attempt:
    """A backend that failed or was passed over."""

    backend: str
    reason: Reason
    message: str


class CircuitBreaker(Locked):
    def __init__(self) -> None:
        super().__init__()
        self._off: dict[_Key, tuple[Attempt, float]] = {}
        """Why each is off, and until when."""
        self._logged: set[tuple[object, ...]] = set()
        self._misses_damage: dict[_Key, Attempt] = {}
        self._mismatched: dict[_Key, tuple[str, Attempt]] = {}
        """The first file that failed a spot check."""
        self._reset()

    def _reset(self) -> None:
        self._preflight_done: set[tuple[str, bool]] = set()
        self._pauses: Counter[_Key] = Counter()
        self._failures: Counter[_Key] = Counter()
        self._starts: Counter[_Key] = Counter()
        self._successes: Counter[_Key] = Counter()
        self._mismatches: Counter[_Key] = Counter()
        self._last_loss = -math.inf
        self._last_restart = -math.inf
        self._suspects: dict[tuple[str, str], int] = {}
        """For a backend and a file that it failed on, how many samples the backend had decoded by then."""

    def _after_fork(self) -> None:
        # A child may lack what its parent had, or the reverse. But wrong frames would be wrong there too.
        super()._after_fork()
        self._off = {key: off for key, off in self._off.items() if key[1] is not None}
        self._reset()

    def why_off(self, backend: BackendSpec, codec: str | None = None) -> Attempt | None:
        """None if the backend may be used. The first call runs its preflight."""
        with self._lock:
            if (backend.name, backend.is_optional) not in self._preflight_done:
                try:
                    backend.preflight()
                except Exception as error:
                    known = error if isinstance(error, BackendError) else errors.classify(error)
                    attempt = Attempt(backend.name, known.reason, known.message)
                    self._turn_off(attempt, None, math.inf, is_optional=backend.is_optional)
                self._preflight_done.add((backend.name, backend.is_optional))
            return self._off_for(backend.name, None) or self._off_for(backend.name, codec)

    def is_check_due(self, backend: BackendSpec, codec: str) -> bool:
        """Whether the backend's next sample of that codec will be compared with the CPU's."""
        key = backend.name, codec
        is_due = self._successes[key] < _FIRST_CHECKS or self._starts[key] % _CHECK_EVERY == 0
        return backend.accelerated and is_due

    def start_sample(self, backend: BackendSpec, codec: str) -> bool:
        """Count a sample, and say whether to check it. Counting at the start lets no session skip a check."""
        with self._lock:
            is_due = self.is_check_due(backend, codec)
            self._starts[backend.name, codec] += 1
        return is_due

    def succeeded(self, backend: BackendSpec, codec: str, file: str) -> None:
        with self._lock:
            for key in ((backend.name, None), (backend.name, codec)):
                self._successes[key] += 1
                self._pauses[key] = 0
            self._failures[backend.name, codec] = 0
            self._suspects.pop((backend.name, file), None)

    def is_suspect(self, backend: str, file: str) -> bool:
        return (backend, file) in self._suspects

    def why_misses_damage(self, backend: BackendSpec, codec: str) -> Attempt | None:
        """None unless the backend has failed the damage test of that codec."""
        return self._misses_damage.get((backend.name, codec))

    def missed_damage(self, backend: BackendSpec, codec: str, why: str) -> None:
        attempt = Attempt(backend.name, Reason.MAY_MISS_DAMAGE, why)
        with self._lock:
            self._misses_damage[backend.name, codec] = attempt
            self._log_once("warning", "backend_untrusted", attempt, codec)

    def mismatches(self, backend: BackendSpec, codec: str) -> int:
        return self._mismatches[backend.name, codec]

    def why_mismatched(self, backend: BackendSpec, codec: str, file: str) -> Attempt | None:
        """None unless that file has failed a spot check on the backend."""
        first_file, attempt = self._mismatched.get((backend.name, codec), (None, None))
        return attempt if first_file == file else None

    def mismatched(self, backend: BackendSpec, codec: str, error: SureframeError, file: str) -> None:
        """One file that fails a spot check may be damaged. A second turns the backend off for the codec."""
        key = backend.name, codec
        attempt = Attempt(backend.name, error.reason, error.message)
        with self._lock:
            self._mismatches[key] += 1
            self._successes[key] = 0  # So the next samples are all checked.
            first_file, _ = self._mismatched.setdefault(key, (file, attempt))
            if first_file == file:
                self._log_once("warning", "spot_check_failed", attempt, codec)
            else:
                self._turn_off(attempt, codec, math.inf)

    def may_restart(self) -> bool:
        """Whether to restart the worker in order to free memory. A restart takes seconds, so they are kept rare."""
        with self._lock:
            now = time.monotonic()
            if now < self._last_restart + _LEAST_SECONDS_BETWEEN_RESTARTS:
                return False
            self._last_restart = now
            return True

    def failed(self, backend: BackendSpec, codec: str, error: SureframeError, *, in_self_test: bool) -> None:
        """Turn the backend off, if the fault table says that this error would recur on other files."""
        attempt = Attempt(backend.name, error.reason, error.message)
        fault = backend_fault(error.reason)
        with self._lock:
            if fault.lifetime is Lifetime.DECODER and fault.scope is Scope.CODEC_ON_BACKEND:
                self._mismatches[backend.name, codec] += 1
                self._turn_off(attempt, codec, math.inf)
            elif fault.lifetime is Lifetime.DECODER:
                self._turn_off(attempt, None, math.inf, is_optional=backend.is_optional)
            elif fault.lifetime is Lifetime.PAUSE and backend.accelerated:
                self._pause(attempt, None, fault.pause)
            elif in_self_test and error.reason is Reason.UNSUPPORTED_CODEC:
                self._turn_off(attempt, codec, math.inf)
            elif in_self_test:  # The test clip is intact, so no file of its codec would fare better.
                self._pause(attempt, codec, FAULTS[Reason.CIRCUIT_OPEN].pause)

    def failed_on_intact_file(self, attempt: Attempt, codec: str, file: str | None, started: float) -> bool:
        """Count the failure of a sample that began at ``started``, and say whether the file is its cause.

        An error, a crash or a hang may come from the device or from another sample. It is the file's only if it
        happens again after the backend has decoded other files. ``file`` is None if the device is the known cause.
        """
        if backend_fault(attempt.reason).scope is not Scope.FILE_ON_BACKEND:
            return False
        name = attempt.backend
        is_lost = attempt.reason in _LOST
        with self._lock:
            if not is_lost or started > self._last_loss:  # Samples that lost one worker count once.
                self._failures[name, codec] += 1
            if is_lost:
                self._last_loss = time.perf_counter()
            if self._failures[name, codec] >= _FAILURES_TO_OPEN:
                message = (
                    f"it failed on {_FAILURES_TO_OPEN} intact files in a row, last with: {attempt.message}"
                )
                self._pause(
                    Attempt(name, Reason.CIRCUIT_OPEN, message), codec, FAULTS[Reason.CIRCUIT_OPEN].pause
                )
            if file is None:
                return False
            if not is_lost and attempt.reason is not Reason.DECODE_FAILED:
                return True  # The backend named something in the file that it doesn't support.
            successes = self._successes[name, None]
            earlier = self._suspects.setdefault((name, file), successes)
            if len(self._suspects) > _MOST_SUSPECTS:
                del self._suspects[next(iter(self._suspects))]
            return successes > earlier and self._failures[name, codec] == 1

    def _off_for(self, backend: str, codec: str | None) -> Attempt | None:
        attempt, until = self._off.get((backend, codec), (None, -math.inf))
        return attempt if time.monotonic() < until else None

    def _pause(self, attempt: Attempt, codec: str | None, first_pause: float) -> None:
        key = attempt.backend, codec
        if self._off_for(*key) is None:  # Samples that were in flight together count as one failure.
            seconds = min(_LONGEST_PAUSE, first_pause * 2 ** min(10, self._pauses[key]))
            self._pauses[key] += 1
            self._turn_off(attempt, codec, time.monotonic() + seconds)

    def _turn_off(
        self, attempt: Attempt, codec: str | None, until: float, *, is_optional: bool = False
    ) -> None:
        key = attempt.backend, codec
        if key not in self._off or until > self._off[key][1]:
            self._off[key] = attempt, until
        loader = process.loader_worker()
        first_worker_says_it = loader is not None and loader.id != 0 and codec is None
        is_expected = is_optional and not process.has_gpu()
        level: Level = "debug" if first_worker_says_it or is_expected else "warning"
        self._log_once(level, "backend_off", attempt, codec)

    def _log_once(self, level: Level, event: str, attempt: Attempt, codec: str | None) -> None:
        logged = attempt.backend, codec, attempt.reason, level, event
        if logged in self._logged:
            return
        self._logged.add(logged)
        extras = {"codec": codec, "fix": FAULTS[attempt.reason].fix}
        emit(
            level,
            event,
            backend=attempt.backend,
            reason=str(attempt.reason),
            message=attempt.message,
            **{name: value for name, value in extras.items() if value},
        )
