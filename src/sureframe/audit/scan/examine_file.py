"""Examines one file for a scan, and makes its row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from sureframe.audit.copies.thumbnails import NOTHING, SIGNATURE, is_current, signature_of
from sureframe.audit.outcomes import failure, success
from sureframe.audit.runner import JobItem, JobOutput, quick_source, verdict_on, version_of
from sureframe.audit.scan import blanks, small_frames
from sureframe.audit.scan.digests import Digests, file_digests, stream_digests
from sureframe.audit.scan.row import ScanRow, VideoFacts
from sureframe.backends.dali import Dali
from sureframe.backends.nvdec import Nvdec
from sureframe.errors import BackendError, StorageError, SureframeError
from sureframe.ledger.content_hash import content_hash
from sureframe.ledger.entry import DECODER, Entry
from sureframe.ledger.ledger import Quarantine
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.convert import Pixels
from sureframe.options.settings import Settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, VideoHandle
from sureframe.reading.sample import Sample
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.timeline import Ints
from sureframe.sampling.uniform import Uniform
from sureframe.storage.sources import SourceLike

T = TypeVar("T")
Depth = Literal["index", "sample", "full"]
DEPTHS: tuple[Depth, ...] = ("index", "sample", "full")
_SAMPLED = SampleRequest(Uniform(SIGNATURE.times))
# Hashing is held to a small share of a file's time, by comparing the bytes to hash with those that were decoded.
_SMALL_STREAM = 64 << 10
_PACKETS_PER_DECODED_BYTE = 4
_SMALL_FILE = 1 << 20
_FILE_PER_DECODED_BYTE = 10


@dataclass(frozen=True)
class Examination:
    """How a scan looks at each file."""

    depth: Depth
    view: dict[str, str] | None
    """As in a row. Its findings hold only under the same."""

    @property
    def has_own_picture(self) -> bool:
        return self.view is not None and bool(self.view.keys() & {"size", "crop", "fit"})


def depth_of(row: ScanRow | None) -> int:
    """A number that grows with the depth."""
    if row is None or row.depth not in DEPTHS:
        return 0
    return DEPTHS.index(row.depth)


def examine(
    how: Examination, engine: Engine, item: JobItem[ScanRow], options: CallOptions
) -> Stages[JobOutput[ScanRow]]:
    settings = engine.settings
    # The version is taken first, so that the next scan looks again at a file that changes meanwhile.
    row = ScanRow(
        source=item.key,
        status="ok",
        depth=how.depth,
        decoder=DECODER,
        terms=settings.terms.to_record(),
        version=version_of(item.source, settings),
    )
    previous = item.previous
    if previous is not None and _still_holds(previous, row, engine.ledger.latest(item.key)):
        if previous.status == "quarantined" or _has_findings(previous, how):
            return JobOutput(previous, unchanged=True)
        # What a deeper scan or a second look showed still holds.
        row = replace(row, depth=previous.depth, track=previous.track)
    try:
        with engine.open(item.source, replace(options, audit=how.depth == "full")) as video:
            row = yield from _with_findings(row, how, video)
    except SureframeError as error:
        row = replace(row, **verdict_on(error, engine, item.key))
        if row.status == "quarantined" and row.version is not None:
            row = replace(row, content_hash=_hash_of(item.source, row.version.size, settings))
        return JobOutput(row)
    entry = engine.ledger.latest(item.key)
    if row.status == "ok" and entry is not None and entry.status == "degraded":  # A deeper scan found damage.
        row = replace(row, status="degraded", reason=str(entry.reason), message=entry.message)
    return JobOutput(row)


def hash_stream(engine: Engine, item: JobItem[ScanRow], options: CallOptions) -> Stages[JobOutput[ScanRow]]:
    """Add the ``stream_digest`` to a file's row."""
    assert item.previous is not None
    digests = yield from _second_look(engine, item, options, functools.partial(stream_digests, True))
    if digests is None or digests.stream is None:
        return JobOutput(item.previous, unchanged=True)
    return JobOutput(replace(item.previous, stream_digest=digests.stream))


def make_track(engine: Engine, item: JobItem[ScanRow], options: CallOptions) -> Stages[JobOutput[ScanRow]]:
    """Add the ``track`` to a file's row."""
    assert item.previous is not None
    track = yield from _second_look(engine, item, options, small_frames.track)
    if track is None:
        return JobOutput(item.previous, unchanged=True)
    return JobOutput(replace(item.previous, track=track))


def _second_look(
    engine: Engine, item: JobItem[ScanRow], options: CallOptions, look: Callable[[Video], T]
) -> Stages[T | None]:
    """None if the file has changed or can't be read. No verdict comes of it, so the job's ledger is not used."""
    row = item.previous
    if row is None or row.version is None or row.version != version_of(item.source, engine.settings):
        return None
    try:
        with Engine(engine.settings, engine.runtime, Quarantine(None)).open(item.source, options) as video:
            yield from video.build_index()
            return (yield from video.apply(look))
    except SureframeError as error:
        failure(error)  # This raises an error that concerns more than one file.
        return None


