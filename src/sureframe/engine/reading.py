"""One source as a sample reads it: which version was opened, what is tried again, and who is at fault."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from sureframe.engine.connection import CacheStalled, Deadlines
from sureframe.engine.process import WorkerInterrupted, WorkerLost
from sureframe.engine.runtime import Runtime
from sureframe.engine.settings import Settings
from sureframe.engine.workers import Worker
from sureframe.errors import BackendError, MachineError, Reason, SourceChanged, StorageError
from sureframe.events import emit
from sureframe.ipc.messages import HealthRequest, OpenRequest
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileIdentity

T = TypeVar("T")

_MOST_CHANGES = 2
_CACHE_PAUSE = 60.0
_8K = 7680 * 4320
_tokens = itertools.count()


class Reading:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        source: Source,
        cancelled: threading.Event | None,
        *,
        audit: bool,
        will_decode: bool,
    ) -> None:
        self._settings, self._runtime, self.source, self._cancelled = settings, runtime, source, cancelled
        self._changes = 0
        self.pixels = _8K
        """In each frame. It is a guess until the video is indexed."""
        folder = settings.index_cache
        self.request = OpenRequest(
            token=next(_tokens),
            source_key=source.key,
            location=source.local or source.version(),
            has_latency=source.has_latency,
            expected=None,
            limits=settings.limits,
            cache_folder=None if runtime.stalled_caches.get(folder or "", 0) > time.monotonic() else folder,
            may_store_damage=not (source.is_copy or source.may_be_cut),
            audit=audit,
            will_decode=will_decode,
        )

    @property
    def is_from_copy(self) -> bool:
        """Whether any of what was read may have come from a caching layer, or from a reply that was cut off."""
        return not self.request.may_store_damage

    def pin(self, opened: FileIdentity | None) -> None:
        """Hold later requests to the file that was opened, whichever worker serves them."""
        if opened is not None and self.request.expected is None:
            self.request = replace(self.request, expected=opened)

    def start_again(self, change: SourceChanged | None = None) -> None:
        """Read the source anew, and not from a copy. A source that keeps changing raises its error."""
        if change is not None:
            self._changes += 1
            if self._changes > _MOST_CHANGES:
                raise change
        elif self.source.may_be_cut:
            message = (
                "the reply states no length and holds no intact video, so it may be cut off (tried twice)"
            )
            raise StorageError(Reason.UNREACHABLE, message)
        self.source.start_afresh()
        location = self.source.local or self.source.version()
        self.request = replace(
            self.request,
            token=next(_tokens),
            location=location,
            expected=None,
            may_store_damage=not self.source.may_be_cut,
        )

    def attempt(
        self, worker: Worker, work: Callable[[Deadlines], T], *, on_cpu: bool, retry: bool = True
    ) -> T:
        """Retry storage faults, and with ``retry`` give a crash or a hang one more try in a new worker process.

        ``work`` must read ``request`` each time. On the CPU, WorkerLost is raised only if the file is the cause.
        """
        policy, name = self._settings.retry_policy, self.source.display_name
        own_losses = 0

        def pinned_work(deadlines: Deadlines) -> T:
            nonlocal own_losses
            if own_losses and self.request.expected is None:
                self.pin(self.source.identity())  # A worker that is lost can't say which file it had open.
            try:
                return work(deadlines)
            except WorkerInterrupted:
                raise
            except WorkerLost:
                own_losses += 1
                raise

        def once(stall: float) -> T:
            deadlines = Deadlines(policy.timeout, stall, self._cancelled)
            while True:
                try:
                    return worker.attempt(pinned_work, deadlines, name, retry=retry)
                except CacheStalled as error:
                    self._leave_cache(error)
                except StorageError:
                    worker.close_file()
                    raise
                except WorkerLost as error:
                    if on_cpu:
                        self._rule_out_machine(worker, error, own_losses, deadlines)
                    raise

        return policy.retry(name, once)

    def _leave_cache(self, error: CacheStalled) -> None:
        if (folder := self.request.cache_folder) is not None:
            emit("warning", "index_cache_stalled", folder=folder, message=error.message)
            self._runtime.stalled_caches[folder] = time.monotonic() + _CACHE_PAUSE
            self.request = replace(self.request, cache_folder=None)

    def _rule_out_machine(
        self, worker: Worker, error: WorkerLost, own_losses: int, deadlines: Deadlines
    ) -> None:
        """Raise MachineError unless the file lost both workers by itself, and a third is healthy."""
        if own_losses < 2:
            raise MachineError(error.reason, f"{error.message}; the cause may lie outside the file")
        try:
            patient = replace(deadlines, timeout=max(deadlines.timeout, 30))
            worker.call(HealthRequest(self.pixels), self.source.fetch_all, patient)
        except (BackendError, WorkerLost) as other:
            message = f"{error.message}, and a new worker fails without this file too: {other.message}"
            is_memory = other.reason is Reason.OUT_OF_MEMORY
            raise MachineError(other.reason if is_memory else error.reason, message) from None
