"""What the reads of one task share."""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from dataclasses import dataclass

from sureframe.backends.cuda.context import GpuChoice
from sureframe.backends.spec import BackendSpec
from sureframe.errors import StorageError
from sureframe.events import emit
from sureframe.ledger.ledger import Quarantine
from sureframe.media.picture.normalisation import Normalisation
from sureframe.options.settings import Settings
from sureframe.reading.held import HeldVideo
from sureframe.reading.stats import StatsRecorder
from sureframe.reading.user_functions import require_built_in
from sureframe.routing.router import Router
from sureframe.routing.shared import Runtime
from sureframe.runtime import cpus
from sureframe.runtime.pool import Claim
from sureframe.runtime.workers import Worker
from sureframe.worker.protocol.messages import ReadRequest, Step

_CACHE_PAUSE = 60.0
_LONGEST_FRAME_CACHE_WAIT = 10.0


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
    normalisation: Normalisation | None = None
    """The worker turns the pixels into floats."""
    cpu: Claim | None = None
    """The settings' claim, where many tasks share a call, since it is slow to work out."""
    worker: Worker | None = None
    """A dedicated worker, which is used in place of the pool's CPU workers."""
    held: HeldVideo | None = None
    """The video that a reader has open."""


class ReadContext:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        ledger: Quarantine,
        stats: StatsRecorder,
        call: CallOptions,
    ) -> None:
        self.settings = settings
        self.runtime = runtime
        self.ledger = ledger
        self.stats = stats
        self.call = call
        self.terms = settings.terms
        self.options = settings.result_options(audit=call.audit)
        require_built_in(self.options.framing.size)
        require_built_in(self.options.framing.crop)
        self.router = Router(settings, runtime, call.cpu or settings.cpu_claim(), call.gpu)
        self._entropies: itertools.count[int] | None = None

    def fresh_entropy(self) -> int:
        if self._entropies is None:
            self._entropies = itertools.count(secrets.randbits(62))
        return next(self._entropies)

    def request(self, steps: list[Step], backend: BackendSpec | None, most_pixels: int | None) -> ReadRequest:
        settings = self.settings
        index_cache = settings.index_cache
        if index_cache is not None and self._is_paused(index_cache):
            index_cache = None
        frame_cache = settings.frame_cache
        if frame_cache is not None and self._is_paused(str(frame_cache.folder)):
            frame_cache = None
        return ReadRequest(
            steps=steps,
            options=self.options,
            index_cache=index_cache,
            frame_cache=frame_cache,
            cache_timeout=min(_LONGEST_FRAME_CACHE_WAIT, settings.retry_policy.timeout),
            normalisation=self.call.normalisation,
            backend=backend,
            most_pixels=most_pixels,
            gpu=GpuChoice() if backend is None else self.router.gpu,
            threads=self._threads(),
        )

    def index_cache_stalled(self, error: StorageError) -> None:
        assert self.settings.index_cache is not None
        self._pause("index_cache_stalled", self.settings.index_cache, error)

    def frame_cache_failed(self, error: Exception) -> None:
        """A folder that can't be written is still read."""
        assert self.settings.frame_cache is not None
        folder = str(self.settings.frame_cache.folder)
        if isinstance(error, StorageError):
            self._pause("frame_cache_stalled", folder, error)
        elif isinstance(error, OSError) and folder not in self.runtime.unwritable_caches:
            self.runtime.unwritable_caches.add(folder)
            emit("warning", "frame_cache_unwritable", folder=folder, message=error.strerror)

    def _pause(self, event: str, folder: str, error: StorageError) -> None:
        if not self._is_paused(folder):
            self.runtime.stalled_caches[folder] = time.monotonic() + _CACHE_PAUSE
            emit("warning", event, folder=folder, message=error.message)

    def _is_paused(self, folder: str) -> bool:
        return self.runtime.stalled_caches.get(folder, 0) > time.monotonic()

    def _threads(self) -> int:
        """A read's share of the CPUs."""
        if not self.call.may_use_idle_cpus:
            return 1
        cpu = self.router.cpu
        allowed = min(cpu.capacity, cpus.fair_share()) if self.settings.workers else cpu.capacity
        return max(1, allowed // max(1, self.runtime.scheduler.busy(cpu.resource)))
