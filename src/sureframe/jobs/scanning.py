"""Audits a dataset, keeping one row a file beside the ledger."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, Unpack

from sureframe import arguments
from sureframe.engine.options import Folder, ScanOptions
from sureframe.engine.settings import make_settings
from sureframe.jobs import blanks
from sureframe.jobs.examining import DEPTHS, Depth, examine, hash_stream
from sureframe.jobs.listing import files_of
from sureframe.jobs.outcomes import JobResult, OutcomeCounts, Progress
from sureframe.jobs.running import EngineName, JobItem, JobPlacement, require_writable, workers
from sureframe.jobs.store import Record, Store
from sureframe.jobs.suspects import Heads
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions
from sureframe.quarantine.journal import Journal
from sureframe.storage.redaction import redact
from sureframe.storage.sources import is_reopenable, key_of

FORMAT_VERSION = 1
PLACE = ("input", "label", "rows")
"""The fields of a row that come from the manifest."""


def scan_journal(folder: str) -> Journal:
    """Rows are kept apart from the ledger, so that good files cost a training job nothing."""
    return Journal(os.path.join(folder, "scan"), "rows", FORMAT_VERSION)


def input_journal(folder: str) -> Journal:
    return Journal(os.path.join(folder, "scan"), "inputs", FORMAT_VERSION)


def time_after(previous: Record | None) -> float:
    """The time for a record that must outrank ``previous``, whatever machine's clock dated that."""
    return float(max(time.time(), previous["time"] + 0.001 if previous else 0))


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
        **options: Options of ``Decoder``, such as ``timeout``, ``workers`` and ``on_damage``.

    Returns:
        An object with ``counts`` by status, ``reasons``, the number of files ``examined``, and ``seconds``.

    Raises:
        ValueError: An argument is not allowed, or the manifest is ambiguous or empty.
        OSError: The source doesn't exist, or ``quarantine`` can't be written.
        BackendError: Workers can't start, or Ray is not installed.

    Example:
        >>> sureframe.scan("train.csv", "quarantine/").counts
        {'ok': 2, 'degraded': 0, 'quarantined': 1, 'unreachable': 0, 'failed': 0}
    """
    arguments.one_of("depth", depth, DEPTHS)
    placement = JobPlacement(engine, address, shard)
    defaults: dict[str, Any] = {"backends": ("pyav",), "size": blanks.SIZE, "fit": "stretch"}
    settings = make_settings(**{**defaults, **options}, quarantine=quarantine)
    manifest = Manifest(
        source,
        ManifestOptions(None if root is None else os.fsdecode(root), path, label, start, end, format),
        storage_options=settings.storage_options,
    )
    folder, origin = settings.quarantine, redact(manifest.path)
    if folder is None:
        raise ValueError("quarantine=None is not allowed: give the folder for the results")
    journal = scan_journal(folder)
    # The whole input is read first, so that a bad line stops the job before any work.
    with closing(files_of(manifest)) as files, closing(Store.of(journal)) as rows:
        require_writable(journal.folder)
        reading = replace(manifest.options, root=redact(manifest.root))
        is_in_memory = not isinstance(source, str | os.PathLike)
        how = {"reading": asdict(reading), "is_in_memory": is_in_memory}
        input_journal(folder).append({"source": origin, "time": time.time(), **how})

        counts, heads = OutcomeCounts(sum(map(placement.takes, files.each_key())), progress), Heads()
        items = (JobItem(video, key, rows.get(key)) for key, video in files if placement.takes(key))
        with workers(settings, placement) as run:
            for output in run(functools.partial(examine, depth), items):
                found, key = output.record, output.record["source"]
                place = {"input": origin, **listing(files.rows(key))}
                if not output.unchanged or any(found.get(name) != place.get(name) for name in PLACE):
                    rest = {name: value for name, value in found.items() if name not in PLACE}
                    journal.append(rest | place | {"time": time_after(rows.get(key))})
                counts.add(found, examined=not output.unchanged)
                heads.add(found)
            rows.update(journal)  # Other shards may have written rows meanwhile.
            for old in rows:
                key, was_listed = old["source"], old.get("input") == origin and old.get("status") != "gone"
                if was_listed and not is_in_memory and placement.takes(key) and not files.rows(key):
                    journal.append(
                        {"source": key, "status": "gone", "input": origin, "time": time_after(old)}
                    )
                else:
                    heads.compare(old)
            for output in run(hash_stream, _suspects(heads.suspects(), rows, manifest)):
                if not output.unchanged:
                    journal.append(output.record | {"time": time_after(output.record)})
    return counts.result()


def listing(rows: list[list[Any]]) -> Record:
    """The fields that say how a manifest lists a file. ``rows`` is left out if one row takes the whole file."""
    return {"label": rows[0][0]} | ({} if rows == [[rows[0][0], 0.0, None]] else {"rows": rows})


def _suspects(keys: set[str], rows: Store, manifest: Manifest) -> Iterator[JobItem]:
    """The files with those keys. Some may be another shard's, or from an earlier scan of another input."""
    for row in manifest if keys else ():
        if (key := key_of(source := manifest.source(row))) in keys:
            keys.remove(key)
            yield JobItem(source, key, rows.get(key))
    yield from (JobItem(key, key, rows.get(key)) for key in sorted(keys) if is_reopenable(key))
