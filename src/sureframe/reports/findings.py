"""Merges a scan's rows with the ledger, into one row for each file. No verdict that has lapsed is used."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from sureframe.errors import StorageError, SureframeError
from sureframe.jobs.listing import listed
from sureframe.jobs.outcomes import STATUSES
from sureframe.jobs.scanning import PLACE, input_journal, listing, scan_journal
from sureframe.jobs.store import Files, Record, Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions
from sureframe.quarantine.entry import Entry
from sureframe.quarantine.ledger import Quarantine
from sureframe.reports import lapses
from sureframe.reports.tally import FILE_FLAGS, LAPSED, Tally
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
        self.folder, self._manifest, self._ledger = os.path.abspath(folder), manifest, Quarantine(folder)
        self._rows = Store.of(scan_journal(folder))
        self._is_scanned = len(self._rows) > 0
        self.has_good_files = manifest is not None or self._is_scanned
        self.is_elsewhere = False
        """The folder knows of files, but of none in the manifest, as happens when a dataset has moved."""
        self.unknown_rows = 0
        """How many rows of a clean manifest name a file that the folder says nothing of."""
        self._lapsed: set[str] = set()
        if is_fresh:
            origin = (self._last_input or {}).get("source")
            self.tally = Tally(row for row in self._rows if row.get("input") == origin and _is_listed(row))
            return
        self._merge_ledger()
        if manifest is not None:
            self._adopt_former_keys(manifest)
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
        return self.tally.summary(is_scanned=self._is_scanned)

    def manifest(self) -> Manifest:
        """The dataset: the one given, or else the one scanned last."""
        if self._manifest is None:
            self._adopt_former_keys(manifest := self._scanned_manifest())
            self._manifest = manifest
        return self._manifest

    def close(self) -> None:
        self._rows.close()

    @functools.cached_property
    def _last_input(self) -> Record | None:
        with closing(Store.of(input_journal(self.folder))) as inputs:
            return max(inputs, key=lambda record: float(record["time"]), default=None)

    def _scanned_manifest(self) -> Manifest:
        if (last := self._last_input) is None or last.get("is_in_memory"):
            raise ValueError(
                f"{self.folder} holds no scan of a file or folder, so it doesn't say what the dataset is: give --input"
            )
        return Manifest(last["source"], ManifestOptions(**last["reading"]))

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
                if found is None and entry.status != "ok" and self._manifest is None:
                    self._rows.put(entry.source, {"source": entry.source, "status": LAPSED})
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
        """Keep only the manifest's files, with its labels and spans. A file that has no verdict counts as good."""
        known, self._rows = self._rows, Store()
        with closing(known), closing(Files()) as files:
            for one in manifest:
                files.add(key_of(manifest.source(one)), "", listed(one))
            self.is_elsewhere = len(known) > 0
            for position, (name, _) in enumerate(files):
                row = known.get(name) or {}
                self.is_elsewhere &= not row
                if not _is_listed(row):
                    row = {"source": name, "status": "ok", "is_checked": True}
                row.pop("rows", None)
                self._rows.put(name, row | listing(files.rows(name)) | {"position": position})

    def _adopt_former_keys(self, manifest: Manifest) -> None:
        """Move each row that is under a URL's former key, unless several of the manifest's sources had that key."""
        with closing(Store()) as claims:
            for location in filter(is_url, map(manifest.locate, manifest)):
                if former := (source := resolve(location, RetryPolicy())).former_key:
                    earlier = claims.get(former)
                    is_only = earlier is None or earlier["key"] == source.key
                    claims.put(former, {"former": former, "key": source.key if is_only else None})
            for claim in claims:
                if claim["key"] and (row := self._rows.get(claim["former"])):
                    self._rows.add(claim["key"], self._unless_lapsed(row) | {"source": claim["key"]})
                    self._rows.put(claim["former"], row | {"status": "gone"})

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
        origin = (self._last_input or {}).get("source", "")
        if sources and (self._manifest is not None or not (is_url(origin) or os.path.isdir(origin))):
            with suppress(OSError, ValueError, SureframeError):  # The manifest may have gone since the scan.
                manifest = self._manifest or self._scanned_manifest()
                for key in map(key_of, map(manifest.source, manifest)):
                    if key in sources:
                        found.setdefault(key, len(found))
        return found


def _is_listed(row: Record) -> bool:
    return row.get("status") in _LISTED


def _is_same_version(entry: Entry, row: Record) -> bool:
    return entry.size is not None and (entry.size, entry.mtime) == (row.get("size"), row.get("mtime"))


def _bare(row: Record) -> Record:
    """The row without anything that was learnt from the file."""
    return {name: row[name] for name in ("source", *PLACE) if name in row}
