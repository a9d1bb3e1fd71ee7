"""Reads a job's whole input before any work, so that a fault in it stops the job at once."""

from __future__ import annotations

from sureframe.audit.store import Files, ListedRow
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions, Row
from sureframe.options.settings import Settings
from sureframe.storage.sources import key_of


def job_manifest(source: object, reading: ManifestOptions, settings: Settings) -> Manifest:
    return Manifest(
        source, reading, storage_options=settings.storage_options, retry_policy=settings.retry_policy
    )


def listed(row: Row) -> ListedRow:
    if row.segment is None:
        return ListedRow(row.label)
    return ListedRow(row.label, row.segment.start, row.segment.end)


def files_of(*manifests: Manifest) -> Files:
    """Each distinct file, with the rows that list it. Raises ValueError if a manifest has none."""
    files = Files()
    try:
        for number, manifest in enumerate(manifests):
            is_empty = True
            for row in manifest:
                source = manifest.source(row)
                files.add(key_of(source), source, listed(row), number)
                is_empty = False
            if is_empty:
                raise manifest.no_videos()
    except BaseException:
        files.close()
        raise
    return files
