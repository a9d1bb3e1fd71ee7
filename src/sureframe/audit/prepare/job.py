"""Re-encodes a mixed dataset into one that is cheap to sample."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from typing import Any, Unpack

from sureframe import arguments
from sureframe.audit.listing import job_manifest
from sureframe.audit.options import PrepareOptions
from sureframe.audit.outcomes import JobResult, OutcomeCounts, Progress
from sureframe.audit.prepare.convert_file import convert
from sureframe.audit.prepare.encoding import EncodeOptions
from sureframe.audit.prepare.output_names import output_names
from sureframe.audit.prepare.output_pictures import LONGEST_SIDE
from sureframe.audit.prepare.output_record import OutputRecord
from sureframe.audit.prepare.output_records import OutputRecords
from sureframe.audit.prepare.parts import Part, Parts, key_in
from sureframe.audit.prepare.prepared_manifest import PreparedManifest
from sureframe.audit.prepare.recipes import Recipe
from sureframe.audit.prepare.soundtrack import AAC_RATES
from sureframe.audit.runner import EngineName, JobItem, JobPlacement, quick_source, workers
from sureframe.audit.store import Record
from sureframe.events import emit
from sureframe.ledger.former_records import former_record
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions
from sureframe.media.audio.options import Audio
from sureframe.media.picture.geometry import ResizeSpec
from sureframe.options.keywords import Folder, takes
from sureframe.options.settings import Settings, make_settings
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import is_url, resolve

_DEFAULTS: dict[str, Any] = {"backends": ("pyav",), "deinterlace": True}
_INCOMPLETE = "the manifest lacks that many outputs of other shards, and the last one to end completes it"


@takes(PrepareOptions, **_DEFAULTS)
def prepare(
    source: Folder | Iterable[Any],
    out: Folder,
    *,
    size: int | tuple[int, int] | None = None,
    fps: float | Fraction | None = None,
    gop: int = 12,
    crf: int = 20,
    audio: bool | int | Audio | None = False,
    cut_spans: bool = False,
    fast_read: bool = False,
    engine: EngineName = "local",
    address: str | None = None,
    shard: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
    root: Folder | None = None,
    path: str | None = None,
    label: str | None = None,
    start: str | None = None,
    end: str | None = None,
    format: ListFormat | None = None,
    split: str | None = None,
    **options: Unpack[PrepareOptions],
) -> JobResult:
    """Re-encode a dataset as upright, constant-rate, short-GOP H.264. It is safe to kill, and resumes when run again.

    Args:
        source: One video, or anything that ``VideoDataset`` takes.
        out: The folder for the new videos and their ``manifest.csv``, which keeps every column of the input.
        size: The short side, or the height and width. None keeps each video's own.
        fps: The frame rate. None keeps each video's own.
        gop: Frames from one keyframe to the next.
        crf: x264's quality, from 1 to 51. Lower is better and larger.
        audio: True keeps the sound as AAC, in step with the frames. A rate or an ``Audio`` also converts it.
        cut_spans: Write each row's span as a file of its own, and decode only that. The counts are then of spans.
        fast_read: Write copies that are quicker to sample, and to make. They are larger, and a little coarser.
        engine: ``"local"`` for this machine's workers, or ``"ray"``.
        address: A Ray cluster's address. None starts Ray here, unless it is running.
        shard: ``(i, n)`` takes part i of n, counted from 0. The last part to end completes the manifest.
        progress: Is called with the files done and the files in all.
        root, path, label, start, end, format, split: How to read a manifest, as for ``VideoDataset``.
        **options: ``Decoder``'s options for pictures, such as ``crop`` and ``hdr``, and for limits, workers and
            storage, and ``quarantine``. Here ``deinterlace`` is on by default. Off, interlaced video stays so.

    Returns:
        The same kind of object as ``scan`` returns.

    Raises:
        ValueError: An argument is not allowed, the manifest is ambiguous or empty, or ``out`` overlaps the sources.
        TypeError: An option of ``Decoder`` means nothing here, such as ``layout``.
        OSError: The source doesn't exist, or ``out`` can't be written.
        BackendError: Workers can't start, or Ray is not installed.

    Example:
        >>> sureframe.prepare("video.mp4", "prepared/", size=72, fps=10).counts["ok"]
        1
        >>> sureframe.probe("prepared/video.mp4").num_frames
        16
    """
    chosen: dict[str, Any] = {**_DEFAULTS, **options}
    settings = make_settings(size=size, **chosen)
    if chosen["backends"] is not None and [backend.name for backend in settings.backends] != ["pyav"]:
        raise ValueError("backends is not allowed to name any but 'pyav': prepare decodes on the CPU")
    rate = None
    if fps is not None:
        arguments.number("fps", fps, above_zero=True)
        rate = arguments.exact(fps)
    encoding = EncodeOptions(
        resize=_resize(settings),
        fps=rate,
        gop=arguments.integer("gop", gop, 1),
        crf=int(arguments.number("crf", arguments.integer("crf", crf, 1), most=51)),
        audio=_audio(audio),
        fast_read=bool(fast_read),
    )
    recipe = Recipe(encoding, settings.limits.stream, settings.on_damage)
    placement = JobPlacement(engine, address, shard)
    if root is not None:
        root = os.fsdecode(root)
    reading = ManifestOptions(root, path, label, start, end, format, split, settings.images)
    manifest = job_manifest(source, reading, settings)
    folder = os.path.realpath(os.path.expanduser(out))
    with closing(Parts(manifest, cuts_spans=bool(cut_spans))) as parts:
        return _prepare(manifest, parts, folder, recipe, settings, placement, progress)


def _prepare(
    manifest: Manifest,
    parts: Parts,
    out: str,
    recipe: Recipe,
    settings: Settings,
    placement: JobPlacement,
    progress: Progress | None,
) -> JobResult:
    skipped = dict(manifest.tally.skipped)
    with ExitStack() as stack:
        names = stack.enter_context(closing(output_names(manifest, parts, out)))
        new_manifest = PreparedManifest(manifest, parts, out)
        records = stack.enter_context(closing(OutputRecords(out)))
        shared_keys = _shared_former_keys(parts)
        counts = OutcomeCounts(sum(1 for part in parts if placement.takes(part.key)), progress)

        def own_record(former_key: str) -> Record | None:
            if former_key in shared_keys:
                return None
            return records.stored(former_key)

        def items() -> Iterator[JobItem[OutputRecord]]:
            for part, video in parts.with_sources():
                if not placement.takes(part.key):
                    continue
                record = records.stored(part.name)
                if record is None and part.span is None:
                    record = former_record(quick_source(video, settings), own_record)
                previous = None
                if record is not None:
                    previous = OutputRecord.from_record(record)
                yield JobItem(video, part.key, previous, names.get(part.name) or "", part.span)

        with workers(settings, placement, OutputRecord) as run:
            for output in run(functools.partial(convert, recipe, out), items()):
                record = output.record
                records.add(record)
                if record.sound_warning is not None:
                    emit(
                        "warning", "audio_damaged", source=key_in(record.source), message=record.sound_warning
                    )
                counts.add(
                    record.verdict, examined=not output.unchanged, rows=parts.count_rows(record.source)
                )

        def current(part: Part) -> OutputRecord | None:
            """Another shard's record counts only if it was made as this run would make it."""
            record = records.get(part.name)
            if record is None or record.recipe is None:
                return (
                    record  # With no recipe, its Ray worker was lost. It has no output, and none is coming.
                )
            if not recipe.made(record) or record.output != names.get(part.name):
                return None
            return record

        def count_waiting() -> int:
            return sum(1 for part in parts if not placement.takes(part.key) and current(part) is None)

        records.update()
        while True:
            new_manifest.write(current)
            # A shard that ended meanwhile wrote a fuller manifest, which this one may just have replaced.
            # One that is still running will write its own afterwards.
            has_news = records.update()
            waiting = count_waiting()
            if waiting or not has_news:
                break
        if waiting:
            emit("warning", "manifest_incomplete", folder=out, waiting=waiting, message=_INCOMPLETE)
    return counts.result(placement.share_of(skipped))


