"""Merges a scan's rows with the ledger, into one row for each file. No verdict that has lapsed is used."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from sureframe.errors import StorageError, SureframeError
from sureframe.jobs.listing import files_of
from sureframe.jobs.outcomes import STATUSES, failure
from sureframe.jobs.scan_inputs import ScannedInput, scanned_inputs
from sureframe.jobs.scan_rows import GONE, PLACE, ScanRows, listed_rows, listing
from sureframe.jobs.store import Record, Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import FailedRow
from sureframe.quarantine.entry import Entry
from sureframe.quarantine.ledger import Quarantine
from sureframe.reports import lapses
from sureframe.reports.tally import FILE_FLAGS, LAPSED, Tally
from sureframe.storage.members import ListedMember
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, is_reopenable, is_url, key_of, resolve

_LISTED = (*STATUSES, LAPSED)
_OF_THE_ENTRY = ("status", "message", "terms", "decoder", "salvageable")


class Findings:
    """What is known of each file.

    ``manifest`` says which files and rows count. It gives a training run's ledger its labels, and the good files that
    it doesn't record. ``is_fresh`` takes only the input that was scanned last, and trusts its rows without a look.
    """

    def __init__(self, folder: str, manifest: Manifest | None = None, *, is_fresh: bool = False) -> None:
        if not os.path.isdir(folder):
            raise FileNotFoundError(errno.ENOENT, "no such quarantine folder; a clean run makes none", folder)
        self.folder = os.path.abspath(folder)
        self._manifest = manifest
        self._ledger = Quarantine(folder)
        self._rows = Store()
        self._lapsed: set[str] = set()
        self._inputs = scanned_inputs(self.folder)
        """Those that count."""
        self._skipped: Counter[str] = Counter()
        self.is_scanned = False
        self.is_elsewhere = False
        """The folder knows of files, but of none in the manifest, as happens when a dataset has moved."""
        self._read_scans(self._inputs[-1].name if is_fresh and self._inputs else None)
        self.has_good_files = manifest is not None or self.is_scanned
        if is_fresh:
            self.tally = Tally(filter(_is_listed, self._rows))
            return
        self._merge_ledger()
        if manifest is not None:
            self._keep_listed(manifest)
        self.tally = self._checked_tally()
        self._put_groups_in_order()

    def __iter__(self) -> Iterator[Record]:
        return map(self._unless_lapsed, filter(_is_listed, self._rows.by_name()))

    def row_for(self, source: SourceLike) -> Record:
        """The file's row. If nothing is known of the file, the row has only its ``source``."""
        key = key_of(source)
        return self._unless_lapsed(self._rows.get(key) or {"source": key})

    def label_of(self, key: str) -> str | None:
        return (self._rows.get(key) or {}).get("label")

    def has_changed(self, source: SourceLike, row: Record) -> bool:
        """For a source that its key can't open, such as a signed URL, so that its row could not be checked before."""
        if is_reopenable(row["source"]) or not is_url(row["source"]):
            return False
        with suppress(StorageError):
            found, entry = resolve(source, RetryPolicy(retries=0)), Entry.from_record(row)
            return not entry.describes(found) and (entry.size is not None or entry.reason == "missing")
        return False

    def summary(self) -> dict[str, Any]:
        return self.tally.summary(is_scanned=self.is_scanned) | {"skipped": dict(self._skipped)}

    def manifest(self) -> Manifest:
        """The dataset: the one given, or else the only one that was scanned."""
        if self._manifest is None:
            manifest = self._only_input().manifest()
            if any(is_url(row["source"]) for row in self._rows):
                self._adopt_former_keys(map(manifest.source, manifest))
            self._manifest = manifest
        return self._manifest

    def close(self) -> None:
        self._rows.close()

    def _only_input(self) -> ScannedInput:
        if len(self._inputs) > 1:
            names = ", ".join(scanned.name for scanned in self._inputs)
            raise ValueError(
                f"{self.folder} holds scans of several inputs ({names}): choose one with --input"
            )
        if not self._inputs or self._inputs[0].is_in_memory:
            raise ValueError(
                f"{self.folder} holds no scan of a file or folder, so it doesn't say what the dataset is: give --input"
            )
        if not self._inputs[0].can_be_read:
            raise ValueError(
                f"the credentials of {self._inputs[0].name} are not stored: give --input and --root as for the scan"
            )
        return self._inputs[0]

    def _read_scans(self, only_input: str | None) -> None:
        listing_inputs = set()
        with closing(ScanRows(self.folder)) as scanned:
            for file in scanned:
                self.is_scanned = True
                rows = [row for row in file.rows if only_input in (None, row.get("input"))]
                listing_inputs.update(row.get("input") for row in rows)
                if rows:
                    self._rows.put(file.key, _merged(rows))
                else:  # Its time tells a ledger's entry from before it went from one since.
                    self._rows.put(file.key, {"source": file.key, "status": GONE, "time": file.time})
        # An input that has moved lists nothing under its old name. One whose scan was killed at once lists nothing yet.
        self._inputs = [one for one in self._inputs if one.name in listing_inputs or one is self._inputs[-1]]
        for one in self._inputs:
            self._skipped.update(one.skipped)

    def _merge_ledger(self) -> None:
        """An entry that is newer than the scan's row replaces its verdict, as training may have met damage since."""
        newer = []
        for entry in self._ledger.entries(None):
            row = self._rows.get(entry.source) or {"time": 0}
            if entry.time > row["time"]:
                newer += [] if entry.status == "released" and row.get("status") == "ok" else [entry]
            elif entry.status == row.get("status") and _is_same_version(entry, row):
                # The fingerprint tells a file whose ctime alone has changed from one whose content has.
                known = {"fingerprint": entry.fingerprint, "salvageable": entry.salvageable}
                self._rows.put(entry.source, known | row)
        lapsed = lapses.lapsed_among(self._ledger, [entry for entry in newer if entry.status != "released"])
        for entry in newer:
            found = self._rows.get(entry.source)
            if entry.source in lapsed:
                # With a manifest, a bad file that was replaced is like any other that training has not met.
                is_in_doubt = self._manifest is None or not entry.has_same_rules()
                if found is None and entry.status != "ok" and is_in_doubt:
                    self._rows.put(entry.source, {"source": entry.source, "status": LAPSED})
            elif entry.status == "released":
                if found is not None and _is_listed(found):
                    self._rows.put(entry.source, _bare(found) | {"status": LAPSED})
            elif found is not None or entry.status != "ok":
                self._rows.put(entry.source, self._with_verdict(found, entry))

    def _with_verdict(self, row: Record | None, entry: Entry) -> Record:
        """The row's facts stay only if they are about the same file as the entry."""
        row = row or {"source": entry.source}
        if "size" in row and entry.size is not None:
            row = (
                row
                if _is_same_version(entry, row) and not lapses.has_lapsed(self._ledger, row)
                else _bare(row)
            )
        version = ("size", "mtime", "ctime", "fingerprint") if entry.size is not None else ()
        verdict = {name: getattr(entry, name) for name in (*_OF_THE_ENTRY, *version)}
        return row | verdict | {"reason": entry.reason and str(entry.reason), "is_checked": True}

    def _keep_listed(self, manifest: Manifest) -> None:
        """Keep only the manifest's files, with its labels and spans."""
        with closing(files_of(manifest)) as files:
            self._skipped = Counter(manifest.tally.skipped)
            self._adopt_former_keys(source for _, source in files)
            known = self._rows
            self._rows = Store()
            with closing(known):
                self.is_elsewhere = len(known) > 0 and all(known.get(key) is None for key in files.each_key())
                # A training run records only bad files, so there a file with no verdict counts as good.
                assumed = LAPSED if self.is_scanned or self.is_elsewhere else "ok"
                for position, (key, source) in enumerate(files):
                    row = known.get(key) or {}
                    if isinstance(source, FailedRow):
                        verdict = failure(StorageError(source.reason, source.message))
                        row = {"source": key, **verdict, "is_checked": True}
                    elif not _is_listed(row):
                        row = {"source": key, "status": assumed, "is_checked": True}
                    row.pop("rows", None)
                    row.pop("row_count", None)
                    self._rows.put(key, row | listing(files.rows(key)) | {"position": position})

    def _adopt_former_keys(self, sources: Iterable[SourceLike]) -> None:
        """Move each row that is under a URL's former key, unless several of those sources had that key."""
        with closing(Store()) as claims:
            for location in sources:
                if not isinstance(location, str | ListedMember):
                    continue
                source = resolve(location, RetryPolicy())
                for former in source.former_keys:
                    earlier = claims.get(former)
                    is_only = earlier is None or earlier["key"] == source.key
                    claims.put(former, {"former": former, "key": source.key if is_only else None})
            for claim in claims:
                row = self._rows.get(claim["former"])
                if claim["key"] and row is not None and _is_listed(row):
                    self._rows.add(claim["key"], self._unless_lapsed(row) | {"source": claim["key"]})
                    self._rows.put(claim["former"], row | {"status": GONE})

    def _checked_tally(self) -> Tally:
        """Every local file is looked at. Any other costs a request, so it is looked at only if it has a problem."""
        suspects: set[str] = set()

        def checked(row: Record) -> Record:
            if row.get("is_checked") or row["status"] == LAPSED:
                return row
            if lapses.has_lapsed(self._ledger, row):
                self._lapsed.add(row["source"])
            elif not lapses.is_local(row) and (row["status"] != "ok" or any(map(row.get, FILE_FLAGS))):
                suspects.add(row["source"])
            return self._unless_lapsed(row)

        tally = Tally(map(checked, filter(_is_listed, self._rows)))
        clips = [
            *(clip for group in tally.groups.values() for clip in group),
            *(c for c, _ in tally.out_of_range),
        ]
        suspects.update(clip.source for clip in clips if is_url(clip.source))
        entries = [Entry.from_record(row) for row in map(self._rows.get, suspects) if row]
        if lapsed := lapses.lapsed_among(self._ledger, entries):
            self._lapsed |= lapsed
            return Tally(self)
        return tally

    def _unless_lapsed(self, row: Record) -> Record:
        return _bare(row) | {"status": LAPSED} if row["source"] in self._lapsed else row

    def _put_groups_in_order(self) -> None:
        """Follow the manifest, since a clean one keeps each group's first row. A folder is read in name order."""
        tally = self.tally
        positions = self._positions({clip.source for group in tally.groups.values() for clip in group})

        def place(source: str) -> tuple[int, list[str]]:
            member, _, archive = source.rpartition("::")
            return positions.get(source, len(positions)), [*archive.split("/"), member]

        for group in tally.groups.values():
            group.sort(key=lambda clip: place(clip.source))
        tally.groups = dict(
            sorted(tally.groups.items(), key=lambda item: (place(item[1][0].source), item[0]))
        )
        tally.out_of_range.sort(key=lambda found: found[0].source)
        for sources in tally.blanks.values():
            sources.sort()

    def _positions(self, sources: set[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        if not sources:
            return found
        manifests = [] if self._manifest is None else [self._manifest]
        with suppress(OSError, ValueError, SureframeError):  # A manifest may have gone since the scan.
            if self._manifest is None:
                manifests = [
                    one.manifest() for one in self._inputs if one.can_be_read and os.path.isfile(one.path)
                ]
            for manifest in manifests:
                for key in map(key_of, map(manifest.source, manifest)):
                    if key in sources:
                        found.setdefault(key, len(found))
        return found


def _merged(rows: list[Record]) -> Record:
    """One row for a file that several inputs list. A span that two of them take is not a duplicate."""
    if len(rows) == 1:
        return rows[0]
    merged: list[list[Any]] = []
    for row in rows:
        spans = {(start, end) for _, start, end in merged}
        merged += [listed for listed in listed_rows(row) if (listed[1], listed[2]) not in spans]
    row_count = sum(len(listed_rows(row)) for row in rows)
    return rows[0] | listing(merged) | {"row_count": row_count}


def _is_listed(row: Record) -> bool:
    return row.get("status") in _LISTED


def _is_same_version(entry: Entry, row: Record) -> bool:
    return entry.size is not None and (entry.size, entry.mtime) == (row.get("size"), row.get("mtime"))


def _bare(row: Record) -> Record:
    """The row without anything that was learnt from the file."""
    return {name: row[name] for name in ("source", "row_count", *PLACE) if name in row}
