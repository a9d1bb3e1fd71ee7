"""Examines one file for a scan, and makes its row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from sureframe.backends.dali import Dali
from sureframe.backends.nvdec import Nvdec
from sureframe.decode.video import Video
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions, OpenVideo
from sureframe.engine.scheduler import Stages
from sureframe.engine.settings import Settings
from sureframe.errors import BackendError, StorageError, SureframeError
from sureframe.index.frame_index import FrameIndex
from sureframe.jobs import blanks
from sureframe.jobs.digests import file_digests, stream_digests
from sureframe.jobs.outcomes import FAILED, Verdict, failure, success
from sureframe.jobs.recognising import hash_of
from sureframe.jobs.running import JobItem, JobOutput
from sureframe.jobs.store import Record
from sureframe.quarantine.entry import DECODER, same_rules
from sureframe.quarantine.ledger import Quarantine
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.timeline import Ints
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
# Hashing is held to a small share of a file's time, by comparing the bytes to hash with those that were decoded.
_SMALL_STREAM, _PACKETS_PER_DECODED_BYTE = 64 << 10, 4
_SMALL_FILE, _FILE_PER_DECODED_BYTE = 1 << 20, 10
_LOCAL_SPANS, _REMOTE_SPANS = 32, 4


def version_of(source: SourceLike, settings: Settings) -> Record:
    """The source's size and times. It is empty if storage fails, which opening the video then retries and reports."""
    found = resolve(source, replace(settings.retry_policy, retries=0), settings.storage_options)
    try:
        return dict(vars(found.version()))
    except StorageError:
        return {}


def verdict_on(error: SureframeError, engine: Engine, key: str) -> Verdict:
    """A file is called quarantined only if the ledger has it so."""
    verdict = failure(error)
    entry = engine.ledger.latest(key)
    was_skipped = getattr(error, "quarantined_at", None) is not None
    is_recorded = was_skipped or (entry is not None and entry.status == "quarantined")
    if verdict["status"] == "quarantined" and not is_recorded:
        verdict["status"] = FAILED  # The request was at fault, or the file changed meanwhile.
    return verdict


def examine(depth: Depth, engine: Engine, item: JobItem, options: CallOptions) -> Stages[JobOutput]:
    settings = engine.settings
    row: Record = {"source": item.key, "depth": depth, "decoder": DECODER, "terms": vars(settings.terms)}
    # The version is taken first, so that the next scan looks again at a file that changes meanwhile.
    row |= version_of(item.source, settings)
    if item.previous is not None and _still_holds(item.previous, row, engine):
        if item.previous["status"] == "quarantined" or not _lacks_findings(item.previous, depth):
            return JobOutput(item.previous, unchanged=True)
        row["depth"] = item.previous["depth"]  # What a deeper scan showed still holds.
    try:
        with engine.open(item.source, replace(options, audit=depth == "full")) as video:
            yield from video.build_index()
            sample = None if depth == "index" else (yield from engine.sample_from(video, _SAMPLED))
            decoded = 0 if sample is None else _bytes_decoded(video.index, sample.indices)
            spans = _spans_to_hash(row, row.get("size", 0) if depth == "full" else decoded)
            whole = _is_cheap_to_hash(video.index, decoded)
            row |= yield from _hashed(video, functools.partial(file_digests, spans, whole))
    except SureframeError as error:
        verdict = verdict_on(error, engine, item.key)
        row |= hash_of(item.source, row.get("size"), settings) if verdict["status"] == "quarantined" else {}
        return JobOutput({**row, **verdict})
    index, entry = video.index, engine.ledger.latest(item.key)
    verdict = success(index.info, index.damage)
    if not index.damage and entry is not None and entry.status == "degraded":  # A deeper scan found damage.
        verdict = {"status": "degraded", "reason": str(entry.reason), "message": entry.message}
    row |= {name: getattr(index.info, name) for name in (*INFO_FIELDS, "interlaced")}
    row["latest_start"] = float(index.timeline.duration - index.timeline.slack)
    if sample is not None:
        row |= blanks.judge(video.output.view(sample.pixels)[sample.mask], index)
    return JobOutput({**row, **_nvdec(index), **verdict})


def hash_stream(engine: Engine, item: JobItem, options: CallOptions) -> Stages[JobOutput]:
    """Add the ``stream_digest`` to a file's row. No verdict comes of it, so the job's ledger is not used."""
    row, found = item.previous or {}, dict[str, str]()
    version = version_of(item.source, engine.settings)
    if version and all(row.get(name) == value for name, value in version.items()):
        try:
            with Engine(engine.settings, engine.runtime, Quarantine(None)).open(
                item.source, options
            ) as video:
                yield from video.build_index()
                found = yield from _hashed(video, functools.partial(stream_digests, True))
        except SureframeError as error:
            failure(error)  # This raises an error that concerns more than one file.
    return JobOutput(row | found, unchanged="stream_digest" not in found)


def _hashed(video: OpenVideo, hashes: Callable[[Video], dict[str, str]]) -> Stages[dict[str, str]]:
    """Nothing that goes wrong here counts against the file. It is then left for the next scan to hash."""
    try:
        return (yield from video.apply(hashes))
    except SureframeError:
        return {}


def _bytes_decoded(index: FrameIndex, sampled: Ints) -> int:
    # Frames come in order, so this keeps the last one that was decoded after each keyframe.
    runs = dict(zip(index.entry_of[sampled].tolist(), index.packet_of[sampled].tolist(), strict=True))
    return sum(int(index.packets.size[first : last + 1].sum()) for first, last in runs.items())


def _is_cheap_to_hash(index: FrameIndex, decoded: int) -> bool:
    """Whether hashing every packet costs little beside decoding that many bytes. It needs no second visit then."""
    is_read = index.info.numbering != "table"
    return is_read and int(index.packets.size.sum()) <= _SMALL_STREAM + _PACKETS_PER_DECODED_BYTE * decoded


def _spans_to_hash(row: Record, decoded: int) -> int | None:
    """For the hash by which ``rebase`` knows a copy of the file. None takes every byte, where that costs little."""
    is_local = "://" not in row["source"].rpartition("::")[2]
    most = _SMALL_FILE + _FILE_PER_DECODED_BYTE * decoded * is_local
    return None if row.get("size", most + 1) <= most else _LOCAL_SPANS if is_local else _REMOTE_SPANS


def _lacks_findings(previous: Record, depth: Depth) -> bool:
    return "head_digest" not in previous or (depth != "index" and "black" not in previous)


def _still_holds(previous: Record, row: Record, engine: Engine) -> bool:
    entry = engine.ledger.latest(row["source"])
    is_quarantined = entry is not None and entry.status == "quarantined" and entry.has_same_rules()
    # A quarantined file that was released, or has since decoded, is examined again. So is one newly quarantined.
    return (
        is_quarantined == (previous["status"] == "quarantined")
        and previous["status"] in ("ok", "degraded", "quarantined")
        and "size" in row
        and all(previous.get(name) == row[name] for name in ("size", "mtime", "ctime", "terms"))
        and same_rules(previous)
        and (DEPTHS.index(previous["depth"]) >= DEPTHS.index(row["depth"]) or is_quarantined)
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
