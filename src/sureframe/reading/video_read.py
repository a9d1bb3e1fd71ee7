"""One source as the caller reads it: what to ask of a worker next, and what follows from each answer or loss.

Everything that is tried again is decided here. ``read_loop.py`` sends the steps.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from sureframe.errors import (
    BackendError,
    Reason,
    SourceChanged,
    StorageError,
    SureframeError,
    VideoError,
)
from sureframe.faults import backend_fault
from sureframe.ledger.recorder import LedgerRecorder
from sureframe.media.audio.options import AudioSpan
from sureframe.media.decode.local_damage import MOST_PLACES
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.index.summary import IndexSummary
from sureframe.media.picture.output import OutputSpec
from sureframe.reading.assembly import Assembler
from sureframe.reading.context import ReadContext
from sureframe.reading.lost_workers import machines_fault
from sureframe.reading.pinned_source import PinnedSource
from sureframe.reading.sample import Sample
from sureframe.reading.user_functions import functions_of, require_built_in, with_choice
from sureframe.routing.breaker import Attempt
from sureframe.routing.fallback import Fallback
from sureframe.routing.router import Choice
from sureframe.runtime.connection import CacheStalled, Deadlines, Endpoint
from sureframe.runtime.process import WorkerInterrupted, WorkerLost
from sureframe.runtime.workers import Worker
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.slots import Sampler
from sureframe.storage.base import Source
from sureframe.storage.heartbeat import Stage
from sureframe.worker.protocol.frame_buffer import FrameBuffer, NewArray
from sureframe.worker.protocol.messages import (
    Answer,
    Apply,
    Finished,
    Frames,
    NeedsBackend,
    NeedsChoice,
    Plan,
    Reindexed,
    Selection,
    Step,
    WindowBlock,
)

_MOST_REINDEXES = 3 + MOST_PLACES
_NEW_ARRAY = NewArray()

Task = SampleRequest | Plan | Apply | None


class Rejected(VideoError):
    """A damaged file, under ``on_damage="reject"``."""


class VideoRead:
    """Call ``open``, and then ``begin`` for each task. With ``is_single``, there is one task, which is for frames."""

    # These start anew with each task.
    is_done = False
    has_failed = False
    result: Any = None
    """A Sample, a function's value or an exception. A Plan gives None if the index changed under it."""
    choice: Choice | None = None
    """The backend that is to decode. It stays until the backend has answered, or has had its second try."""
    is_alone = False
    """It has been in a request that was lost, so it shares no other."""
    question: NeedsChoice | None = None
    window_block: WindowBlock | None = None
    _request: SampleRequest | None = None
    _selection: Selection | None = None
    _plan: Plan | None = None
    _apply: Apply | None = None
    _audio: AudioSpan | None = None
    _audio_fault = ""
    _is_routed = False
    """The worker is not to decode until the router has chosen a backend."""
    _storage_tries = 1
    _losses: defaultdict[Stage, list[WorkerLost]] | None = None

    # These hold for the source.
    index: FrameIndex | None = None
    """The caller has the index only if it asked for it, or had to choose a backend."""
    summary: IndexSummary | None = None
    backend: str | None = None
    attempts: tuple[Attempt, ...] = ()
    is_from_cache = False
    is_skipped = True
    """The ledger's verdict kept the source from being opened."""
    _fallback: Fallback | None = None
    _reindexes = 0

    def __init__(self, context: ReadContext, source: Source, *, is_single: bool) -> None:
        self._context = context
        self.source = source
        self.name = source.display_name
        self.recorder = LedgerRecorder(context.ledger, source, context.terms)
        self._is_single = is_single
        self.home = context.runtime.recent_reads.home_of(source.key) if is_single else None
        """The worker that served the file's latest read, if that was a small one."""
        self._held = context.call.held
        self.pinned = PinnedSource(source, self._held)
        self._assembler = Assembler(self.name)
        self._onward = None
        if self._held is not None:
            self.index = self._held.index
            self._onward = self._held.onward

    def open(self) -> None:
        """Raise VideoError if the source is quarantined, and otherwise find where its bytes are."""
        self.recorder.check(ignore_quarantine=self._context.call.ignore_quarantine)
        self.is_skipped = False
        self.pinned.locate()

    def begin(
        self, task: Task, buffer: FrameBuffer = _NEW_ARRAY, window_block: WindowBlock | None = None
    ) -> None:
        """With no task, the video is only indexed."""
        self.endpoint = Endpoint(self.source.fetch_all, buffer)
        self.window_block = window_block
        if not self._is_single:
            self._forget_task()
        if isinstance(task, SampleRequest):
            self._request = task
            sampler = task.sampler if isinstance(task.sampler, Sampler) else None
            require_built_in(sampler)
            entropy = self._context.fresh_entropy() if task.entropy is None else task.entropy
            self._selection = Selection(sampler, task.salt, entropy, task.segment, None)
        elif isinstance(task, Plan):
            self._set_plan(task)
        else:
            self._apply = task

    def end(self, result: object) -> None:
        self.is_done = True
        self.result = result

    def fail(self, error: Exception) -> None:
        self.end(error)
        self.has_failed = True

    def take_result(self) -> Any:
        result = self.result
        self.result = None
        return result

    @property
    def needs_users_turn(self) -> bool:
        return self._request is not None and self._request.is_prefetched

    @property
    def is_second_try(self) -> bool:
        return self._losses is not None

    def refused_by(self) -> tuple[str, ...]:
        """Call this once the read has ended well. Returns the backends that the file should skip from now on."""
        if self._fallback is None or self.backend is None or self.index is None or self.index.counted:
            return ()
        return self._fallback.report_intact_file(self.index)

    # The next step.

    def call_functions(self) -> None:
        assert self._request is not None and self._selection is not None
        assert self.question is not None and self.summary is not None
        question = self.question
        self.question = None
        settings = self._context.settings
        self._selection = with_choice(settings, self._request, self._selection, self.summary.info, question)

    def goes_straight_to_cpu(self) -> bool:
        """Whether pyav can be chosen before the file is opened, so that one step does the whole read."""
        if self._is_routed or (self._selection is None and self._plan is None):
            return False
        straight = self._context.router.straight_to_cpu
        if straight is None:
            return False
        if self._onward is not None:
            return True
        return straight.takes_unknown_files or (self.home is not None and self.pinned.is_local)

    def choose_backend(self) -> Choice | None:
        """None if the next step is not to decode. Raises if no backend is left."""
        if self.choice is not None:
            return self.choice
        router = self._context.router
        if self.goes_straight_to_cpu():
            assert router.straight_to_cpu is not None
            self.choice = router.straight_to_cpu
            return self.choice
        lacks_audio = self._audio is None and self._context.options.audio is not None
        if self._plan is None or lacks_audio:
            return None
        assert self.index is not None
        frames = self._plan.indices.ravel().tolist()
        able = self._backends.able(self.index, frames)
        if not able:
            raise self._backends.error()
        self.choice = router.choose(able, self.index, frames)
        return self.choice

    def has_device(self, output: OutputSpec, frames: list[int]) -> bool:
        """Whether an accelerated backend would take those frames."""
        assert self.index is not None
        self._backends.start_request(output)
        able = self._backends.able(self.index, frames)
        return any(backend.accelerated for backend in able)

    def step(self) -> Step:
        is_on_device = self.choice is not None and self.choice.backend.accelerated
        return Step(
            self.pinned.opening,
            self.pinned.opened,
            self._plan or self._selection or self._apply,
            self.index,
            not self._is_single and self.index is None,
            self._audio,
            self._audio_fault,
            self._context.settings.frame_cache is not None and self._may_use_frame_cache(),
            self.home is not None and not self.is_alone,
            self._is_single or is_on_device,
            self._onward,
        )

    def deadlines(self, worker: Worker) -> Deadlines:
        policy = self._context.settings.retry_policy
        stall = policy.timeout_for(self._storage_tries)
        is_alone = self.is_second_try or not worker.shares_process
        return Deadlines(policy.timeout, stall, self._context.call.cancelled, is_alone)

    # What follows from it.

    def accept(self, answer: Answer, worker: Worker) -> None:
        """Raises what ends the read."""
        outcome = answer.outcome
        self.pinned.pin(answer.opened)
        if answer.cache_fault is not None:
            self._context.frame_cache_failed(answer.cache_fault)
        if self.pinned.is_from_copy and not isinstance(outcome, StorageError):
            is_damaged = answer.summary is not None and answer.summary.damage
            if is_damaged or (isinstance(outcome, VideoError) and answer.stage is Stage.INDEX):
                self._start_again()
                return
        if answer.index is not None:
            self.index = answer.index
        if isinstance(outcome, Reindexed):
            self._note_reindex(outcome, answer)
        if answer.summary is not None and not isinstance(outcome, StorageError):
            self._note_summary(answer.summary)
        if isinstance(outcome, Exception):
            self._prepare_next_try(outcome, answer.stage, worker)
            return

        self._storage_tries = 1
        self._losses = None
        if self._is_single and isinstance(outcome, Frames | NeedsBackend) and not self._was_on_device:
            self._context.runtime.recent_reads.note_home(self.source.key, worker if answer.is_small else None)
        if isinstance(outcome, Frames):
            self.end(self._sample(outcome))
        elif isinstance(outcome, Finished):
            self.end(outcome.value)
        elif isinstance(outcome, NeedsChoice):
            self.question = outcome
        elif isinstance(outcome, NeedsBackend):
            self._set_plan(outcome.plan)
            self._audio = outcome.audio
            self._is_routed = True
        self.choice = None

    def _prepare_next_try(self, error: Exception, stage: Stage, worker: Worker) -> None:
        """Raises if there is to be none."""
        if isinstance(error, CacheStalled):
            self._context.index_cache_stalled(error)
        elif isinstance(error, SourceChanged):
            # A stream's windows so far, a reader's frames, and what a job has made, came from the other version.
            if self.window_block is not None or self._held is not None or self._apply is not None:
                raise error
            self._start_again(error)
        elif isinstance(error, StorageError):
            worker.close_file()
            self._context.settings.retry_policy.wait_after(error, self._storage_tries, self.name)
            self._storage_tries += 1
        elif isinstance(error, WorkerLost):
            self._worker_lost(error, stage, worker)
        elif isinstance(error, BackendError):
            self._give_up_stage(error, stage, worker)
        elif isinstance(error, IndexError) and self._has_fixed_sampler_in_dataset:
            # One short video must not end a dataset's epoch. But a function saw the video, so its mistake is its own.
            raise SureframeError(Reason.OUT_OF_RANGE, str(error))
        else:
            raise error

    def _worker_lost(self, error: WorkerLost, stage: Stage, worker: Worker) -> None:
        """A crash or a hang gets one more try, alone in a new process."""
        self.is_alone = True
        if self._is_routed_decode:
            stage = Stage.FRAMES
        if self._losses is None:
            self._losses = defaultdict(list)
        losses = self._losses[stage]
        losses.append(error)
        if len(losses) == 1:
            worker.report_loss(error, self.name)
            if self._deserves_second_try():
                if not isinstance(error, WorkerInterrupted):
                    self.pinned.pin_present_file()
                return
        cause: SureframeError = error
        if not self._was_on_device:
            cause = machines_fault(losses, self.summary, worker, self.deadlines(worker)) or error
        if cause is error and self.pinned.is_from_copy and self.summary is None:
            self._start_again()
        else:
            self._give_up_stage(cause, stage, worker)

    def _deserves_second_try(self) -> bool:
        """A read that has another backend to turn to doesn't wait for a lost device to start again.

        But a file that has failed there before is tried alone, to learn whether it is the cause.
        """
        choice = self.choice
        if choice is None or not choice.needs_ready_session:
            return True
        return self._context.router.breaker.is_suspect(choice.backend.name, self.source.key)

    def _give_up_stage(self, error: SureframeError, stage: Stage, worker: Worker) -> None:
        """Go on without the audio, or with the next backend. Nothing can go on without an index."""
        choice = self.choice
        self._losses = None
        if stage is Stage.AUDIO:
            self._audio_fault = error.message
            return
        if choice is None or not (stage is Stage.FRAMES or self._is_routed_decode):
            raise error
        if not self._is_routed_decode and backend_fault(error.reason).ends_worker:
            worker.restart()
        self._backends.failed(choice.backend.name, error)
        self._context.router.free_memory_after(worker, error, self._context.call.cancelled)
        self.choice = None
        self._is_routed = True

    def _start_again(self, change: SourceChanged | None = None) -> None:
        """Read the source anew, and not from a copy. A source that keeps changing raises its error."""
        self.pinned.locate_afresh(change)
        self.index = None
        self.summary = None
        # What went wrong with the other bytes says nothing of these.
        self._losses = None
        self._fallback = None
        self._audio_fault = ""
        self._is_routed = False
        self._choose_again()

    def _note_reindex(self, outcome: Reindexed, answer: Answer) -> None:
        self._reindexes += 1
        if self._reindexes > _MOST_REINDEXES:
            raise VideoError(Reason.DAMAGED, "the file decodes differently each time")
        if outcome.earlier_count is not None:
            assert answer.summary is not None
            self._assembler.warn(
                "renumbered",
                f"decoding showed that the quick index numbered the frames wrongly ({outcome.earlier_count} "
                f"then, {answer.summary.info.num_frames} now), so earlier samples of this file may be off",
            )
        self._choose_again()

    def _choose_again(self) -> None:
        """The index has changed, so what was chosen from the old one no longer holds."""
        if self._selection is not None:
            self._selection = self._selection._replace(choice=None)
        elif self._plan is not None:
            self.end(None)
        self._plan = None
        self._audio = None
        self.choice = None

    def _note_summary(self, summary: IndexSummary) -> None:
        self.summary = summary
        self._assembler.warn("wrong_colours", summary.colour_warning)
        if self._context.settings.on_damage == "reject" and summary.info.damage is not None:
            raise Rejected(summary.info.damage, f"{summary.damage} (on_damage='reject')")

    def _sample(self, frames: Frames) -> Sample:
        choice = self.choice
        assert self.summary is not None
        self.is_from_cache = frames.cached_backend is not None
        if frames.cached_backend is not None:
            self.backend = frames.cached_backend
            self.attempts = ()
        else:
            assert choice is not None
            self.backend = choice.backend.name
            if self._is_routed_decode:
                self.attempts = self._backends.attempts_before(self.backend, choice.busy)
            else:
                self.attempts = tuple(choice.busy.values())
        sample = self._assembler.sample(frames, self.summary, self.backend, self.attempts)
        if self._held is not None:
            sample.index = self.index
        return sample

    # Helpers.

    @property
    def _backends(self) -> Fallback:
        if self._fallback is None:
            context = self._context
            refused_by = self.recorder.refused_by
            self._fallback = Fallback(context.settings, context.router.breaker, self.source.key, refused_by)
        return self._fallback

    @property
    def _is_routed_decode(self) -> bool:
        return self.choice is not None and self.choice is not self._context.router.straight_to_cpu

    @property
    def _was_on_device(self) -> bool:
        return self.choice is not None and self.choice.backend.accelerated

    @property
    def _has_fixed_sampler_in_dataset(self) -> bool:
        request = self._request
        return request is not None and request.row is not None and isinstance(request.sampler, Sampler)

    def _set_plan(self, plan: Plan) -> None:
        self._plan = plan
        self._backends.start_request(plan.output)

    def _forget_task(self) -> None:
        self.is_done = False
        self.has_failed = False
        self.is_alone = False
        self.choice = None
        self._request = None
        self._selection = None
        self._plan = None
        self._apply = None
        self._audio = None
        self._audio_fault = ""
        self._is_routed = self._fallback is not None and self._fallback.has_failures
        self._storage_tries = 1
        self._losses = None

    def _may_use_frame_cache(self) -> bool:
        if (
            self._request is None
            or not self._is_single
            or self._assembler.warnings
            or not self.source.is_stable
        ):
            return False
        if any(
            function.takes_rng for function in functions_of(self._context.settings, self._request.sampler)
        ):
            return False
        return not self.recorder.has_verdict
