"""One file's part in ``prepare``: encode it under a hidden name, check it, and rename it into place."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import replace

from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions
from sureframe.errors import BackendError, Reason, SureframeError
from sureframe.jobs.encoding import EncodeOptions, encode
from sureframe.jobs.examining import failure, success, version_of
from sureframe.jobs.store import Record
from sureframe.picture.geometry import Size


def convert(
    encoding: EncodeOptions, out: str, engine: Engine, item: Record, call_options: CallOptions
) -> Record:
    """The file's record. If the item's ``previous`` one still holds, that is returned, marked ``unchanged``."""
    settings, previous = engine.settings, item["previous"]
    target = os.path.join(out, item["output"])
    folder = os.path.dirname(target)
    # The name is the same in each run, so what a killed run left is overwritten.
    draft = os.path.join(folder, f".{os.path.basename(target)[-200:]}.part")
    terms = [str(value) for value in (*vars(encoding).values(), settings.limits.stream, settings.on_damage)]
    record: Record = {"source": item["name"], "output": item["output"], "recipe": terms}
    os.makedirs(folder, exist_ok=True)
    record |= version_of(item["source"], settings)
    if previous is not None and "size" in record and _holds(previous, record, target):
        return {**previous, "unchanged": True}
    try:
        for audit in (False, True):
            with engine.video(item["source"], replace(call_options, audit=audit)) as video:
                index = video.index
                frames = encoding.frames(index, settings.limits.max_frames)
                written = video.apply(functools.partial(encode, encoding, frames, draft))
            if isinstance(written, OSError):
                raise written
            if written:
                break
        else:
            raise BackendError(Reason.DECODE_FAILED, "it decodes differently when read by seeking")
        _check(engine, draft, len(frames), encoding.output_size(index.info), call_options)
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
    except SureframeError as error:
        return record | failure(error)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    return record | success(index.info, index.damage) | {"output_size": os.path.getsize(target)}


def _holds(previous: Record, record: Record, target: str) -> bool:
    is_whole = os.path.isfile(target) and os.path.getsize(target) == previous.get("output_size")
    return is_whole and all(previous.get(name) == value for name, value in record.items())


def _check(engine: Engine, draft: str, frames: int, size: Size, call_options: CallOptions) -> None:
    """Decode the whole output. A fault in it is never the source's, so it has a ledger of its own."""
    limits = replace(engine.settings.limits, stream=None, max_pixels=size[0] * size[1])
    settings = replace(engine.settings, limits=limits, quarantine=None, index_cache=None)
    try:
        with Engine(settings, engine.court.pool).video(draft, replace(call_options, audit=True)) as video:
            info = video.index.info
    except SureframeError as error:
        raise BackendError(
            Reason.DECODE_FAILED, f"the re-encoded file can't be read: {error.message}"
        ) from error
    if (info.num_frames, info.height, info.width) != (frames, *size) or info.damage or info.variable_rate:
        raise BackendError(Reason.DECODE_FAILED, "the re-encoded file is not what was written")
