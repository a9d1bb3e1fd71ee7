"""Examines one file for a scan, and makes its row."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from sureframe.backends.dali import Dali
from sureframe.backends.nvdec import Nvdec
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions
from sureframe.engine.scheduler import Stages
from sureframe.engine.settings import Settings
from sureframe.errors import BackendError, StorageError, SureframeError
from sureframe.index.frame_index import FrameIndex
from sureframe.jobs.outcomes import FAILED, failure, success
from sureframe.jobs.running import JobItem, JobOutput
from sureframe.jobs.store import Record
from sureframe.quarantine.entry import DECODER
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.uniform import Uniform
from sureframe.storage.sources import SourceLike, resolve

Depth = Literal["index", "sample", "full"]
DEPTHS: tuple[Depth, ...] = ("index", "sample", "full")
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


def version_of(source: SourceLike, settings: Settings) -> Record:
    """The source's size and times. It is empty if storage fails, which opening the video then retries and reports."""
    found = resolve(source, replace(settings.retry_policy, retries=0), settings.storage_options)
    try:
        return dict(vars(found.version()))
    except StorageError:
        return {}


def examine(depth: Depth, engine: Engine, item: JobItem, options: CallOptions) -> Stages[JobOutput]:
    settings = engine.settings
    row: Record = {"source": item.key, "depth": depth, "decoder": DECODER, "terms": vars(settings.terms)}
    # The version is taken first, so that the next scan looks again at a file that changes meanwhile.
    row |= version_of(item.source, settings)
    if item.previous is not None and _still_holds(item.previous, row, engine):
        return JobOutput(item.previous, unchanged=True)
    try:
        with engine.open(item.source, replace(options, audit=depth == "full")) as video:
            yield from video.build_index()
            if depth != "index":
                yield from engine.sample_from(video, _SAMPLED)
    except SureframeError as error:
        verdict, entry = failure(error), engine.ledger.latest(item.key)
        if verdict["status"] == "quarantined" and (entry is None or entry.status != "quarantined"):
            verdict["status"] = FAILED  # The request was at fault, or the file changed meanwhile.
        return JobOutput({**row, **verdict})
    index, entry = video.index, engine.ledger.latest(item.key)
    verdict = success(index.info, index.damage)
    if not index.damage and entry is not None and entry.status == "degraded":  # A deeper scan found damage.
        verdict = {"status": "degraded", "reason": str(entry.reason), "message": entry.message}
    return JobOutput(
        {**row, **{name: getattr(index.info, name) for name in INFO_FIELDS}, **_nvdec(index), **verdict}
    )


def _still_holds(previous: Record, row: Record, engine: Engine) -> bool:
    entry = engine.ledger.latest(row["source"])
    # A quarantined file that was released, or has since decoded, is examined again. So is one newly quarantined.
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
    """Whether either GPU backend would try the video. This needs no GPU, and proves nothing about one."""
    for backend in (Dali("dali"), Nvdec()):
        try:
            backend.check(index, ())
            return {"nvdec": True}
        except BackendError as error:
            reason = str(error.reason)
    return {"nvdec": False, "nvdec_reason": reason}
