"""Reads a job's whole input before any work, so that a fault in it stops the job at once."""

from __future__ import annotations

from typing import Any

from sureframe.jobs.store import Files
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Row, readable
from sureframe.storage.redaction import redact
from sureframe.storage.sources import key_of


def listed(row: Row) -> list[Any]:
    """A manifest's row as a scan stores it: the label, and the span's start and end."""
    return [row.label and readable(row.label), *(row.segment[:2] if row.segment else (0.0, None))]


def files_of(manifest: Manifest) -> Files:
    """Each distinct file, with the rows that list it. Raises ValueError if there is none."""
    files = Files()
    try:
        for row in manifest:
            source = manifest.source(row)
            files.add(key_of(source), source, listed(row))
        if not len(files):
            raise ValueError(f"{redact(manifest.path)} has no videos")
    except BaseException:
        files.close()
        raise
    return files
