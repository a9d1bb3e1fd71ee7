"""One row for each file that scans have met, with what a report lays over them."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator
from dataclasses import replace

from sureframe.audit.scan.row import GONE, ScanRow
from sureframe.audit.scan.row_store import ScannedFile, ScanRows
from sureframe.audit.store import ListedRow, Store, as_blob


class KnownRows:
    """The scans' rows are read where they lie, since copying a million would cost more than reporting on them."""

    def __init__(self, scanned: ScanRows | None = None) -> None:
        self._scanned = scanned
        self._only_inputs: Collection[str] | None = None
        self._changed = Store[ScanRow]()

    def __iter__(self) -> Iterator[ScanRow]:
        """In the order of their keys."""
        scanned = map(self._merged, self._scanned or ())
        last = None
        # Of two rows with one key, the merge gives the changed one first.
        for row in heapq.merge(self._changed.by_name(), scanned, key=lambda row: as_blob(row.source)):
            if row.source != last:
                yield row
            last = row.source

    def get(self, key: str) -> ScanRow | None:
        row = self._changed.get(key)
        if row is not None or self._scanned is None:
            return row
        file = self._scanned.get(key)
        if not file.is_known:
            return None
        return self._merged(file)

    def keep_only(self, inputs: Collection[str]) -> None:
        """Leave out what other inputs list."""
        self._only_inputs = inputs

    def put(self, row: ScanRow) -> None:
        self._changed.put(row.source, row)

    def close(self) -> None:
        self._changed.close()
        if self._scanned is not None:
            self._scanned.close()

    def _merged(self, file: ScannedFile) -> ScanRow:
        """A span that two inputs take is listed once, since it is not a duplicate."""
        rows = [row for row in file.rows if self._only_inputs is None or row.input in self._only_inputs]
        if not rows:  # Its time tells a ledger's entry from before it went from one since.
            return ScanRow(source=file.key, status=GONE, time=file.time)
        if len(rows) == 1:
            return rows[0]
        listed: list[ListedRow] = []
        for row in rows:
            spans = {(one.start, one.end) for one in listed}
            listed += [one for one in row.listed if (one.start, one.end) not in spans]
        return replace(rows[0], listed=tuple(listed), shared_by={row.input: row.listed for row in rows})