def _shared_former_keys(parts: Parts) -> set[str]:
    """An earlier release made one output for all the URLs that had such a key, so it is none's own."""
    claims: Counter[str] = Counter()
    for part, source in parts.with_sources():
        if is_url(part.key):
            claims.update(set(resolve(source, RetryPolicy()).former_keys))
    return {key for key, count in claims.items() if count > 1}


def _resize(settings: Settings) -> ResizeSpec:
    if settings.framing.size is not None or settings.framing.crop is not None:
        raise ValueError(
            "a size or crop that varies is not allowed: give prepare numbers, and the dataset a random crop"
        )
    resize = replace(settings.output.resize, tonemap=settings.tonemaps)
    exact = resize.fixed_size
    if exact is not None and any(side % 2 or side > LONGEST_SIDE for side in exact):
        name = "size" if resize.crop is None else "crop"
        raise ValueError(f"{name}={exact!r} is not allowed: give even sides, of at most {LONGEST_SIDE}")
    return resize


def _audio(audio: bool | int | Audio | None) -> Audio | None:
    if audio is None or audio is False:
        return None
    if audio is True:
        return Audio(rate=None, channels=None)
    if not isinstance(audio, Audio):
        audio = Audio(audio)
    if audio.rate is not None:
        arguments.one_of("audio rate", audio.rate, AAC_RATES)
    return audio
