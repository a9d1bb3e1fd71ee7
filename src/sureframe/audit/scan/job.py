"""Audits a dataset, keeping one row a file beside the ledger."""

from __future__ import annotations

import functools
import os
import random
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Unpack

from sureframe import arguments
from sureframe.audit.copies.families import find_copies
from sureframe.audit.listing import files_of, job_manifest
from sureframe.audit.options import ScanOptions, ViewOptions, names_of
from sureframe.audit.outcomes import JobResult, OutcomeCounts, Progress
from sureframe.audit.runner import (
    EngineName,
    JobItem,
    JobPlacement,
    Run,
    Work,
    quick_source,
    require_writable,
    workers,
)
from sureframe.audit.scan import small_frames
from sureframe.audit.scan.duplicate_candidates import Heads
from sureframe.audit.scan.examine_file import DEPTHS, Depth, Examination, examine, hash_stream, make_track
from sureframe.audit.scan.inputs import EVERY_SPLIT, ScannedInput, input_journal, name_of
from sureframe.audit.scan.row import GONE, ScanRow
from sureframe.audit.scan.row_store import ScanRows, time_after
from sureframe.audit.store import Files, Record
from sureframe.ledger.former_records import former_record
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions
from sureframe.options.keywords import Folder, GpuOptions, ReadingOptions, takes
from sureframe.options.settings import Settings, make_settings
from sureframe.storage.sources import SourceLike, is_reopenable

# The thresholds for blank clips are in the levels that a video stores, so HDR is left as it is.
_DEFAULTS: dict[str, Any] = {
    "backends": ("pyav",),
    "size": small_frames.SIZE,
    "fit": "stretch",
    "hdr": "keep",
}

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
_TICK = 0.001


@dataclass(frozen=True)
class SeveralInputs:
    """Inputs of any kind, as the command gives them. A plain list of videos or shards is one input."""

    inputs: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.inputs)


@takes(ScanOptions, **_DEFAULTS)
def scan(
    source: Folder | Iterable[Any],
    quarantine: Folder,
    *,
    depth: Depth = "sample",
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
    **options: Unpack[ScanOptions],
) -> JobResult:
    """Try each file of a dataset, and record what is found. It is safe to kill, and resumes when run again.

    ``sureframe report`` shows the results: broken files, copies, black and frozen clips, and rows out of range.
    Inputs that are scanned into one folder, together or in turn, are compared with each other for leaks.

    Args:
        source: One video, or anything that ``VideoDataset`` takes. A list of text manifests is several inputs.
        quarantine: The folder for the ledger and the scan's rows.
        depth: ``"index"`` numbers the frames, ``"sample"`` also decodes 8 of them, and ``"full"`` decodes all.
        engine: ``"local"`` for this machine's workers, or ``"ray"``.
        address: A Ray cluster's address. None starts Ray here, unless it is running.
        shard: ``(i, n)`` takes part i of n, counted from 0.
        progress: Is called with the files done and the files in all.
        root, path, label, start, end, format: How to read a manifest, as for ``VideoDataset``.
        split: The split to scan. None takes them all.
        **options: ``Decoder``'s options for limits, workers, backends and storage. Its ``size``, ``crop``, ``fit``
            and ``audio`` say what is sampled.

    Returns:
        An object with ``counts`` of files and of ``rows`` by status, ``reasons``, what was ``skipped`` as not a row,
        the number of files ``examined``, and ``seconds``.

    Raises:
        ValueError: An argument is not allowed, or the manifest is ambiguous or empty.
        TypeError: An option of ``Decoder`` means nothing here, such as ``layout``.
        OSError: The source doesn't exist, or ``quarantine`` can't be written.
        BackendError: Workers can't start, or Ray is not installed.

    Example:
        >>> sureframe.scan("train.csv", "quarantine/").counts
        {'ok': 2, 'degraded': 0, 'quarantined': 1, 'unreachable': 0, 'failed': 0}
    """
    arguments.one_of("depth", depth, DEPTHS)
    _refuse_unused(options, depth)
    placement = JobPlacement(engine, address, shard)
    settings = make_settings(**{**_DEFAULTS, **options}, quarantine=quarantine)
    if settings.framing.size is not None or settings.framing.crop is not None:
        raise ValueError("a size or crop that varies is not allowed: give scan numbers")
    folder = settings.ledger_folder
    if folder is None:
        raise ValueError(f"quarantine={quarantine!r} is not allowed: give the folder for the results")
    if root is not None:
        root = os.fsdecode(root)
    reading = ManifestOptions(root, path, label, start, end, format, split or EVERY_SPLIT, settings.images)
    sources = _each_input(source)
    manifests = [job_manifest(one, reading, settings) for one in sources]
    _refuse_repeated(manifests)
    view = {name: repr(value) for name, value in options.items() if name in names_of(ViewOptions)}
    with closing(files_of(*manifests)) as files, closing(ScanRows(folder)) as rows:
        require_writable(rows.journal.folder)
        started = time.time()
        inputs = [
            ScannedInput.of(manifests[number], count, started, is_in_memory=not _is_path(sources[number]))
            for number, count in files.counts_by_input().items()
        ]
        input_journal(folder).append(*(scanned.to_record() for scanned in inputs))
        total = sum(1 for key in files.each_key() if placement.takes(key))
        counts = OutcomeCounts(total, progress)
        with workers(settings, placement, ScanRow) as run:
            job = _Scan(inputs, files, rows, settings, placement, run)
            job.examine_files(Examination(depth, view or None), counts)
            job.cancel_unlisted_files()
            job.hash_suspects()
            if depth != "index":
                job.track_suspects()
    skipped = sum((Counter(scanned.skipped) for scanned in inputs), Counter[str]())
    return counts.result(placement.share_of(skipped))


