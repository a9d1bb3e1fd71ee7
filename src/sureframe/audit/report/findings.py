"""What a folder's scans and ledger say of a dataset, as one row for each file. No verdict that has lapsed is used."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from sureframe.audit.copies.families import find_copies
from sureframe.audit.listing import files_of
from sureframe.audit.outcomes import STATUSES
from sureframe.audit.report import lapses, merging
from sureframe.audit.report.known_rows import KnownRows
from sureframe.audit.report.leaks import Leaks, find_leaks
from sureframe.audit.report.near_duplicates import best_of
from sureframe.audit.report.tally import FILE_FLAGS, LAPSED, Tally
from sureframe.audit.scan.inputs import ScannedInput, name_of, scanned_inputs
from sureframe.audit.scan.row import ScanRow
from sureframe.audit.scan.row_store import ScanRows
from sureframe.audit.store import Files
from sureframe.errors import StorageError, SureframeError
from sureframe.ledger.ledger import Quarantine
from sureframe.manifests.manifest import Manifest
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, is_reopenable, is_url, key_of, resolve

_LISTED = (*STATUSES, LAPSED)


class Findings:
    """What is known of each file.

    ``manifest`` says which files and rows count. It gives a training run's ledger its labels, and the good files that
    it doesn't record. ``fresh`` takes only that many of the inputs that were scanned last, and trusts their rows
    without a look. Either way, every input that was scanned counts for leaks.
    """

    def __init__(self, folder: str, manifest: Manifest | None = None, *, fresh: int = 0) -> None:
        if not os.path.isdir(folder):
            raise FileNotFoundError(errno.ENOENT, "no such quarantine folder; a clean run makes none", folder)
        self.folder = os.path.abspath(folder)
        self.is_elsewhere = False
        """The folder knows of files, but of none in the manifest, as happens when a dataset has moved."""
        self._manifest = manifest
        self._ledger = Quarantine(folder)
        self._lapsed: set[str] = set()
        self._asked: set[str] = set()
        self._has_urls = False
        scanned = ScanRows(self.folder)
        self.is_scanned = not scanned.is_empty()
        self._inputs = _current_inputs(self.folder, scanned)
        self._input_sizes = {one.name: one.files for one in self._inputs}
        self._copies = find_copies(scanned.latest_rows())
        self.has_good_files = manifest is not None or self.is_scanned
        self._inputs = self._inputs[-fresh:]
        self._skipped: Counter[str] = Counter()
        for one in self._inputs:
            self._skipped.update(one.skipped)
        self._rows = KnownRows(scanned)
        if fresh:
            names = {one.name for one in self._inputs}
            self.leaks = self._leaks(self._rows, names)
            self._rows.keep_only(names)
            self.tally = Tally(self, self._copies, knows_spans=False)
            return
        self._holding = merging.merge_ledger(self._rows, self._ledger, has_manifest=manifest is not None)
        if manifest is None:
            self.tally = self._checked_tally()
            self.leaks = self._leaks(self._rows, self._input_sizes)
        else:
            self._keep_listed(manifest)
            self.tally = self._checked_tally()
        self._put_groups_in_order()

    @property
    def scanned_inputs(self) -> list[str]:
        return list(self._input_sizes)

    def __iter__(self) -> Iterator[ScanRow]:
        return (self._unless_lapsed(row) for row in self._rows if row.status in _LISTED)

    def row_of(self, key: str) -> ScanRow:
        """The file's row. If nothing is known of the file, that is as if its verdict had lapsed."""
        return self._unless_lapsed(self._rows.get(key) or ScanRow(source=key, status=LAPSED))

    def has_changed(self, source: SourceLike, row: ScanRow) -> bool:
        """For a source that its key can't open, such as a signed URL, so that its row could not be checked before."""
        if is_reopenable(row.source) or not is_url(row.source):
            return False
        if row.version is None and row.reason != "missing":
            return False
        try:
            return not row.to_entry().describes(resolve(source, RetryPolicy(retries=0)))
        except StorageError:
            return False

    def summary(self) -> dict[str, Any]:
        summary = self.tally.summary(self.leaks, is_scanned=self.is_scanned)
        return summary | {"skipped": dict(self._skipped), "inputs": self.scanned_inputs}

    def manifest(self) -> Manifest:
        """The dataset: the one given, or else the only one that was scanned."""
        if self._manifest is None:
            manifest = self._only_input().manifest()
            if self._has_urls:
                moved = merging.adopt_former_keys(self._rows, map(manifest.source, manifest))
                self._lapsed.update(key for former, key in moved.items() if former in self._lapsed)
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

    def _keep_listed(self, manifest: Manifest) -> None:
        with closing(files_of(manifest)) as files, closing(self._rows) as known:
            self._skipped = Counter(manifest.tally.skipped)
            merging.adopt_former_keys(known, (source for _, source in files))
            knows_any = next(iter(known), None) is not None
            self.is_elsewhere = knows_any and not any(map(known.get, files.each_key()))
            # A training run records only bad files, so there a file with no verdict counts as good.
            assumed = "ok"
            if self.is_scanned or self.is_elsewhere:
                assumed = LAPSED
            name = name_of(manifest)
            self._rows = merging.only_listed(known, name, files, assumed)
            if name in self._input_sizes:
                self._input_sizes[name] = len(files)
                self.leaks = self._leaks(known, {name}, files)
            else:
                self.leaks = Leaks(is_known=False)

    def _leaks(self, known: KnownRows, wanted: Collection[str], files: Files | None = None) -> Leaks:
        """Those that the wanted inputs have a part in. ``files`` has what the one wanted input lists now."""
        if len(self._input_sizes) < 2:
            # Lists in memory have one name, so they may have been a training set and a test set.
            return Leaks(is_known=self.is_scanned and not any(one.is_in_memory for one in self._inputs))

        def rows() -> Iterator[ScanRow]:
            for row in known:
                if row.status not in _LISTED:
                    continue
                if files is not None:
                    (name,) = wanted
                    listings = {**row.listings, name: files.rows(row.source)}
                    row = replace(row, shared_by={name: rows for name, rows in listings.items() if rows})
                    if not row.shared_by:
                        continue
                    if self._is_in_doubt(row) and lapses.has_lapsed(self._ledger, row):
                        self._lapsed.add(row.source)
                yield self._unless_lapsed(row)

        leaks = find_leaks(rows(), self._input_sizes, self._copies)
        remote = {side.clip.source for leak in leaks.found for side in leak.sides if is_url(side.clip.source)}
        if self._have_lapsed(remote, known):
            leaks = find_leaks(rows(), self._input_sizes, self._copies)
        leaks.found = [leak for leak in leaks.found if any(name in wanted for name in leak.inputs)]
        return leaks

    def _is_in_doubt(self, row: ScanRow) -> bool:
        """Whether the row may have lapsed. With no decoder, no file was looked at."""
        return row.decoder is not None and row.source not in self._holding

    def _have_lapsed(self, remote: set[str], rows: KnownRows) -> bool:
        """Ask after each of those files once, and say whether any has changed."""
        entries = [row.to_entry() for row in map(rows.get, remote - self._asked) if row is not None]
        self._asked |= remote
        lapsed = lapses.lapsed_among(self._ledger, entries)
        self._lapsed |= lapsed
        return bool(lapsed)

    def _checked_tally(self) -> Tally:
        """Every local file is looked at. Any other costs a request, so it is looked at only if it has a problem."""
        remote_problems: set[str] = set()

        def checked(row: ScanRow) -> ScanRow:
            is_remote = is_url(row.source)
            self._has_urls |= is_remote
            if not self._is_in_doubt(row):
                return row
            if lapses.has_lapsed(self._ledger, row):
                self._lapsed.add(row.source)
            elif is_remote and (row.status != "ok" or any(getattr(row, name) for name in FILE_FLAGS)):
                remote_problems.add(row.source)
            return self._unless_lapsed(row)

        knows_spans = self._manifest is not None
        tally = Tally(map(checked, self), self._copies, knows_spans=knows_spans)
        clips = [clip for group in tally.groups.values() for clip in group]
        clips += [copy.clip for group in tally.near_groups for copy in group]
        clips += [clip for clip, _ in tally.out_of_range]
        remote_problems.update(clip.source for clip in clips if is_url(clip.source))
        if self._have_lapsed(remote_problems, self._rows):
            return Tally(self, self._copies, knows_spans=knows_spans)
        return tally

    def _unless_lapsed(self, row: ScanRow) -> ScanRow:
        if row.source in self._lapsed:
            return row.with_only_status(LAPSED)
        return row

    def _put_groups_in_order(self) -> None:
        """Follow the manifest, since a clean one keeps each group's first row. A folder is read in name order."""
        tally = self.tally
        sources = {clip.source for group in tally.groups.values() for clip in group}
        sources.update(copy.clip.source for group in tally.near_groups for copy in group)
        positions = self._positions(sources)

        def place(source: str) -> tuple[int, list[str]]:
            member, _, archive = source.rpartition("::")
            return positions.get(source, len(positions)), [*archive.split("/"), member]

        for group in tally.groups.values():
            group.sort(key=lambda clip: place(clip.source))
        tally.groups = dict(
            sorted(tally.groups.items(), key=lambda item: (place(item[1][0].source), item[0]))
        )
        for copies in tally.near_groups:
            copies.sort(key=lambda copy: place(copy.clip.source))
        tally.near_groups.sort(key=lambda copies: place(copies[0].clip.source))
        for copies in tally.near_groups:
            copies.insert(0, copies.pop(copies.index(best_of(copies))))
        tally.out_of_range.sort(key=lambda found: found[0].source)
        for blank in tally.blanks.values():
            blank.sort()

    def _positions(self, sources: set[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        if not sources:
            return found
        with suppress(OSError, ValueError, SureframeError):  # A manifest may have gone since the scan.
            if self._manifest is None:
                manifests = [
                    one.manifest() for one in self._inputs if one.can_be_read and os.path.isfile(one.path)
                ]
            else:
                manifests = [self._manifest]
            for manifest in manifests:
                for key in map(key_of, map(manifest.source, manifest)):
                    if key in sources:
                        found.setdefault(key, len(found))
        return found


def _current_inputs(folder: str, scanned: ScanRows) -> list[ScannedInput]:
    """An input that has moved lists nothing under its old name. The last scan may have been killed before a row."""
    inputs = scanned_inputs(folder)
    listing = scanned.listing_inputs()
    return [one for one in inputs if one.name in listing or one.time == inputs[-1].time]
