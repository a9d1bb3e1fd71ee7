"""Which backends are worth trying, and which samples to check against the CPU."""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import dataclass

from sureframe.backends import cuda
from sureframe.backends.protocol import Backend
from sureframe.errors import BackendError, Reason, SureframeError
from sureframe.events import emit
from sureframe.faults import FAULTS, Lifetime, Scope, fault_of
from sureframe.forks import Locked

_FIRST_CHECKS, _CHECK_EVERY = 4, 50
_FAILURES_TO_OPEN = 8
_LONGEST_PAUSE = 600.0


@dataclass(frozen=True)
class Attempt:
    """A backend that failed or was passed over."""

    backend: str
    reason: Reason
    message: str


class CircuitBreaker(Locked):
    def __init__(self) -> None:
        super().__init__()
        self._off: dict[tuple[str, str | None], tuple[Attempt, float]] = {}
        self._warned: set[tuple[str, str | None, Reason]] = set()
        self._reset()

    def _reset(self) -> None:
        self._flown: set[str] = set()
        self._pauses: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._successes: Counter[tuple[str, str]] = Counter()

    def _after_fork(self) -> None:
        # What a child can use differs, but a backend that gave wrong frames would give them there too.
        super()._after_fork()
        self._off = {key: off for key, off in self._off.items() if key[1] is not None}
        self._reset()

    def why_off(self, backend: Backend, codec: str | None = None) -> Attempt | None:
        with self._lock:
            if backend.name not in self._flown:
                try:
                    backend.preflight()
                except Exception as error:
                    fault = error if isinstance(error, BackendError) else cuda.classify(error)
                    self._turn_off(Attempt(backend.name, fault.reason, fault.message), None, math.inf)
                self._flown.add(backend.name)
            for key in ((backend.name, None), (backend.name, codec)):
                if key in self._off and time.monotonic() < self._off[key][1]:
                    return self._off[key][0]
        return None

    def needs_check(self, backend: Backend, codec: str) -> bool:
        done = self._successes[backend.name, codec]
        return backend.accelerated and (done < _FIRST_CHECKS or done % _CHECK_EVERY == 0)

    def succeeded(self, backend: Backend, codec: str) -> None:
        with self._lock:
            self._successes[backend.name, codec] += 1
            self._failures[backend.name] = self._pauses[backend.name] = 0

    def failed(self, backend: Backend, codec: str, error: SureframeError) -> None:
        """Act on a fault of the environment's."""
        attempt, fault = Attempt(backend.name, error.reason, error.message), fault_of(error)
        with self._lock:
            if fault.lifetime is Lifetime.DECODER:
                self._turn_off(attempt, codec if fault.scope is Scope.CODEC_ON_BACKEND else None, math.inf)
            elif fault.lifetime is Lifetime.PAUSE and backend.accelerated and not self.why_off(backend):
                self._pause(attempt)

    def failed_on_sound_file(self, attempt: Attempt) -> None:
        with self._lock:
            self._failures[attempt.backend] += 1
            if self._failures[attempt.backend] >= _FAILURES_TO_OPEN:
                message = (
                    f"it failed on {_FAILURES_TO_OPEN} sound files in a row, last with: {attempt.message}"
                )
                self._pause(Attempt(attempt.backend, Reason.CIRCUIT_OPEN, message))

    def _pause(self, attempt: Attempt) -> None:
        seconds = min(
            _LONGEST_PAUSE, FAULTS[attempt.reason].pause * 2 ** min(10, self._pauses[attempt.backend])
        )
        self._pauses[attempt.backend] += 1
        self._turn_off(attempt, None, time.monotonic() + seconds)

    def _turn_off(self, attempt: Attempt, codec: str | None, until: float) -> None:
        key = attempt.backend, codec
        if key not in self._off or until > self._off[key][1]:
            self._off[key] = attempt, until
        if (*key, attempt.reason) not in self._warned:
            self._warned.add((*key, attempt.reason))
            loader = cuda.loader_worker()
            extras = {"codec": codec, "fix": FAULTS[attempt.reason].fix}
            emit(
                "warning" if loader is None or loader.id == 0 or codec else "debug",
                "backend_off",
                backend=attempt.backend,
                reason=str(attempt.reason),
                message=attempt.message,
                **{name: value for name, value in extras.items() if value},
            )