def _each_input(source: object) -> list[Any]:
    if isinstance(source, SeveralInputs):
        return list(source)
    if not isinstance(source, list | tuple) or not source:
        return [source]
    if all(_is_path(one) and os.fsdecode(one).lower().endswith(_MANIFEST_SUFFIXES) for one in source):
        return list(source)
    return [source]


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _refuse_repeated(manifests: list[Manifest]) -> None:
    ((name, count),) = Counter(map(name_of, manifests)).most_common(1)
    if count > 1:
        raise ValueError(f"{name} is given {count} times: give each input once")


def _refuse_unused(options: Mapping[str, Any], depth: Depth) -> None:
    for name, value in options.items():
        if value is None or name in names_of(ReadingOptions):
            continue
        if name in names_of(GpuOptions) and "backends" not in options:
            raise ValueError(
                f"{name} is not allowed without backends: a scan decodes on the CPU unless they are given"
            )
        is_only_cpu = name == "backends" and value in ("pyav", ["pyav"], ("pyav",))
        if depth == "index" and not is_only_cpu:
            raise ValueError(f"{name} is not allowed with depth='index', which samples no frames")


class _Scan:
    """The steps of one run, in order."""

    def __init__(
        self,
        inputs: list[ScannedInput],
        files: Files,
        rows: ScanRows,
        settings: Settings,
        placement: JobPlacement,
        run: Run[ScanRow],
    ) -> None:
        self._inputs = inputs
        self._files = files
        self._rows = rows
        self._settings = settings
        self._placement = placement
        self._run = run
        self._heads = Heads()

    def examine_files(self, how: Examination, counts: OutcomeCounts) -> None:
        for output in self._run(functools.partial(examine, how), self._items()):
            stored = self._rows.get(output.record.source)
            now = time_after(stored.time)
            by_input = self._files.rows_by_input(stored.key)
            for number, listed in by_input.items():
                input_name = self._inputs[number].name
                own_row = stored.row_of(input_name)
                if not output.unchanged or own_row is None or own_row.listed != listed:
                    self._rows.append(replace(output.record, input=input_name, listed=listed, time=now))
            rows = sum(map(len, by_input.values()))
            counts.add(output.record.verdict, examined=not output.unchanged, rows=rows)
            self._heads.add(output.record)
        self._rows.update()  # This also takes in what other shards have written meanwhile.

    def cancel_unlisted_files(self) -> None:
        """Lists in memory have no names to tell them apart, so each only adds to the others."""
        numbers: dict[str | None, int] = {
            scanned.name: number for number, scanned in enumerate(self._inputs) if not scanned.is_in_memory
        }
        for stored in self._rows:
            kept = []
            for row in stored.rows:
                is_ours = row.input in numbers and self._placement.takes(stored.key)
                if is_ours and numbers[row.input] not in self._files.rows_by_input(stored.key):
                    now = time_after(stored.time)
                    self._rows.append(ScanRow(source=stored.key, status=GONE, input=row.input, time=now))
                else:
                    kept.append(row)
            if kept:
                self._heads.compare(kept[0])
        self._rows.update()

    def hash_suspects(self) -> None:
        self._look_again(hash_stream, "stream_digest", self._heads.suspects())

    def track_suspects(self) -> None:
        """Of the shards that hold a doubtful pair, the last to finish sees both files. So no pair is missed."""
        self._look_again(make_track, "track", find_copies(self._rows.latest_rows()).need_tracks)

    def _look_again(self, work: Work[ScanRow], field: str, keys: set[str]) -> None:
        """Store one more field of those files, which may be another shard's or another input's."""
        if not keys:
            return
        before = {key: getattr(self._rows.latest(key), field) for key in keys}

        def items() -> Iterator[JobItem[ScanRow]]:
            for key, source in self._sources_of(keys):
                row = self._rows.latest(key)
                if row is not None and getattr(row, field) == before[key]:  # Else another shard has done it.
                    yield JobItem(source, key, row)

        for output in self._run(work, items()):
            self._rows.update()
            found = output.record
            latest = self._rows.latest(found.source)
            if output.unchanged or latest is None or found.version is None or latest.version != found.version:
                continue
            # The file was not examined again, so this row must not outrank a verdict that training has recorded since.
            just_after = self._rows.get(found.source).time + _TICK
            self._rows.append(replace(latest, time=just_after, **{field: getattr(found, field)}))
        self._rows.update()

    def _sources_of(self, keys: set[str]) -> list[tuple[str, SourceLike]]:
        """This shard's come first. Each shard takes the rest in its own order, so that they seldom do the same work."""
        sources = {key: source for key, source in self._files if key in keys}
        sources |= {key: key for key in sorted(keys - sources.keys()) if is_reopenable(key)}
        items = list(sources.items())
        random.Random(self._placement.shard[0]).shuffle(items)
        return sorted(items, key=lambda item: not self._placement.takes(item[0]))

    def _items(self) -> Iterator[JobItem[ScanRow]]:
        for key, source in self._files:
            if not self._placement.takes(key):
                continue
            previous = self._rows.latest(key)
            if previous is None:
                former = former_record(quick_source(source, self._settings), self._latest_record)
                if former is not None:
                    previous = ScanRow.from_record(former)
            yield JobItem(source, key, previous)

    def _latest_record(self, key: str) -> Record | None:
        row = self._rows.latest(key)
        if row is None:
            return None
        return row.to_record()
