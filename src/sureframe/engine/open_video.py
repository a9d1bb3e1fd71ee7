"""One video's stages: indexing on a CPU worker, then decoding by the first backend that succeeds."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from sureframe.backends.pyav import PyAVSpec
from sureframe.backends.spec import BackendSpec
from sureframe.backends.testclip import Traits
from sureframe.decode.video import Video
from sureframe.engine import cpus
from sureframe.engine.breaker import Attempt
from sureframe.engine.connection import Deadlines
from sureframe.engine.pool import Claim
from sureframe.engine.process import WorkerLost
from sureframe.engine.router import BackendOff, Choice, Router, traits_for
from sureframe.engine.runtime import Runtime
from sureframe.engine.scheduler import Stages
from sureframe.engine.settings import Settings
from sureframe.engine.stats import StatsRecorder
from sureframe.engine.workers import Worker
from sureframe.errors import BackendError, DeviceError, Reason, StorageError, VideoError
from sureframe.events import emit
from sureframe.faults import backend_fault
from sureframe.gpu.result_buffer import Reservation
from sureframe.index.frame_index import FrameIndex
from sureframe.ipc.frame_buffer import Destination, FrameBuffer
from sureframe.ipc.messages import (
    ApplyRequest,
    Decoded,
    DecodeRequest,
    IndexRequest,
    OpenRequest,
    Reindexed,
    Request,
    WindowBlock,
)
from sureframe.picture.convert import Pixels
from sureframe.sampling.timeline import Ints
from sureframe.storage.sources import Source

T = TypeVar("T")

_MOST_REINDEXES = 3
_tokens = itertools.count()


@dataclass(frozen=True)
class CallOptions:
    """What differs from one call to the next, unlike the settings."""

    gpu: int = 0
    frames_on_gpu: bool = False
    """The caller wants the frames on that GPU."""
    cancelled: threading.Event | None = None
    may_use_idle_cpus: bool = True
    audit: bool = False
    """Decode every frame, to find all the damage."""
    ignore_quarantine: bool = False
    will_decode: bool = False
    """Frames will be asked for as soon as the file is indexed."""
    worker: Worker | None = None
    """A dedicated worker, which is used in place of the pool's CPU workers."""


class Rejected(VideoError):
    """A damaged file, under ``on_damage="reject"``."""


