"""One video's way through the backends."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from sureframe.backends.protocol import Backend
from sureframe.backends.pyav import PyAV
from sureframe.decode.plan import plan
from sureframe.decode.video import Video
from sureframe.engine import cpus
from sureframe.engine.breaker import Attempt, CircuitBreaker
from sureframe.engine.pool import WorkerPool
from sureframe.engine.process import Deadlines, WorkerLost
from sureframe.engine.settings import Settings
from sureframe.engine.stats import StatsRecorder
from sureframe.engine.workers import Call, Worker
from sureframe.errors import BackendError, Reason, StorageError, VideoError
from sureframe.events import emit
from sureframe.faults import backend_fault
from sureframe.index.frame_index import FrameIndex
from sureframe.picture.convert import Pixels
from sureframe.sampling.timeline import Ints
from sureframe.storage.sources import Source
from sureframe.worker.session import DecodeRequest, OpenRequest, WindowBlock

T = TypeVar("T")

_MOST_REINDEXES = 3
_tokens = itertools.count()


@dataclass(frozen=True)
class Court:
    """What all of an engine's trials share."""

    settings: Settings
    pool: WorkerPool
    breaker: CircuitBreaker
    stats: StatsRecorder = field(default_factory=StatsRecorder)


@dataclass(frozen=True)
class CallOptions:
    """What a call knows that the options don't."""

    gpu: int = 0
    cancelled: threading.Event | None = None
    may_spread: bool = True
    """Whether one sample may use the CPUs that others leave idle."""
    audit: bool = False
    """Decode every frame, to find all the damage."""
    retrial: bool = False
    """Try the file even if it is quarantined."""
    will_decode: bool = False
    """Frames will be asked for as soon as the file is indexed."""


class Rejected(VideoError):
    """A damaged file, under ``on_damage="reject"``."""


