"""One file's row in a scan."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from sureframe.backends.dali import Dali
from sureframe.backends.nvdec import Nvdec
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions
from sureframe.engine.settings import Settings
from sureframe.errors import BackendError, StorageError, SureframeError
from sureframe.faults import fails_one_sample
from sureframe.index.frame_index import FrameIndex
from sureframe.info import VideoInfo
from sureframe.jobs.store import Record
from sureframe.quarantine.entry import DECODER
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.uniform import Uniform
from sureframe.storage.sources import resolve

Depth = Literal["index", "sample", "full"]
DEPTHS: tuple[Depth, ...] = ("index", "sample", "full")
STATUSES = ("ok", "degraded", "quarantined", "unreachable")
INFO_FIELDS = [
    "codec",
    "profile",
    "pixel_format",
    "container",
    "width",
    "height",
    "fps",
    "duration",
    "num_frames",
    "header_num_frames",
    "longest_gop",
    "variable_rate",
    "rotation",
    "pixel_aspect",
    "color_matrix",
    "full_range",
    "hdr",
    "has_audio",
    "damaged_frames",
    "numbering",
]
_SAMPLED = SampleRequest(Uniform(8))


def failure(error: SureframeError) -> Record:
    """The verdict for an error that concerns one file. Any other error is raised again."""
    if not fails_one_sample(error):
        raise error
    status = "unreachable" if isinstance(error, StorageError) else "quarantined"
    return {"status": status, "reason": str(error.reason), "message": error.message}


def success(info: VideoInfo, message: str) -> Record:
    return {"status": "degraded" if info.damage else "ok", "reason": info.damage, "message": message}


def version_of(source: str, settings: Settings) -> Record:
    """Empty if storage fails: the trial that follows retries, and reports it."""
    try:
        return dict(
            vars(
                resolve(source, replace(settings.retry_policy, retries=0), settings.storage_options).version()
            )
        )
    except StorageError:
        return {}


def examine(depth: Depth, engine: Engine, item: Record, call_options: CallOptions) -> Record:
    """The file's row. If the item's ``previous`` row still holds, that is returned, marked ``unchanged``."""
    settings, previous = engine.settings, item["previous"]
    row: Record = {"source": item["name"], "depth": depth, "decoder": DECODER, "terms": vars(settings.terms)}
    # Taken first: if the file changes during its trial, the next scan looks again.
    row |= version_of(item["source"], settings)
    if previous is not None and _holds(previous, row, engine):
        return {**previous, "unchanged": True}
    try:
        with engine.video(item["source"], replace(call_options, audit=depth == "full")) as video:
            if depth != "index":
                engine.draw(video, _SAMPLED)
    except SureframeError as error:
        return row | failure(error)
    index = video.index
    row |= {name: getattr(index.info, name) for name in INFO_FIELDS} | _nvdec(index)
    entry = engine.ledger.latest(item["name"])
    if not index.damage and entry is not None and entry.status == "degraded":  # A deeper look found it.
        return row | {"status": "degraded", "reason": str(entry.reason), "message": entry.message}
    return row | success(index.info, index.damage)


def _holds(previous: Record, row: Record, engine: Engine) -> bool:
    entry = engine.ledger.latest(row["source"])
    # A quarantined file that was released, or has since decoded, is looked at again. So is the reverse.
    agrees = (entry is not None and entry.status == "quarantined") == (previous["status"] == "quarantined")
    return (
        agrees
        and previous["status"] in ("ok", "degraded", "quarantined")
        and "size" in row
        and all(previous.get(name) == row[name] for name in ("size", "mtime", "ctime", "decoder", "terms"))
        and (
            DEPTHS.index(previous["depth"]) >= DEPTHS.index(row["depth"])
            or previous["status"] == "quarantined"
        )
    )


def _nvdec(index: FrameIndex) -> Record:
    """Whether either GPU backend would try it. This needs no GPU, and proves nothing about one."""
    for backend in (Dali(on_gpu=True), Nvdec()):
        try:
            backend.check(index, ())
            return {"nvdec": True}
        except BackendError as error:
            reason = str(error.reason)
    return {"nvdec": False, "nvdec_reason": reason}
