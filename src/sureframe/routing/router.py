"""Turns the choice among backends into a claim, and starts devices up. It runs in the caller's process."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from sureframe.backends.cuda.context import GpuChoice
from sureframe.backends.cuda.dali_memory import ShareFull
from sureframe.backends.pyav import PyAVSpec
from sureframe.backends.spec import BackendSpec
from sureframe.backends.testclip import SelfTest, Traits
from sureframe.backends.verify import LoneMismatch, MissedDamage
from sureframe.errors import BackendError, Reason, SureframeError
from sureframe.faults import backend_fault
from sureframe.media.decode.plan import cost, plan
from sureframe.media.index.frame_index import FrameIndex
from sureframe.options.settings import Settings
from sureframe.routing.breaker import Attempt
from sureframe.routing.choice import Candidate, route
from sureframe.routing.costs import Workload
from sureframe.routing.shared import Runtime
from sureframe.routing.trust import must_notice_damage
from sureframe.runtime.connection import Deadlines
from sureframe.runtime.pool import DEVICE_POOL, Claim, Resource
from sureframe.runtime.process import WorkerLost
from sureframe.runtime.scheduler import Stages
from sureframe.runtime.workers import Worker
from sureframe.worker.protocol.messages import SelfTestRequest

_SESSIONS_PER_ENGINE = 2
_SESSIONS_IF_UNKNOWN = 4
_PIXELS_IN_TENTH_OF_SECOND = 100_000_000
"""Roughly, for one CPU core."""
_BOUND_BESIDE_SLOW_DEVICE = 5_000_000
"""A device whose least time is 50 ms sets this bound on small reads."""


class BackendOff(BackendError):
    """The backend is off, or has just failed its self-test. That says nothing about the file at hand."""


@dataclass(frozen=True)
class Choice:
    backend: BackendSpec
    claim: Claim
    busy: dict[str, Attempt] = field(default_factory=dict)
    """The earlier backends that were passed over."""
    workload: Workload | None = None
    """Set if the backend was compared with others, and so must be timed."""
    needs_ready_session: bool = False
    """The sample would take another backend rather than wait for this one to start."""
    most_pixels: int | None = None
    """The choice holds only for a small read, of at most so many pixels."""

    @property
    def takes_unknown_files(self) -> bool:
        """Whether a read goes straight to the CPU before its file is known to have small reads."""
        return self.most_pixels is None or self.most_pixels >= _BOUND_BESIDE_SLOW_DEVICE


class Router:
    def __init__(self, settings: Settings, runtime: Runtime, cpu: Claim, gpu: int) -> None:
        self._settings = settings
        self._runtime = runtime
        self.cpu = cpu
        self._gpu = gpu
        self.breaker = runtime.breaker(gpu)
        self.gpu = GpuChoice(gpu, settings.gpu_memory)

    def claim(self, backend: BackendSpec, seconds: float | None = None) -> Claim:
        if not backend.accelerated:
            return self.cpu
        engines = self._runtime.engines.get(self._gpu)
        default = _SESSIONS_PER_ENGINE * engines if engines else _SESSIONS_IF_UNKNOWN
        resource = Resource(self._settings.isolate, DEVICE_POOL, self._gpu)
        return Claim(resource, self._settings.gpu_sessions or default, seconds, backend=backend.name)

    @functools.cached_property
    def straight_to_cpu(self) -> Choice | None:
        """pyav, if it can be chosen without knowing the file. Beside a device, that holds only for small reads."""
        passed_over = {}
        most_pixels = None
        for backend in self._settings.backends:
            off = self.breaker.why_off(backend)
            if off is not None:
                passed_over[backend.name] = off
            elif isinstance(backend, PyAVSpec):
                if self._settings.schedule == "fastest" and backend is not self._settings.backends[-1]:
                    return None  # A later backend may be quicker.
                return Choice(backend, self.cpu, passed_over, most_pixels=most_pixels)
            elif self._settings.schedule == "fastest" and backend.accelerated:
                why = "pyav would finish so small a read sooner"
                passed_over[backend.name] = Attempt(backend.name, Reason.BUSY, why)
                # Only a read that is far quicker than any on the device is kept from it.
                pixels = int(_PIXELS_IN_TENTH_OF_SECOND * self._runtime.costs.least_overhead(backend.name))
                most_pixels = pixels if most_pixels is None else min(most_pixels, pixels)
            else:
                return None
        return None

    def choose(self, able: Sequence[BackendSpec], index: FrameIndex, frames: Sequence[int]) -> Choice:
        """Choose among the backends that are ``able`` to decode these frames."""
        if len(able) == 1:
            return Choice(able[0], self.claim(able[0]))
        costs = self._runtime.costs
        codec = format_of(index)
        ready = [
            backend
            for backend in able
            if not backend.accelerated or self._start_up(backend, self.self_test_for(backend, index))
        ]
        if not ready:
            return Choice(able[0], self.claim(able[0]))
        workload = Workload(codec, sum(cost(index, run) for run in plan(index, frames)))
        candidates = {backend.name: self._candidate(backend, workload) for backend in ready}
        chosen = ready[route(list(candidates.values()))]
        winner = candidates[chosen.name]
        for name in candidates.keys() - {chosen.name}:
            costs.passed_over(name, workload, winner.seconds / winner.load.capacity)
        costs.chosen(chosen.name, workload, was_stale=winner.is_stale)
        busy = {}
        for backend in able[: able.index(chosen)]:
            why = f"{chosen.name} would finish sooner" if backend in ready else "it is still starting up"
            busy[backend.name] = Attempt(backend.name, Reason.BUSY, why)
        return Choice(chosen, self.claim(chosen, winner.seconds), busy, workload, chosen.accelerated)

    def self_test_for(self, backend: BackendSpec, index: FrameIndex) -> SelfTest:
        traits = Traits.of(index, may_hide_pictures=backend.takes_hidden_pictures)
        return SelfTest(traits, with_damage=must_notice_damage(self._settings, backend, index))

    def prepare(self, worker: Worker, backend: BackendSpec, test: SelfTest, deadlines: Deadlines) -> None:
        """Raise BackendOff unless the backend is on and, if accelerated, passes its self-test in this session."""
        codec = test.traits.format
        off = self.breaker.why_off(backend, codec)
        if off is not None:
            raise BackendOff(off.reason, off.message)
        if not backend.accelerated or worker.is_ready(backend, test):
            return
        request = SelfTestRequest(backend, self.gpu, test, timed=self._settings.schedule == "fastest")
        try:
            passed = worker.call(request, (), deadlines)
        except (BackendError, WorkerLost) as error:
            if isinstance(error, WorkerLost) and not deadlines.alone:
                raise
            self._report(worker, backend, codec, error, in_self_test=True)
            raise BackendOff(error.reason, error.message) from error
        if passed.engines:
            self._runtime.engines[self._gpu] = passed.engines
        if passed.overhead is not None:
            self._runtime.costs.record_overhead(backend.name, codec, passed.overhead)
        if passed.missed_damage:
            self.breaker.missed_damage(backend, test.traits.codec, passed.missed_damage)
            raise BackendOff(Reason.MAY_MISS_DAMAGE, passed.missed_damage)

    def report_failure(
        self, worker: Worker, backend: BackendSpec, traits: Traits, error: SureframeError, file: str
    ) -> None:
        if isinstance(error, LoneMismatch):
            self.breaker.mismatched(backend, traits.format, error, file)
        elif isinstance(error, MissedDamage) and backend.uses_cuda and not self._settings.trust_gpu:
            # That outweighs the damage test. The test is by codec, whatever the bit depth.
            self.breaker.missed_damage(backend, traits.codec, error.message)
        else:
            self._report(worker, backend, traits.format, error, in_self_test=False)

    def free_memory_after(
        self, worker: Worker, error: SureframeError, cancelled: threading.Event | None
    ) -> None:
        """DALI never frees a decoder, so once its share is full, only a new process lets it take other sizes."""
        if isinstance(error, ShareFull) and self.breaker.may_restart():
            timeout = self._settings.retry_policy.timeout
            worker.restart_when_idle(Deadlines(timeout, timeout, cancelled))

    def _report(
        self, worker: Worker, backend: BackendSpec, codec: str, error: SureframeError, *, in_self_test: bool
    ) -> None:
        self.breaker.failed(backend, codec, error, in_self_test=in_self_test)
        if backend_fault(error.reason).ends_worker:
            worker.restart()

    def _candidate(self, backend: BackendSpec, workload: Workload) -> Candidate:
        estimate = self._runtime.costs.estimate(backend.name, workload)
        typical = self._runtime.costs.typical(backend.name, estimate.seconds)
        load = self._runtime.scheduler.load(self.claim(backend), typical)
        return Candidate(
            estimate.seconds,
            load,
            on_cpu=not backend.accelerated,
            is_guess=estimate.is_guess,
            is_stale=estimate.is_stale,
            is_in_use=backend.name in load.backends,
        )

    def _start_up(self, backend: BackendSpec, test: SelfTest) -> bool:
        """Whether all of the backend's sessions are ready. Those that aren't are started in the background."""
        scheduler = self._runtime.scheduler
        claim = self.claim(backend)
        unready = [worker for worker in scheduler.workers(claim) if not worker.is_ready(backend, test)]
        for worker in unready:
            earlier = worker.start_ups.get((backend.name, test))
            if earlier is None or earlier.done():
                stages = self._self_test(claim._replace(worker=worker), backend, test)
                # With isolate=False, Python must not exit while one of its own threads is starting CUDA.
                worker.start_ups[backend.name, test] = scheduler.submit(stages, daemon=self._settings.isolate)
        return not unready

    def _self_test(self, claim: Claim, backend: BackendSpec, test: SelfTest) -> Stages[None]:
        worker = yield claim
        timeout = self._settings.retry_policy.timeout
        # Another sample may take the process down with it. The second try is alone, and so settles the matter.
        for alone in (not worker.shares_process, True):
            deadlines = Deadlines(timeout, timeout, alone=alone)
            try:
                with worker.admitted(deadlines):
                    self.prepare(worker, backend, test, deadlines)
            except WorkerLost as error:
                worker.report_loss(error, f"<the {test.traits.format} test clip>")
                continue
            except BackendOff:
                pass
            return


def format_of(index: FrameIndex) -> str:
    return Traits.of(index, may_hide_pictures=False).format
