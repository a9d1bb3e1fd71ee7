"""Examines one file for a scan, and makes its row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from sureframe.backends.dali import Dali
from sureframe.backends.nvdec import Nvdec
from sureframe.decode.video import Video
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions, OpenVideo
from sureframe.engine.sample import Sample
from sureframe.engine.scheduler import Stages
from sureframe.engine.settings import Settings
from sureframe.errors import BackendError, StorageError, SureframeError
from sureframe.index.frame_index import FrameIndex
from sureframe.jobs import blanks
from sureframe.jobs.digests import file_digests, stream_digests
from sureframe.jobs.outcomes import FAILED, Verdict, failure, success
from sureframe.jobs.running import JobItem, JobOutput
from sureframe.jobs.store import Record
from sureframe.quarantine.content_hash import content_hash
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
_SMALL_STREAM = 64 << 10
_PACKETS_PER_DECODED_BYTE = 4
_SMALL_FILE = 1 << 20
_FILE_PER_DECODED_BYTE = 10


@dataclass(frozen=True)
class Examination:
    """How a scan looks at each file."""

    depth: Depth
    view: dict[str, str]
    """The options that were given for what is sampled, as text. A row holds only under the same."""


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


def examine(how: Examination, engine: Engine, item: JobItem, options: CallOptions) -> Stages[JobOutput]:
    settings = engine.settings
    row: Record = {"source": item.key, "depth": how.depth, "decoder": DECODER, "terms": vars(settings.terms)}
    # The version is taken first, so that the next scan looks again at a file that changes meanwhile.
    row |= version_of(item.source, settings)
    previous = item.previous
    if previous is not None and _still_holds(previous, row, engine):
        if previous["status"] == "quarantined" or _has_findings(previous, how):
            return JobOutput(previous, unchanged=True)
        row["depth"] = previous["depth"]  # What a deeper scan showed still holds.
    try:
        with engine.open(item.source, replace(options, audit=how.depth == "full")) as video:
            yield from video.build_index()
            decoded = 0
            if how.depth != "index":
                sample = yield from engine.sample_from(video, _SAMPLED)
                decoded = _bytes_decoded(video.index, sample.indices)
                row |= yield from _blanks(how, video, sample)
            whole_file = how.depth == "full" or _is_cheap_to_hash_file(row, decoded)
            whole_stream = _is_cheap_to_hash(video.index, decoded)
            row |= yield from _hashed(video, functools.partial(file_digests, whole_file, whole_stream))
    except SureframeError as error:
        verdict = verdict_on(error, engine, item.key)
        if verdict["status"] == "quarantined":
            row |= _hash_of(item.source, row.get("size"), settings)
        return JobOutput({**row, **verdict})
    index = video.index
    entry = engine.ledger.latest(item.key)
    verdict = success(index.info, index.damage)
    if not index.damage and entry is not None and entry.status == "degraded":  # A deeper scan found damage.
        verdict = {"status": "degraded", "reason": str(entry.reason), "message": entry.message}
    row |= {name: getattr(index.info, name) for name in (*INFO_FIELDS, "interlaced")}
    row["latest_start"] = float(index.timeline.duration - index.timeline.slack)
    return JobOutput({**row, **_nvdec(index), **verdict})


def _blanks(how: Examination, video: OpenVideo, sample: Sample) -> Stages[Record]:
    """The row's fields about black and frozen clips. Neither is flagged until every frame has shown it."""
    blank = blanks.suspect(video.output.view(sample.pixels)[sample.mask], video.index)
    if blank is not None:
        is_framed = "size" in how.view or "crop" in how.view or "fit" in how.view
        resize = video.output.resize if is_framed else blanks.fine_view(video.index.info)
        if not (yield from video.apply(functools.partial(blanks.confirm, blank, resize))):
            blank = None
    fields: Record = {"black": blank == "black", "frozen": blank == "frozen"}
    if blank is not None:
        fields["confirmed"] = True
    if how.view:
        fields["view"] = how.view
    return fields


def is_unconfirmed(row: Record) -> bool:
    """Whether the row calls its clip blank on the sampled frames alone, as earlier releases did."""
    return bool(row.get("black") or row.get("frozen")) and not row.get("confirmed")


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


def _hash_of(source: SourceLike, size: int | None, settings: Settings) -> Record:
    """The ``content_hash`` of a file that no worker could open. It is left out if storage fails."""
    found = resolve(source, replace(settings.retry_policy, retries=0), settings.storage_options)
    try:
        hashed = None if size is None else content_hash(found, size)
    except StorageError:
        return {}
    return {"content_hash": hashed} if hashed else {}


def _bytes_decoded(index: FrameIndex, sampled: Ints) -> int:
    # Frames come in order, so this keeps the last one that was decoded after each keyframe.
    runs = dict(zip(index.entry_of[sampled].tolist(), index.packet_of[sampled].tolist(), strict=True))
    return sum(int(index.packets.size[first : last + 1].sum()) for first, last in runs.items())


def _is_cheap_to_hash(index: FrameIndex, decoded: int) -> bool:
    """Whether hashing every packet costs little beside decoding that many bytes. It needs no second visit then."""
    is_read = index.info.numbering != "table"
    return is_read and int(index.packets.size.sum()) <= _SMALL_STREAM + _PACKETS_PER_DECODED_BYTE * decoded


def _is_cheap_to_hash_file(row: Record, decoded: int) -> bool:
    """For the hash by which ``rebase`` knows a copy of the file. Only a local file's bytes cost little to read."""
    most = _SMALL_FILE
    if "://" not in row["source"].rpartition("::")[2]:
        most += _FILE_PER_DECODED_BYTE * decoded
    return "size" in row and bool(row["size"] <= most)


def _has_findings(previous: Record, how: Examination) -> bool:
    if "head_digest" not in previous:
        return False
    if how.depth == "index":
        return True
    return "black" in previous and not is_unconfirmed(previous) and previous.get("view", {}) == how.view


def _still_holds(previous: Record, row: Record, engine: Engine) -> bool:
    if previous["status"] not in ("ok", "degraded", "quarantined") or not same_rules(previous):
        return False
    if "size" not in row or any(
        previous.get(name) != row[name] for name in ("size", "mtime", "ctime", "terms")
    ):
        return False
    entry = engine.ledger.latest(row["source"])
    is_quarantined = entry is not None and entry.status == "quarantined" and entry.has_same_rules()
    if is_quarantined != (previous["status"] == "quarantined"):
        return False
    # The ledger may say otherwise by now, as when training met damage or a storage fault, or a verdict was released.
    if entry is not None and previous["status"] != ("ok" if entry.status == "released" else entry.status):
        return False
    return is_quarantined or DEPTHS.index(previous["depth"]) >= DEPTHS.index(row["depth"])


def _nvdec(index: FrameIndex) -> Record:
    """Whether either GPU backend would try the video. This needs no GPU, and proves nothing about one."""
    for backend in (Dali("dali"), Nvdec()):
        try:
            backend.check(index, ())
            return {"nvdec": True}
        except BackendError as error:
            reason = str(error.reason)
    return {"nvdec": False, "nvdec_reason": reason}
