"""Converts one file for ``prepare``: encodes it under a hidden name, checks it, and renames it into place."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions, OpenVideo
from sureframe.engine.process import WorkerLost
from sureframe.engine.scheduler import Stages
from sureframe.errors import BackendError, MachineError, Reason, SureframeError, UnforeseenError, VideoError
from sureframe.index.frame_index import FrameIndex
from sureframe.jobs.encoding import EncodeOptions, Written, encode
from sureframe.jobs.examining import version_of
from sureframe.jobs.outcomes import failure, success
from sureframe.jobs.running import JobItem, JobOutput
from sureframe.jobs.store import Record
from sureframe.picture.geometry import Size
from sureframe.sampling.timeline import Ints
from sureframe.storage.atomic import atomic_path
from sureframe.storage.sources import SourceLike


def convert(
    encoding: EncodeOptions, out: str, engine: Engine, item: JobItem, options: CallOptions
) -> Stages[JobOutput]:
    settings, target = engine.settings, os.path.join(out, item.output)
    recipe = [str(value) for value in (*encoding.recipe, settings.limits.stream, settings.on_damage)]
    record: Record = {
        "source": item.key,
        "output": item.output,
        "recipe": recipe,
        **version_of(item.source, settings),
    }
    if item.previous is not None and "size" in record and _still_holds(item.previous, record, target):
        return JobOutput(item.previous, unchanged=True)
    try:
        with atomic_path(target, sole_writer=True) as temporary:
            index, frames, sound_warning = yield from _encode(
                encoding, engine, item.source, temporary, options
            )
            yield from _check(engine, temporary, frames, encoding.output_size(index.info), options)
            with open(temporary, "rb") as file:
                os.fsync(file.fileno())
    except SureframeError as error:
        return JobOutput({**record, **failure(error)})
    record |= {"sound_warning": sound_warning} if sound_warning else {}
    return JobOutput({**record, **success(index.info, index.damage), "output_size": os.path.getsize(target)})


def _encode(
    encoding: EncodeOptions, engine: Engine, source: SourceLike, target: str, options: CallOptions
) -> Stages[tuple[FrameIndex, int, str]]:
    """Returns the source's index, how many frames were written, and what is wrong with the sound.

    On meeting damage, it audits and starts again.
    """
    for audit in (False, True):
        with engine.open(source, replace(options, audit=audit)) as video:
            index = yield from video.build_index()
            frames = encoding.frames(index, engine.settings.limits.max_frames)
            written = yield from _write(encoding, frames, target, video)
        if isinstance(written, OSError):
            raise written
        if written is not None:
            return index, len(frames), written.sound_warning
    raise BackendError(Reason.DECODE_FAILED, "it decodes differently when read by seeking")


def _write(
    encoding: EncodeOptions, frames: Ints, target: str, video: OpenVideo
) -> Stages[Written | OSError | None]:
    """Nothing that is wrong with the sound costs the frames, or counts against the file."""
    try:
        return (yield from video.apply(functools.partial(encode, encoding, frames, target)))
    except (WorkerLost, BackendError, VideoError) as error:
        is_machine = isinstance(error, MachineError) and not isinstance(error, UnforeseenError)
        if is_machine or not (encoding.audio and video.index.info.has_audio):
            raise
        warning = f"the sound can't be decoded, and is left out: {error.message}"
    written = yield from _write(replace(encoding, audio=None), frames, target, video)
    return Written(warning) if isinstance(written, Written) else written


def _still_holds(previous: Record, record: Record, target: str) -> bool:
    is_whole = os.path.isfile(target) and os.path.getsize(target) == previous.get("output_size")
    return is_whole and all(previous.get(name) == value for name, value in record.items())


def _check(engine: Engine, path: str, frames: int, size: Size, options: CallOptions) -> Stages[None]:
    """Decode the whole output. A fault in it is never the source's, so the job's ledger is not used."""
    limits = replace(engine.settings.limits, stream=None, max_pixels=size[0] * size[1])
    settings = replace(engine.settings, limits=limits, quarantine=None, index_cache=None)
    try:
        info = (yield from Engine(settings, engine.runtime).index(path, replace(options, audit=True))).info
    except SureframeError as error:
        raise BackendError(
            Reason.DECODE_FAILED, f"the re-encoded file can't be read: {error.message}"
        ) from error
    if (info.num_frames, info.height, info.width) != (frames, *size) or info.damage or info.variable_rate:
        raise BackendError(Reason.DECODE_FAILED, "the re-encoded file is not what was written")
