"""Lays the ledger's entries and a manifest's rows over the rows that scans have stored."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from sureframe.audit.outcomes import failure
from sureframe.audit.report import lapses
from sureframe.audit.report.known_rows import KnownRows
from sureframe.audit.report.tally import LAPSED
from sureframe.audit.scan.row import GONE, ScanRow
from sureframe.audit.store import Files, Store
from sureframe.errors import StorageError
from sureframe.ledger.entry import Entry
from sureframe.ledger.ledger import Quarantine
from sureframe.manifests.rows import FailedRow
from sureframe.storage.local_file import FileVersion
from sureframe.storage.members.listed import ListedMember
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, resolve


def merge_ledger(rows: KnownRows, ledger: Quarantine, *, has_manifest: bool) -> set[str]:
    """An entry that is newer than the scan's row replaces its verdict, as training may have met damage since.

    Returns the sources whose verdicts were found to hold, and need no second look.
    """
    newer = []
    for entry in ledger.entries(None):
        row = rows.get(entry.source)
        if row is None or entry.time > row.time:
            newer.append(entry)
        elif entry.status == row.status and _is_same_version(entry, row):
            # The fingerprint tells a file whose ctime alone has changed from one whose content has.
            fingerprint = row.fingerprint or entry.fingerprint
            rows.put(replace(row, fingerprint=fingerprint, salvageable=entry.salvageable))
    lapsed = lapses.lapsed_among(ledger, [entry for entry in newer if entry.status != "released"])
    holding = set()
    for entry in newer:
        row = rows.get(entry.source)
        if entry.status == "released":
            if row is not None and row.status not in ("ok", GONE):
                rows.put(row.with_only_status(LAPSED))
        elif entry.source in lapsed:
            # With a manifest, a bad file that was replaced is like any other that training has not met.
            is_in_doubt = not has_manifest or not entry.has_same_rules()
            if row is None and entry.status != "ok" and is_in_doubt:
                rows.put(ScanRow(source=entry.source, status=LAPSED))
        elif row is not None or entry.status != "ok":
            rows.put(_with_verdict(row, entry, ledger))
            holding.add(entry.source)
    return holding


def only_listed(known: KnownRows, input_name: str, files: Files, assumed_status: str) -> KnownRows:
    """The rows of a manifest's files, with its labels and spans."""
    rows = KnownRows()
    for key, source in files:
        row = known.get(key)
        if isinstance(source, FailedRow):
            row = ScanRow(source=key, **failure(StorageError(source.reason, source.message)))
        elif row is None or row.status == GONE:
            row = ScanRow(source=key, status=assumed_status)
        rows.put(replace(row, input=input_name, listed=files.rows(key), shared_by=None))
    return rows


def adopt_former_keys(rows: KnownRows, sources: Iterable[SourceLike]) -> dict[str, str]:
    """Move each row that is under a URL's former key, unless several of those sources had that key.

    Returns the present key for each former one that was moved.
    """
    moved = {}
    with closing(Store[tuple[str, str | None]]()) as claims:
        for location in sources:
            if not isinstance(location, str | ListedMember):
                continue
            source = resolve(location, RetryPolicy())
            for former in source.former_keys:
                earlier = claims.get(former)
                if earlier is None or earlier == (former, source.key):
                    claims.put(former, (former, source.key))
                else:
                    claims.put(former, (former, None))
        for former, key in claims:
            row = rows.get(former)
            if key is None or row is None or row.status == GONE:
                continue
            if rows.get(key) is None:
                rows.put(replace(row, source=key))
                moved[former] = key
            rows.put(replace(row, status=GONE))
    return moved


def _with_verdict(row: ScanRow | None, entry: Entry, ledger: Quarantine) -> ScanRow:
    """The row's findings stay only if they are about the same file as the entry."""
    if row is None:
        row = ScanRow(source=entry.source, status=entry.status)
    reason = None
    if entry.reason is not None:
        reason = str(entry.reason)
    if entry.size is not None:
        if not _is_same_version(entry, row) or lapses.has_lapsed(ledger, row):
            row = row.with_only_status(entry.status)
        version = FileVersion(entry.size, entry.mtime, entry.ctime)
        row = replace(row, version=version, fingerprint=entry.fingerprint)
    return replace(
        row,
        status=entry.status,
        reason=reason,
        message=entry.message,
        terms=entry.terms,
        decoder=entry.decoder,
        salvageable=entry.salvageable,
    )


def _is_same_version(entry: Entry, row: ScanRow) -> bool:
    return row.version is not None and (entry.size, entry.mtime) == (row.version.size, row.version.mtime)
