"""Makes one output of ``prepare``: encodes it under a hidden name, checks it, and renames it into place."""

from __future__ import annotations

import errno
import functools
import os
from dataclasses import dataclass, replace

from sureframe.audit.outcomes import FAILED, success
from sureframe.audit.prepare.encoding import EncodeOptions, Written, encode
from sureframe.audit.prepare.output_record import OutputRecord
from sureframe.audit.prepare.parts import Part
from sureframe.audit.prepare.recipes import Recipe
from sureframe.audit.runner import JobItem, JobOutput, verdict_on, version_of
from sureframe.errors import (
    BackendError,
    MachineError,
    Reason,
    SureframeError,
    UnforeseenError,
    UnsatisfiableRequest,
    VideoError,
)
from sureframe.media.index.frame_index import FrameIndex
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, VideoHandle
from sureframe.runtime.process import WorkerLost
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.timeline import Ints
from sureframe.storage.atomic import atomic_path
from sureframe.storage.sources import SourceLike

# These concern one output's name. Any other error, such as a full disk, would meet every file, and ends the job.
_BAD_NAME = (
    errno.ENAMETOOLONG,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.EINVAL,
    errno.EILSEQ,
    errno.ELOOP,
)


@dataclass(frozen=True)
class _Encoded:
    source_index: FrameIndex
    frames: int
    written: Written


def convert(
    recipe: Recipe, out: str, engine: Engine, item: JobItem[OutputRecord], options: CallOptions
) -> Stages[JobOutput[OutputRecord]]:
    target = os.path.join(out, item.output)
    limits = engine.settings.limits
    encoding = replace(recipe.encoding, span=item.span)
    record = OutputRecord(
        source=Part(item.key, item.span).name,
        status=FAILED,
        version=version_of(item.source, engine.settings),
        output=item.output,
        recipe=recipe.words,
        picture=recipe.picture,
        limits=[limits.max_pixels, limits.max_frames],
    )
    previous = item.previous
    try:
        if previous is not None and _is_in_place(previous, record, target):
            is_same = recipe.made(previous)
            if is_same and previous.limits == record.limits:
                return JobOutput(previous, unchanged=True)
            if is_same or recipe.may_equal_earlier_release(previous):
                # The source's index shows whether it is within these limits, and would give the same output.
                index = yield from engine.index(item.source, options)
                encoding.frames(index, limits.max_frames)
                if is_same or recipe.equals_earlier_release(index.info):
                    current = replace(previous, picture=record.picture, limits=record.limits)
                    return JobOutput(current, unchanged=True)
        with atomic_path(target, sole_writer=True) as temporary:
            encoded = yield from _encode(encoding, engine, item.source, temporary, options)
            yield from _check(engine, temporary, encoded, options)
            with open(temporary, "rb") as file:
                os.fsync(file.fileno())
    except SureframeError as error:
        return JobOutput(replace(record, **verdict_on(error, engine, item.key)))
    except OSError as error:
        if error.errno not in _BAD_NAME:
            raise
        message = f"its output can't be written at {item.output}: {error.strerror}"
        return JobOutput(replace(record, reason="unwritable", message=message))
    made = replace(
        record,
        **success(encoded.source_index.info, encoded.source_index.damage),
        output_size=os.path.getsize(target),
        sound_warning=encoded.written.sound_warning or None,
    )
    return JobOutput(made)


def _encode(
    encoding: EncodeOptions, engine: Engine, source: SourceLike, target: str, options: CallOptions
) -> Stages[_Encoded]:
    """On meeting damage, it audits and starts again."""
    for audit in (False, True):
        with engine.open(source, replace(options, audit=audit)) as video:
            index = yield from video.build_index()
            frames = encoding.frames(index, engine.settings.limits.max_frames)
            written = yield from _write(encoding, frames, target, video)
        if isinstance(written, OSError):
            raise written
        if written is not None:
            return _Encoded(index, len(frames), written)
    raise BackendError(Reason.DECODE_FAILED, "it decodes differently when read by seeking")


def _write(
    encoding: EncodeOptions, frames: Ints, target: str, video: VideoHandle
) -> Stages[Written | OSError | None]:
    """Nothing that is wrong with the sound costs the frames, or counts against the file."""
    try:
        return (yield from video.apply(functools.partial(encode, encoding, frames, target)))
    except UnsatisfiableRequest:
        raise
    except (WorkerLost, BackendError, VideoError) as error:
        is_machine = isinstance(error, MachineError) and not isinstance(error, UnforeseenError)
        if is_machine or not (encoding.audio and video.index.info.has_audio):
            raise
        warning = f"the sound can't be decoded, and is left out: {error.message}"
    written = yield from _write(replace(encoding, audio=None), frames, target, video)
    if isinstance(written, Written):
        return written._replace(sound_warning=warning)
    return written


def _is_in_place(previous: OutputRecord, now: OutputRecord, target: str) -> bool:
    """Whether the output that the record describes is still there, and was made from this version of the source."""
    if now.version is None or (previous.version, previous.output) != (now.version, now.output):
        return False
    return os.path.isfile(target) and os.path.getsize(target) == previous.output_size


def _check(engine: Engine, path: str, encoded: _Encoded, options: CallOptions) -> Stages[None]:
    """Decode the whole output. A fault in it is never the source's, so the job's ledger is not used."""
    height, width = encoded.written.size
    limits = replace(engine.settings.limits, stream=None, max_pixels=height * width)
    settings = replace(engine.settings, limits=limits, quarantine=None, index_cache=None)
    try:
        index = yield from Engine(settings, engine.runtime).index(path, replace(options, audit=True))
    except SureframeError as error:
        raise BackendError(
            Reason.DECODE_FAILED, f"the re-encoded file can't be read: {error.message}"
        ) from error
    info = index.geometry(square_pixels=False)
    is_as_written = (info.num_frames, info.height, info.width) == (encoded.frames, height, width)
    if not is_as_written or info.damage or info.variable_rate:
        raise BackendError(Reason.DECODE_FAILED, "the re-encoded file is not what was written")
