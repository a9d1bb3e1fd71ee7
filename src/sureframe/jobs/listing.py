"""Reads a job's whole input before any work, so that a fault in it stops the job at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sureframe.engine.settings import Settings
from sureframe.jobs.store import Files, Record
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions, Row
from sureframe.quarantine.former_records import former_record
from sureframe.storage.sources import SourceLike, key_of, resolve


def job_manifest(source: object, reading: ManifestOptions, settings: Settings) -> Manifest:
    return Manifest(
        source, reading, storage_options=settings.storage_options, retry_policy=settings.retry_policy
    )


def listed(row: Row) -> list[Any]:
    """A manifest's row as a scan stores it: the label, and the span's start and end."""
    if row.segment is None:
        return [row.label, 0.0, None]
    return [row.label, row.segment.start, row.segment.end]


def former_record_of(
    source: SourceLike, settings: Settings, look_up: Callable[[str], Record | None]
) -> Record | None:
    """What an earlier release stored about this very object under another key."""
    policy = replace(settings.retry_policy, retries=0)
    return former_record(resolve(source, policy, settings.storage_options), look_up)


def files_of(manifest: Manifest) -> Files:
    """Each distinct file, with the rows that list it. Raises ValueError if there is none."""
    files = Files()
    try:
        for row in manifest:
            source = manifest.source(row)
            files.add(key_of(source), source, listed(row))
        if not len(files):
            raise manifest.no_videos()
    except BaseException:
        files.close()
        raise
    return files
