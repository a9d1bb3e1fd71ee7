"""Audits a dataset, keeping one row a file beside the ledger."""

from __future__ import annotations

import functools
import os
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from sureframe import arguments
from sureframe.engine.settings import Folder, settings
from sureframe.jobs.examining import DEPTHS, STATUSES, Depth, examine
from sureframe.jobs.running import EngineName, JobPlacement, Progress, require_writable, run
from sureframe.jobs.store import Record, Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions, readable
from sureframe.quarantine.journal import Journal
from sureframe.storage.redaction import redact
from sureframe.storage.sources import key_of

FORMAT_VERSION = 1


def scan_journal(folder: str) -> Journal:
    """Rows are kept apart from the ledger, so that good files cost a training job nothing."""
    return Journal(os.path.join(folder, "scan"), "rows", FORMAT_VERSION)


def input_journal(folder: str) -> Journal:
    return Journal(os.path.join(folder, "scan"), "inputs", FORMAT_VERSION)


@dataclass(frozen=True)
class JobResult:
    counts: dict[str, int]
    """Files by status: ok, degraded, quarantined and unreachable. Those done by earlier runs count too."""
    reasons: dict[str, int]
    examined: int
    """Files that this run worked on. The others were unchanged since an earlier one."""
    seconds: float


class Count:
    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total, self._progress, self._started = total, progress, time.perf_counter()
        self._statuses: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()
        self._examined = 0
        if progress is not None:
            progress(0, total)

    def add(self, row: Record, *, examined: bool) -> None:
        self._statuses[row["status"]] += 1
        self._reasons.update(filter(None, [row.get("reason")]))
        self._examined += examined
        if self._progress is not None:
            self._progress(self._statuses.total(), self._total)

    def result(self) -> JobResult:
        counts = {status: self._statuses[status] for status in STATUSES}
        return JobResult(
            counts, dict(self._reasons.most_common()), self._examined, time.perf_counter() - self._started
        )


def after(previous: Record | None) -> float:
    """The time for a record that must outrank ``previous``, whatever machine's clock dated that."""
    return float(max(time.time(), previous["time"] + 0.001 if previous else 0))


def scan(
    source: Folder,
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
    format: ListFormat | None = None,
    **options: Any,
) -> JobResult:
    """Try each file of a folder or manifest, and record it in ``quarantine``. Safe to kill and run again.

    ``options`` are the Decoder's that bear on a verdict, such as ``timeout``, ``workers`` and ``on_damage``.
    """
    arguments.one_of("depth", depth, DEPTHS)
    placement = JobPlacement(engine, address, shard)
    chosen = settings(
        **{"backends": ("pyav",), "size": (32, 32), "fit": "stretch", **options}, quarantine=quarantine
    )
    manifest = Manifest(
        source, ManifestOptions(None if root is None else os.fsdecode(root), path, label, format=format)
    )
    folder, origin = chosen.quarantine, redact(manifest.path)
    if folder is None:
        raise ValueError("quarantine=None is not allowed: give the folder for the results")
    journal = scan_journal(folder)
    with closing(Store()) as files, closing(Store.of(journal)) as rows:
        # The whole input is read first, so that a bad line stops the job before any work.
        listed = 0
        for row in manifest:
            location, listed = manifest.locate(row), listed + 1
            if placement.takes(name := key_of(location)):
                files.add(
                    name, {"source": location, "name": name, "label": row.label and readable(row.label)}
                )
        if not listed:
            raise ValueError(f"{origin} has no videos")
        require_writable(journal.folder)
        reading = replace(manifest.options, root=redact(manifest.root))
        input_journal(folder).append({"source": origin, "time": time.time(), "reading": asdict(reading)})

        count = Count(len(files), progress)
        items = ({**item, "previous": rows.get(item["name"])} for item in files)
        for found in run(functools.partial(examine, depth), items, chosen, placement):
            unchanged, name = found.pop("unchanged", False), found["source"]
            place = {"input": origin, "label": (files.get(name) or {})["label"]}
            if not unchanged or any(found.get(key) != value for key, value in place.items()):
                journal.append(found | place | {"time": after(rows.get(name))})
            count.add(found, examined=not unchanged)
        for old in rows:
            name = old["source"]
            if (
                old.get("input") == origin
                and old.get("status") != "gone"
                and placement.takes(name)
                and not files.get(name)
            ):
                journal.append({"source": name, "status": "gone", "input": origin, "time": after(old)})
    return count.result()