class OpenVideo:
    """Holds a seat, and the video open in it, while the caller's sampler runs."""

    def __init__(
        self,
        court: Court,
        worker: Worker,
        source: Source,
        call_options: CallOptions,
        refused_by: tuple[str, ...],
    ) -> None:
        self._court, self._settings, self._breaker = court, court.settings, court.breaker
        self._worker, self._source, self._call_options = worker, source, call_options
        self._known_refusals = refused_by
        self._failures: dict[str, Attempt] = {}
        self._reindexes = 0
        self._notes: list[str] = []
        self.backend: str | None = None
        self.attempts: tuple[Attempt, ...] = ()
        self._target = OpenRequest(
            token=next(_tokens),
            key=source.cache_key,
            local=source.local,
            version=None if source.local else source.version(),
            limits=self._settings.limits,
            cache=self._settings.index_cache,
            # Otherwise a rejection would depend on which frames happened to be asked for.
            audit=call_options.audit or self._settings.on_damage == "reject",
            will_decode=call_options.will_decode,
        )
        self._accept(self._with_retries(worker, worker.index))

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*self._notes, self.index.damage) if self.index.damage else tuple(self._notes)

    @property
    def failures_on_sound_file(self) -> list[Attempt]:
        """Accelerated backends that failed where a later one found nothing wrong."""
        if self.backend is None or self.index.counted:
            return []
        accelerated = {backend.name for backend in self._settings.backends if backend.accelerated}
        return [
            one
            for one in self._failures.values()
            if one.backend in accelerated and not backend_fault(one.reason).disables_backend
        ]

    def apply(self, job: Callable[[Video], T]) -> T:
        """Run a picklable function of the open video under supervision."""
        return self._with_retries(self._worker, lambda call: self._worker.apply(call, self.index, job))

    def decode_into(self, indices: Ints, out: Pixels, window_block: WindowBlock | None = None) -> bool:
        """Fill ``out`` by the first backend that can. False means that ``index`` changed: choose again."""
        attempts: list[Attempt] = []
        for backend in self._in_order(attempts):
            attempt = self._why_not(backend, indices, window_block)
            if attempt is None:
                try:
                    surer = self._decode(backend, indices, out, window_block)
                except (BackendError, WorkerLost) as error:
                    attempt = self._failures[backend.name] = Attempt(
                        backend.name, error.reason, error.message
                    )
                else:
                    if surer is not None:
                        self._reindexed(surer)
                        return False
                    self.backend, self.attempts = backend.name, tuple(attempts)
                    return True
            attempts.append(attempt)
        on_cpu = {backend.name for backend in self._settings.backends if not backend.accelerated}
        last = next((attempt for attempt in reversed(attempts) if attempt.backend in on_cpu), None)
        if last is not None and last.reason in (Reason.CRASH, Reason.TIMEOUT):
            raise VideoError(last.reason, last.message)
        raise no_backend(attempts)

    def _in_order(self, attempts: list[Attempt]) -> Iterator[Backend]:
        yield from self._settings.backends
        names = [attempt.backend for attempt in attempts]
        if PyAV.name not in names and any(attempt.reason is Reason.MISMATCH for attempt in attempts):
            yield PyAV()  # The CPU's frames are known to be the right ones.

    def _why_not(self, backend: Backend, indices: Ints, window_block: WindowBlock | None) -> Attempt | None:
        found = self._failures.get(backend.name) or self._breaker.why_off(backend, self.index.info.codec)
        if found is not None or type(backend) is PyAV:
            return found
        try:
            if backend.name in self._known_refusals and backend is not self._settings.backends[-1]:
                raise BackendError(Reason.DECODE_FAILED, "it failed on this file before, and the CPU did not")
            if window_block is not None and backend.accelerated:
                raise BackendError(
                    Reason.UNSUPPORTED_FORMAT, "sliding windows are streamed by the CPU decoder"
                )
            backend.check(self.index, plan(self.index, indices.ravel().tolist()))
        except BackendError as error:
            return Attempt(backend.name, error.reason, error.message)
        return None

    def _decode(
        self, backend: Backend, indices: Ints, out: Pixels, window_block: WindowBlock | None
    ) -> FrameIndex | None:
        settings, call_options, codec = self._settings, self._call_options, self.index.info.codec
        threads = 1
        if call_options.may_spread:
            share = cpus.fair_share()
            threads = max(1, min(share, settings.workers or share) // max(1, self._court.pool.busy))
        with self._seat_for(backend) as worker:
            # A sample that queued for the GPU must not use a backend that went off meanwhile.
            if off := self._breaker.why_off(backend, codec):
                raise BackendError(off.reason, off.message)
            check = self._breaker.needs_check(backend, codec)
            task = DecodeRequest(
                backend, indices, settings.output_spec, threads, call_options.gpu, check, window_block
            )
            started = time.perf_counter()
            try:
                surer = self._with_retries(worker, lambda call: worker.decode(call, self.index, task, out))
            except BackendError as error:
                self._breaker.failed(backend, codec, error)
                if backend_fault(error.reason).ends_worker:
                    worker.renew()
                raise
            finally:
                self._court.stats.spent(backend.name, time.perf_counter() - started)
            self._breaker.succeeded(backend, codec)
        return surer

    def _seat_for(self, backend: Backend) -> AbstractContextManager[Worker]:
        if not backend.accelerated:
            return nullcontext(self._worker)
        return self._court.pool.worker(isolate=self._settings.isolate, limit=1, gpu=self._call_options.gpu)

    def _with_retries(self, worker: Worker, work: Callable[[Call], T]) -> T:
        """Retry storage faults, and give a crash or a hang one more try in a new worker."""
        retry_policy, name = self._settings.retry_policy, self._source.display_name

        def attempt(stall: float) -> T:
            call = Call(
                self._target,
                self._source.fetch,
                Deadlines(retry_policy.timeout, stall, self._call_options.cancelled),
            )
            try:
                try:
                    return work(call)
                except WorkerLost as error:
                    emit(
                        "warning", "worker_lost", source=name, reason=str(error.reason), message=error.message
                    )
                return work(call)
            except StorageError:
                worker.close_file()
                raise

        return retry_policy.retry(name, attempt)

    def _accept(self, index: FrameIndex) -> None:
        self.index = index
        if index.info.damage is not None and self._settings.on_damage == "reject":
            raise Rejected(index.info.damage, f"{index.damage} (on_damage='reject')")

    def _reindexed(self, surer: FrameIndex) -> None:
        self._reindexes += 1
        if self._reindexes > _MOST_REINDEXES:
            raise VideoError(Reason.DAMAGED, "the file decodes differently each time")
        if not np.array_equal(surer.packet_of, self.index.packet_of):
            note = (
                f"decoding showed that the quick index numbered the frames wrongly ({self.index.info.num_frames} "
                f"then, {surer.info.num_frames} now), so earlier samples of this file may be off"
            )
            self._notes.append(note)
            emit("warning", "renumbered", source=self._source.display_name, message=note)
        self._accept(surer)


def no_backend(attempts: list[Attempt]) -> BackendError:
    """Its reason is one of the environment's only if no backend got as far as judging the file."""
    telling = next(
        (attempt for attempt in reversed(attempts) if not backend_fault(attempt.reason).disables_backend),
        attempts[-1],
    )
    causes = "; ".join(f"{attempt.backend}: {attempt.message}" for attempt in attempts)
    return BackendError(telling.reason, f"no backend can decode it ({causes})")
