"""What a folder's scans and ledger say of a dataset, as one row for each file. No verdict that has lapsed is used."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from sureframe.audit.listing import files_of
from sureframe.audit.outcomes import STATUSES
from sureframe.audit.report import lapses, merging
from sureframe.audit.report.known_rows import KnownRows
from sureframe.audit.report.tally import FILE_FLAGS, LAPSED, Tally
from sureframe.audit.scan.inputs import ScannedInput, scanned_inputs
from sureframe.audit.scan.row import ScanRow
from sureframe.audit.scan.row_store import ScanRows
from sureframe.errors import StorageError, SureframeError
from sureframe.ledger.ledger import Quarantine
from sureframe.manifests.manifest import Manifest
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, is_reopenable, is_url, key_of, resolve

_LISTED = (*STATUSES, LAPSED)


class Findings:
    """What is known of each file.

    ``manifest`` says which files and rows count. It gives a training run's ledger its labels, and the good files that
    it doesn't record. ``is_fresh`` takes only the input that was scanned last, and trusts its rows without a look.
    """

    def __init__(self, folder: str, manifest: Manifest | None = None, *, is_fresh: bool = False) -> None:
        if not os.path.isdir(folder):
            raise FileNotFoundError(errno.ENOENT, "no such quarantine folder; a clean run makes none", folder)
        self.folder = os.path.abspath(folder)
        self.is_elsewhere = False
        """The folder knows of files, but of none in the manifest, as happens when a dataset has moved."""
        self._manifest = manifest
        self._ledger = Quarantine(folder)
        self._lapsed: set[str] = set()
        self._has_urls = False
        scanned = ScanRows(self.folder)
        self.is_scanned = not scanned.is_empty()
        self._inputs = _current_inputs(self.folder, scanned)
        only_input = None
        if is_fresh and self._inputs:
            self._inputs = self._inputs[-1:]
            only_input = self._inputs[0].name
        self._rows = KnownRows(scanned, only_input)
        self._skipped: Counter[str] = Counter()
        for one in self._inputs:
            self._skipped.update(one.skipped)
        self.has_good_files = manifest is not None or self.is_scanned
        if is_fresh:
            self.tally = Tally(self, knows_spans=False)
            return
        holding = merging.merge_ledger(self._rows, self._ledger, has_manifest=manifest is not None)
        if manifest is not None:
            self._keep_listed(manifest)
        self.tally = self._checked_tally(holding)
        self._put_groups_in_order()

    def __iter__(self) -> Iterator[ScanRow]:
        return (self._unless_lapsed(row) for row in self._rows if row.status in _LISTED)

    def row_for(self, source: SourceLike) -> ScanRow:
        """The file's row. If nothing is known of the file, that is as if its verdict had lapsed."""
        key = key_of(source)
        return self._unless_lapsed(self._rows.get(key) or ScanRow(source=key, status=LAPSED))

    def label_of(self, key: str) -> str | None:
        row = self._rows.get(key)
        if row is None:
            return None
        return row.label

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
        return self.tally.summary(is_scanned=self.is_scanned) | {"skipped": dict(self._skipped)}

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
            self._rows = merging.only_listed(known, files, assumed)

    def _checked_tally(self, holding: set[str]) -> Tally:
        """Every local file is looked at. Any other costs a request, so it is looked at only if it has a problem."""
        remote_problems: set[str] = set()

        def checked(row: ScanRow) -> ScanRow:
            is_remote = is_url(row.source)
            self._has_urls |= is_remote
            if row.decoder is None or row.source in holding:  # With no decoder, no file was looked at.
                return row
            if lapses.has_lapsed(self._ledger, row):
                self._lapsed.add(row.source)
            elif is_remote and (row.status != "ok" or any(getattr(row, name) for name in FILE_FLAGS)):
                remote_problems.add(row.source)
            return self._unless_lapsed(row)

        knows_spans = self._manifest is not None
        tally = Tally(map(checked, self), knows_spans=knows_spans)
        clips = [clip for group in tally.groups.values() for clip in group]
        clips += [clip for clip, _ in tally.out_of_range]
        remote_problems.update(clip.source for clip in clips if is_url(clip.source))
        entries = [row.to_entry() for row in map(self._rows.get, remote_problems) if row is not None]
        lapsed = lapses.lapsed_among(self._ledger, entries)
        if not lapsed:
            return tally
        self._lapsed |= lapsed
        return Tally(self, knows_spans=knows_spans)

    def _unless_lapsed(self, row: ScanRow) -> ScanRow:
        if row.source in self._lapsed:
            return row.with_only_status(LAPSED)
        return row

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
    """An input that has moved lists nothing under its old name. The last may have been killed before it listed any."""
    inputs = scanned_inputs(folder)
    listing = scanned.listing_inputs()
    return [one for one in inputs if one.name in listing or one is inputs[-1]]