def _with_findings(row: ScanRow, how: Examination, video: VideoHandle) -> Stages[ScanRow]:
    yield from video.build_index()
    decoded = 0
    if how.depth != "index":
        sample = yield from video.sample(_SAMPLED)
        decoded = _bytes_decoded(video.index, sample.indices)
        frames = video.context.settings.output.view(sample.pixels)
        blank = yield from _blank(how, video, sample, frames)
        signature = yield from _signature(how, video, sample, frames)
        row = replace(
            row,
            black=blank == "black",
            frozen=blank == "frozen",
            confirmed=blank in ("black", "frozen") or None,
            mostly_black=blank == "mostly_black",
            mostly_frozen=blank == "mostly_frozen",
            signature=signature,
            view=how.view,
        )
    index = video.index  # Decoding may have corrected it.
    whole_file = how.depth == "full" or _is_cheap_to_hash_file(row, decoded)
    digests = yield from _hashed(
        video, functools.partial(file_digests, whole_file, _is_cheap_to_hash(index, decoded))
    )
    nvdec_reason = _why_no_gpu_takes(index)
    return replace(
        row,
        **success(index.info, index.damage),
        video=VideoFacts._make(getattr(index.info, name) for name in VideoFacts._fields),
        interlaced=index.info.interlaced,
        latest_start=float(index.timeline.duration - index.timeline.slack),
        nvdec=nvdec_reason is None,
        nvdec_reason=nvdec_reason,
        fingerprint=digests.fingerprint,
        content_hash=digests.content_hash,
        head_digest=digests.head,
        stream_digest=digests.stream,
    )


def _blank(
    how: Examination, video: VideoHandle, sample: Sample, frames: Pixels
) -> Stages[blanks.Blank | None]:
    """A clip is neither black nor frozen until every frame has shown it."""
    suspected = blanks.suspects(frames[sample.mask], sample.indices[sample.mask], video.index)
    if not suspected:
        return None
    resize = blanks.fine_view(video.index.info)
    if how.has_own_picture:
        resize = sample.resize
    return (yield from video.apply(functools.partial(blanks.confirmed, suspected, resize)))


def _signature(how: Examination, video: VideoHandle, sample: Sample, frames: Pixels) -> Stages[str]:
    if video.index.info.num_frames < SIGNATURE.times:
        return NOTHING
    if how.has_own_picture:
        return (yield from video.apply(functools.partial(small_frames.signature, sample.indices)))
    return signature_of(frames)


def _hashed(video: VideoHandle, hashes: Callable[[Video], Digests]) -> Stages[Digests]:
    """Nothing that goes wrong here counts against the file. It is then left for the next scan to hash."""
    try:
        return (yield from video.apply(hashes))
    except SureframeError:
        return Digests()


def _hash_of(source: SourceLike, size: int, settings: Settings) -> str | None:
    """The ``content_hash`` of a file that no worker could open. None if storage fails."""
    try:
        return content_hash(quick_source(source, settings), size)
    except StorageError:
        return None


def _bytes_decoded(index: FrameIndex, sampled: Ints) -> int:
    # Frames come in order, so this keeps the last one that was decoded after each keyframe.
    runs = dict(zip(index.entry_of[sampled].tolist(), index.packet_of[sampled].tolist(), strict=True))
    return sum(int(index.packets.size[first : last + 1].sum()) for first, last in runs.items())


def _is_cheap_to_hash(index: FrameIndex, decoded: int) -> bool:
    """Whether hashing every packet costs little beside decoding that many bytes. It needs no second visit then."""
    is_read = index.info.numbering != "table"
    return is_read and int(index.packets.size.sum()) <= _SMALL_STREAM + _PACKETS_PER_DECODED_BYTE * decoded


def _is_cheap_to_hash_file(row: ScanRow, decoded: int) -> bool:
    """For the hash by which ``rebase`` knows a copy of the file. Only a local file's bytes cost little to read."""
    most = _SMALL_FILE
    if "://" not in row.source.rpartition("::")[2]:
        most += _FILE_PER_DECODED_BYTE * decoded
    return row.version is not None and row.version.size <= most


def _has_findings(previous: ScanRow, how: Examination) -> bool:
    if previous.head_digest is None:
        return False
    if how.depth == "index":
        return True
    return is_current(previous.signature) and not previous.is_unconfirmed and previous.view == how.view


def _still_holds(previous: ScanRow, now: ScanRow, entry: Entry | None) -> bool:
    if previous.status not in ("ok", "degraded", "quarantined") or not previous.has_same_rules():
        return False
    if now.version is None or (previous.version, previous.terms) != (now.version, now.terms):
        return False
    if previous.status == "quarantined":
        return entry is not None and entry.status == "quarantined" and entry.has_same_rules()
    # The ledger may say otherwise by now, as when training met damage or a storage fault, or a verdict was released.
    if entry is not None:
        recorded = "ok" if entry.status == "released" else entry.status
        if previous.status != recorded:
            return False
    return depth_of(previous) >= depth_of(now)


def _why_no_gpu_takes(index: FrameIndex) -> str | None:
    """None if either GPU backend would try the video. This needs no GPU, and proves nothing about one."""
    reason = None
    for backend in (Dali("dali"), Nvdec()):
        try:
            backend.check(index, ())
        except BackendError as error:
            reason = str(error.reason)
        else:
            return None
    return reason
