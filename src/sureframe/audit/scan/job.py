"""Audits a dataset, keeping one row a file beside the ledger."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack

from sureframe import arguments
from sureframe.audit.listing import files_of, job_manifest
from sureframe.audit.options import ScanOptions, ViewOptions, names_of
from sureframe.audit.outcomes import JobResult, OutcomeCounts, Progress
from sureframe.audit.runner import (
    EngineName,
    JobItem,
    JobPlacement,
    Run,
    quick_source,
    require_writable,
    workers,
)
from sureframe.audit.scan import blanks
from sureframe.audit.scan.duplicate_candidates import Heads
from sureframe.audit.scan.examine_file import DEPTHS, Depth, Examination, examine, hash_stream
from sureframe.audit.scan.inputs import EVERY_SPLIT, ScannedInput, input_journal
from sureframe.audit.scan.row import GONE, ScanRow
from sureframe.audit.scan.row_store import ScanRows, time_after
from sureframe.audit.store import Files, Record
from sureframe.ledger.former_records import former_record
from sureframe.manifests.rows import ListFormat, ManifestOptions
from sureframe.options.keywords import Folder, GpuOptions, ReadingOptions, takes
from sureframe.options.settings import Settings, make_settings
from sureframe.storage.sources import is_reopenable

# The thresholds for blank clips are in the levels that a video stores, so HDR is left as it is.
_DEFAULTS: dict[str, Any] = {"backends": ("pyav",), "size": blanks.SIZE, "fit": "stretch", "hdr": "keep"}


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

    ``sureframe report`` shows the results: broken files, duplicates, black and frozen clips, and rows out of range.

    Args:
        source: One video, or anything that ``VideoDataset`` takes.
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
    reading = ManifestOptions(root, path, label, start, end, format, split or EVERY_SPLIT)
    manifest = job_manifest(source, reading, settings)
    view = {name: repr(value) for name, value in options.items() if name in names_of(ViewOptions)}
    with closing(files_of(manifest)) as files, closing(ScanRows(folder)) as rows:
        require_writable(rows.journal.folder)
        scanned = ScannedInput.of(manifest, is_in_memory=not isinstance(source, str | os.PathLike))
        input_journal(folder).append(scanned.to_record())
        total = sum(1 for key in files.each_key() if placement.takes(key))
        counts = OutcomeCounts(total, progress)
        with workers(settings, placement, ScanRow) as run:
            job = _Scan(scanned, files, rows, settings, placement, run)
            job.examine_files(Examination(depth, view or None), counts)
            job.cancel_unlisted_files()
            job.hash_suspects()
    return counts.result(placement.share_of(scanned.skipped))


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
        scanned: ScannedInput,
        files: Files,
        rows: ScanRows,
        settings: Settings,
        placement: JobPlacement,
        run: Run[ScanRow],
    ) -> None:
        self._scanned = scanned
        self._files = files
        self._rows = rows
        self._settings = settings
        self._placement = placement
        self._run = run
        self._heads = Heads()

    def examine_files(self, how: Examination, counts: OutcomeCounts) -> None:
        input_name = self._scanned.name
        for output in self._run(functools.partial(examine, how), self._items()):
            stored = self._rows.get(output.record.source)
            listed = self._files.rows(stored.key)
            own_row = stored.row_of(input_name)
            if not output.unchanged or own_row is None or own_row.listed != listed:
                time = time_after(stored.time)
                self._rows.append(replace(output.record, input=input_name, listed=listed, time=time))
            counts.add(output.record.verdict, examined=not output.unchanged, rows=len(listed))
            self._heads.add(output.record)
        self._rows.update()  # This also takes in what other shards have written meanwhile.

    def cancel_unlisted_files(self) -> None:
        """Lists in memory have no names to tell them apart, so each only adds to the others."""
        input_name = self._scanned.name
        for stored in self._rows:
            rows = stored.rows
            own_row = stored.row_of(input_name)
            is_ours = (
                own_row is not None and not self._scanned.is_in_memory and self._placement.takes(stored.key)
            )
            if is_ours and not self._files.rows(stored.key):
                time = time_after(stored.time)
                self._rows.append(ScanRow(source=stored.key, status=GONE, input=input_name, time=time))
                rows = [row for row in rows if row is not own_row]
            if rows:
                self._heads.compare(rows[0])
        self._rows.update()

    def hash_suspects(self) -> None:
        for output in self._run(hash_stream, self._suspects()):
            row = output.record
            if row.stream_digest is not None:
                self._rows.append(replace(row, time=time_after(self._rows.get(row.source).time)))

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

    def _suspects(self) -> Iterator[JobItem[ScanRow]]:
        """The files that may be duplicates. Some may be another shard's, or another input's."""
        keys = self._heads.suspects()
        if not keys:
            return
        for key, source in self._files:
            if key in keys:
                keys.remove(key)
                yield JobItem(source, key, self._rows.latest(key))
        for key in sorted(keys):
            if is_reopenable(key):
                yield JobItem(key, key, self._rows.latest(key))