class OpenVideo:
    """Call ``build_index`` first. The video stays open in its worker until the task claims another."""

    index: FrameIndex

    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        stats: StatsRecorder,
        source: Source,
        options: CallOptions,
        refused_by: tuple[str, ...],
    ) -> None:
        self._settings, self._runtime, self._stats = settings, runtime, stats
        self._source, self._options, self._refused_by = source, options, refused_by
        self._router = Router(settings, runtime, settings.cpu_claim(), options.gpu)
        self._failures: dict[str, Attempt] = {}
        """The backends that tried this file and failed."""
        self._device_errors: set[str] = set()
        """Those among them whose failure is known not to be the file's."""
        self.on_gpu: Reservation | None = None
        """Where the latest frames are, if a GPU backend left them there and didn't write the host's array."""
        self._reindexes, self._started = 0, time.perf_counter()
        self._notes: list[str] = []
        self.backend: str | None = None
        self.attempts: tuple[Attempt, ...] = ()
        self._open_request = OpenRequest(
            token=next(_tokens),
            cache_key=source.cache_key,
            location=source.local or source.version(),
            limits=settings.limits,
            cache_folder=settings.index_cache,
            # Otherwise a rejection would depend on which frames happened to be asked for.
            audit=options.audit or settings.on_damage == "reject",
            will_decode=options.will_decode,
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*self._notes, self.index.damage) if self.index.damage else tuple(self._notes)

    def report_success(self) -> tuple[str, ...]:
        """Tell the breaker which devices failed on this sound file. Returns those that the ledger should note."""
        if self.backend is None or self.index.counted:
            return ()
        noted, breaker = [], self._router.breaker
        for name in (backend.name for backend in self._settings.backends if backend.accelerated):
            attempt, is_devices = self._failures.get(name), name in self._device_errors
            if attempt is None or (is_devices and attempt.reason is not Reason.DECODE_FAILED):
                continue  # A known limit of the device is no failure of it.
            file = None if is_devices else self._source.key
            if breaker.failed_on_sound_file(attempt, self._codec, file, self._started):
                noted.append(name)
        return tuple(noted)

    def build_index(self) -> Stages[FrameIndex]:
        self._set_index((yield from self._on_cpu(IndexRequest(self._open_request))))
        return self.index

    def apply(self, function: Callable[[Video], T]) -> Stages[T]:
        """Run a picklable function of the open video in a CPU worker."""
        return self._on_cpu(ApplyRequest(self._open_request, self.index, function))

    def decode_into(
        self, indices: Ints, buffer: FrameBuffer, block: WindowBlock | None = None
    ) -> Stages[Pixels | None]:
        """The frames, from the first backend that succeeds. None means that ``index`` changed: choose again."""
        frames, ruled_out = indices.ravel().tolist(), dict(self._failures)
        while able := self._able_backends(frames, block, ruled_out):
            choice = self._router.choose(able, self.index, frames)
            name, worker = choice.backend.name, (yield from self._worker(choice.claim))
            if choice.needs_ready_session and not worker.is_ready(
                choice.backend, traits_for(choice.backend, self.index)
            ):
                continue  # The device's worker ended while this sample was queued.
            try:
                answer, pixels = self._decode(worker, choice, indices, buffer, block)
            except (BackendError, WorkerLost) as error:
                ruled_out[name] = Attempt(name, error.reason, error.message)
                if not isinstance(error, BackendOff):
                    self._failures[name] = ruled_out[name]
                if isinstance(error, DeviceError):
                    self._device_errors.add(name)
                continue
            if isinstance(answer, Reindexed):
                self._renumber(answer.index)
                return None
            self.backend, self.attempts = name, self._attempts_before(name, choice.busy | ruled_out)
            return pixels
        raise self._no_backend_error(ruled_out)

    def _able_backends(
        self, frames: list[int], block: WindowBlock | None, ruled_out: dict[str, Attempt]
    ) -> list[BackendSpec]:
        """The backends to choose among, which under ``"ordered"`` is just the first. Refusals are noted."""
        able = []
        for backend in self._settings.backends:
            if backend.name not in ruled_out:
                if refusal := self._refusal(backend, frames, block):
                    ruled_out[backend.name] = refusal
                    continue
                able.append(backend)
                if self._settings.schedule == "ordered":
                    break
        has_mismatch = any(attempt.reason is Reason.MISMATCH for attempt in ruled_out.values())
        if not able and has_mismatch and PyAVSpec.name not in ruled_out:
            return [PyAVSpec()]  # A mismatch shows that the CPU can decode the file, even if it isn't listed.
        return able

    def _refusal(self, backend: BackendSpec, frames: list[int], block: WindowBlock | None) -> Attempt | None:
        if off := self._router.breaker.why_off(backend, self._codec):
            return off
        try:
            if backend.name in self._refused_by and backend is not self._settings.backends[-1]:
                raise BackendError(Reason.DECODE_FAILED, "it failed on this file before, and the CPU did not")
            if block is not None and backend.accelerated:
                raise BackendError(
                    Reason.UNSUPPORTED_FORMAT, "sliding windows are streamed by the CPU decoder"
                )
            backend.check(self.index, frames)
        except BackendError as error:
            return Attempt(backend.name, error.reason, error.message)
        return None

    def _attempts_before(self, used: str, attempts: dict[str, Attempt]) -> tuple[Attempt, ...]:
        """In the order listed: every backend before the one used, and any later one that failed."""
        names = [backend.name for backend in self._settings.backends]
        earlier = names[: names.index(used)] if used in names else names
        return tuple(attempts[name] for name in names if name in earlier or name in self._failures)

    def _no_backend_error(self, ruled_out: dict[str, Attempt]) -> VideoError | BackendError:
        """The file is blamed only if it crashed or hung the last backend on the CPU."""
        on_cpu = [ruled_out[backend.name] for backend in self._settings.backends if not backend.accelerated]
        if on_cpu and on_cpu[-1].reason in (Reason.CRASH, Reason.TIMEOUT):
            return VideoError(on_cpu[-1].reason, on_cpu[-1].message)
        listed = [ruled_out.pop(backend.name) for backend in self._settings.backends]
        return no_backend([*listed, *ruled_out.values()])

    def _decode(
        self, worker: Worker, choice: Choice, indices: Ints, buffer: FrameBuffer, block: WindowBlock | None
    ) -> tuple[Decoded | Reindexed, Pixels]:
        backend, codec, output, breaker = (
            choice.backend,
            self._codec,
            self._settings.output,
            self._router.breaker,
        )
        array = output.array(indices.shape, output.resize.output(self.index.info))
        destination: Destination = buffer.allocate(array)
        request = DecodeRequest(
            video=self._open_request,
            index=self.index,
            backend=backend,
            gpu=self._router.gpu,
            indices=indices,
            output=output,
            array=array,
            shared=destination.shared,
            on_gpu=None,
            threads=self._threads(),
            spot_check=breaker.start_sample(backend, codec),
            window_block=block,
        )

        def attempt(deadlines: Deadlines) -> Decoded | Reindexed:
            self._router.prepare(worker, backend, traits_for(backend, self.index), deadlines)
            started = time.perf_counter()
            try:
                answer = self._call(worker, request, deadlines, destination.pixels)
            except BackendError as error:
                self._router.report_failure(worker, backend, codec, error, in_self_test=False)
                raise
            finally:
                self._stats.spent(backend.name, seconds := time.perf_counter() - started)
            if choice.workload is not None and isinstance(answer, Decoded):
                self._runtime.costs.record(backend.name, choice.workload, seconds - answer.check_seconds)
            return answer

        # A sample that has another backend to turn to doesn't wait for a lost device to start again. But a
        # file that has failed there before is tried alone, to learn whether it is the cause.
        retry = not choice.needs_ready_session or breaker.is_suspect(backend.name, self._source.key)
        answer = self._with_retries(worker, attempt, retry_if_lost=retry)
        # Another session may have shown meanwhile that this backend gives wrong frames.
        if backend.accelerated and (off := breaker.why_off(backend, codec)) and off.reason is Reason.MISMATCH:
            raise BackendOff(off.reason, off.message)
        breaker.succeeded(backend, codec, self._source.key)
        return answer, destination.pixels

    def _call(
        self, worker: Worker, request: DecodeRequest, deadlines: Deadlines, out: Pixels
    ) -> Decoded | Reindexed:
        """Decode to the caller's GPU buffer if the frames are wanted there and can get there, or else to ``out``."""
        self.on_gpu = reserved = None
        if self._options.frames_on_gpu and request.backend.uses_cuda:
            buffer = self._runtime.result_buffer(request.gpu, isolate=self._settings.isolate)
            reserved = buffer.reserve(request.array.nbytes)
        if reserved is None:
            return worker.call(request, self._source.fetch, deadlines, out)
        try:
            answer = worker.call(
                replace(request, on_gpu=reserved.address), self._source.fetch, deadlines, out
            )
        except BaseException:
            reserved.busy_until(worker.exit_probe())  # A killed worker may write there until it is reaped.
            raise
        if isinstance(answer, Decoded) and answer.is_on_gpu:
            self.on_gpu = reserved
        else:
            reserved.buffer.turn_off("the worker can't open the buffer, since CUDA IPC is not allowed here")
        return answer

    def _threads(self) -> int:
        """This sample's share of the CPUs."""
        if not self._options.may_use_idle_cpus:
            return 1
        cpu = self._router.cpu
        allowed = min(cpu.capacity, cpus.fair_share()) if self._settings.workers else cpu.capacity
        return max(1, allowed // max(1, self._runtime.scheduler.busy(cpu.resource)))

    def _worker(self, claim: Claim) -> Stages[Worker]:
        if self._options.worker is not None and claim is self._router.cpu:
            return self._options.worker
        return (yield claim)

    def _on_cpu(self, request: Request[T]) -> Stages[T]:
        worker = yield from self._worker(self._router.cpu)
        return self._with_retries(
            worker, lambda deadlines: worker.call(request, self._source.fetch, deadlines)
        )

    def _with_retries(
        self, worker: Worker, work: Callable[[Deadlines], T], *, retry_if_lost: bool = True
    ) -> T:
        """Retry storage faults, and give a crash or a hang one more try in a new worker process."""
        policy, name = self._settings.retry_policy, self._source.display_name

        def attempt(stall: float) -> T:
            try:
                deadlines = Deadlines(policy.timeout, stall, self._options.cancelled)
                return worker.attempt(work, deadlines, name, retry=retry_if_lost)
            except StorageError:
                worker.close_file()
                raise

        return policy.retry(name, attempt)

    def _set_index(self, index: FrameIndex) -> None:
        self.index, self._codec = index, Traits.of(index, may_hide_pictures=False).format
        if index.info.damage is not None and self._settings.on_damage == "reject":
            raise Rejected(index.info.damage, f"{index.damage} (on_damage='reject')")

    def _renumber(self, surer: FrameIndex) -> None:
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
        self._set_index(surer)


def no_backend(attempts: list[Attempt]) -> BackendError:
    """The error takes the reason of the last backend that judged the file, or else of the last backend."""
    about_file = [attempt for attempt in attempts if not backend_fault(attempt.reason).disables_backend]
    causes = "; ".join(f"{attempt.backend}: {attempt.message}" for attempt in attempts)
    return BackendError((about_file or attempts)[-1].reason, f"no backend can decode it ({causes})")
