"""Logs, counts and records what became of a read."""

from __future__ import annotations

from sureframe.errors import Reason, SureframeError, UnsatisfiableRequest, VideoError
from sureframe.events import emit
from sureframe.faults import Owner, backend_fault, fails_one_sample, fault_of
from sureframe.reading.stats import FROM_CACHE, StatsRecorder
from sureframe.reading.video_read import Rejected, VideoRead


def record_success(read: VideoRead, stats: StatsRecorder) -> None:
    if read.is_from_cache:
        stats.sampled(FROM_CACHE, (), None)
        return
    if read.summary is None:
        return
    read.recorder.usable(
        read.summary, read.pinned.opened, read.refused_by(), decoded=read.backend is not None
    )
    if read.backend is None:
        return
    stats.sampled(read.backend, read.attempts, read.summary.info.damage)
    for attempt in read.attempts:
        # A backend that is off was announced once, and a busy one is routine.
        if attempt.reason is not Reason.BUSY and not backend_fault(attempt.reason).disables_backend:
            fields = {"backend": attempt.backend, "reason": str(attempt.reason), "message": attempt.message}
            emit("info", "fallback", source=read.name, **fields, used=read.backend)


def record_failure(read: VideoRead, error: SureframeError, stats: StatsRecorder) -> SureframeError:
    """Returns the error as the user is to see it."""
    if error.source not in (None, read.name):
        return error  # The user's function met this error on another video.
    if error.reason is Reason.CANCELLED:
        return error  # It says nothing of this video.
    stats.failed(error.reason)
    owner = fault_of(error).owner
    if owner is Owner.STORAGE:
        read.recorder.unreachable(error)
    elif owner is Owner.FILE and not read.is_skipped:
        read.recorder.quarantine(error, read.pinned.opened, salvageable=isinstance(error, Rejected))
    elif fails_one_sample(error) and not read.is_skipped:
        emit("warning", "sample_failed", source=read.name, reason=str(error.reason), message=error.message)

    public: SureframeError
    if owner is Owner.FILE or isinstance(error, UnsatisfiableRequest):
        public = VideoError(error.reason, error.message, read.name)
    else:
        public = type(error)(error.reason, error.message, read.name)
    if isinstance(public, VideoError):
        public.quarantined_at = getattr(error, "quarantined_at", None)
    public.__cause__ = error.__cause__
    return public
