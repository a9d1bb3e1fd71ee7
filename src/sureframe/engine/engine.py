"""From a source and a request to frames in a NumPy array. The Decoder, the CLI and the jobs all use this."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sureframe.decode.plan import mended, moved
from sureframe.engine import cpus
from sureframe.engine.breaker import ENVIRONMENT, Attempt, Health
from sureframe.engine.open_video import Circumstances, Court, Rejected, Trial, no_backend
from sureframe.engine.pool import Crew
from sureframe.engine.settings import Settings
from sureframe.errors import StorageError, SureframeError, VideoError
from sureframe.events import emit
from sureframe.info import VideoInfo
from sureframe.picture.convert import Pixels
from sureframe.quarantine.ledger import Quarantine
from sureframe.quarantine.recorder import Clerk
from sureframe.sampling.request import Order, choose
from sureframe.sampling.slots import Draw, Slots, Unfit
from sureframe.sampling.timeline import Bools, Ints
from sureframe.storage.sources import SourceLike, resolve

Allocate = Callable[[tuple[int, ...]], Pixels]
"""Returns a contiguous array of that shape, for a sample's pixels."""

USUAL = Circumstances()


@dataclass(frozen=True, eq=False)
class Sample:
    pixels: Pixels
    """In the memory layout of the settings' form."""
    indices: Ints
    timestamps: NDArray[np.float64]
    mask: Bools
    info: VideoInfo
    backend: str
    attempts: tuple[Attempt, ...]
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, trial: Trial, pixels: Pixels, slots: Slots) -> Sample:
        index, backend = trial.index, trial.backend or ""
        times = index.timeline.seconds(slots.indices)
        return cls(
            pixels, slots.indices, times, slots.mask, index.info, backend, trial.attempts, trial.warnings
        )


def fails_one_sample(error: BaseException) -> bool:
    """Whether a batch goes on after this error. The caller's mistakes and a broken environment stop it."""
    return isinstance(error, SureframeError) and error.reason not in ENVIRONMENT


class Engine:
    """Safe across threads and forks. Engines may share a crew, a ledger and what is known of backends."""

    def __init__(
        self,
        settings: Settings,
        crew: Crew | None = None,
        health: Health | None = None,
        ledger: Quarantine | None = None,
    ) -> None:
        self.settings = settings
        self.court = Court(settings, crew or Crew(), health or Health())
        self.ledger = ledger or Quarantine(settings.quarantine)

    @property
    def workers(self) -> int:
        return self.settings.workers or cpus.fair_share()

    def require_backend(self) -> None:
        attempts = [self.court.health.why_off(backend) for backend in self.settings.backends]
        if all(attempts):
            raise no_backend([attempt for attempt in attempts if attempt])

    def probe(self, source: SourceLike) -> VideoInfo:
        with self.trial(source) as trial:
            return trial.index.info

    def sample(
        self,
        source: SourceLike,
        order: Order,
        circumstances: Circumstances = USUAL,
        allocate: Allocate | None = None,
    ) -> Sample:
        self.require_backend()
        with self.trial(source, replace(circumstances, will_decode=True)) as trial:
            return self.draw(trial, order, allocate)

    def attempt(
        self, source: SourceLike, order: Order, circumstances: Circumstances, allocate: Allocate | None = None
    ) -> Sample | SureframeError:
        """As ``sample``, but an error that concerns this sample alone is returned."""
        try:
            return self.sample(source, order, circumstances, allocate)
        except SureframeError as error:
            if not fails_one_sample(error):
                raise
            # Its traceback would keep the whole batch's memory alive.
            return type(error)(error.reason, error.message, error.source)

    def draw(self, trial: Trial, order: Order, allocate: Allocate | None = None) -> Sample:
        settings, form = self.settings, self.settings.form
        if order.entropy is None:
            order = replace(order, entropy=secrets.randbits(63))
        while True:
            index, info = trial.index, trial.index.info
            draw = Draw(index.timeline, settings.short, cut_off=info.truncated, most_slots=self.room(info))
            slots = mended(index, moved(index, choose(order, info, draw), settings.tolerance))
            shape = form.shape(slots.indices.shape, form.look.output(info))
            pixels = np.empty(shape, np.uint8) if allocate is None else allocate(shape)
            if trial.paint(slots.indices, pixels):
                return Sample.of(trial, pixels, slots)

    def room(self, info: VideoInfo) -> int:
        """How many of the video's frames one result may hold."""
        settings, look = self.settings, self.settings.form.look
        # A sliver of a video becomes huge when its short side is scaled up, however small the crop.
        if math.prod(look.box(info)) > max(settings.opening.max_pixels, 1 << 26):
            return 0
        return settings.max_output_bytes // (3 * math.prod(look.output(info)) * settings.item_size)

    @contextmanager
    def trial(
        self, source: SourceLike, circumstances: Circumstances = USUAL, *, queue: bool = True
    ) -> Iterator[Trial]:
        """Open a video. What becomes of it is logged, counted and written to the ledger."""
        settings = self.settings
        found = resolve(source, settings.patience, settings.storage_options)
        clerk, tried = Clerk(self.ledger, found, settings.terms), False
        try:
            clerk.consult(retrial=circumstances.retrial)
            tried = True
            with self.court.crew.seat(isolate=settings.isolate, limit=self.workers, queue=queue) as seat:
                trial = Trial(self.court, seat, found, circumstances, clerk.refused_by)
                yield trial
        except GeneratorExit:  # The caller left a stream of windows early.
            self._account(trial, clerk, found.name)
            raise
        except SureframeError as error:
            if error.source not in (None, found.name):
                raise  # The caller's sampler met it on another video.
            self.court.tally.failed(error.reason)
            if isinstance(error, StorageError):
                clerk.unreachable(error)
            elif tried and isinstance(error, VideoError) and not isinstance(error, Unfit):
                clerk.quarantine(error, salvageable=isinstance(error, Rejected))
            elif tried and fails_one_sample(error):
                emit(
                    "warning",
                    "sample_failed",
                    source=found.name,
                    reason=str(error.reason),
                    message=error.message,
                )
            public = VideoError if isinstance(error, VideoError) else type(error)
            raise public(error.reason, error.message, found.name) from error.__cause__
        self._account(trial, clerk, found.name)

    def _account(self, trial: Trial, clerk: Clerk, name: str) -> None:
        failures = trial.failures_on_sound_file
        for attempt in failures:
            self.court.health.failed_on_sound_file(attempt)
        clerk.usable(
            trial.index, tuple(attempt.backend for attempt in failures), decoded=trial.backend is not None
        )
        if trial.backend is None:
            return
        self.court.tally.sampled(trial.backend, trial.attempts, trial.index.info.damage)
        for attempt in trial.attempts:
            if attempt.reason not in ENVIRONMENT:  # Those were announced once, when the backend went off.
                fields = {
                    "backend": attempt.backend,
                    "reason": str(attempt.reason),
                    "message": attempt.message,
                }
                emit("info", "fallback", source=name, **fields, used=trial.backend)

    def close(self) -> None:
        self.court.crew.close()
