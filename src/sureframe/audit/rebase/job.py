"""Carries a quarantine folder's verdicts and scan rows over to a dataset that has moved or been copied.

Lines are only added. The new place gets all of its lines before those of the old place are cancelled, so a run that
is killed loses nothing, and the next one finishes the work.
"""

from __future__ import annotations

import errno
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sureframe.audit.outcomes import Progress
from sureframe.audit.rebase.moved_inputs import moved_inputs, stale_input
from sureframe.audit.rebase.relocation import Relocation
from sureframe.audit.rebase.same_file import Match, Recogniser, version_of_entry
from sureframe.audit.runner import require_writable
from sureframe.audit.scan.examine_file import DEPTHS, depth_of
from sureframe.audit.scan.inputs import input_journal
from sureframe.audit.scan.row import GONE, ScanRow
from sureframe.audit.scan.row_store import ScanRows, scan_journal, time_after
from sureframe.audit.store import Store
from sureframe.errors import Reason, StorageError
from sureframe.ledger.entry import Entry
from sureframe.ledger.ledger import Quarantine, ledger_journal
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileVersion
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import is_url, resolve

T = TypeVar("T")

_BATCH = 256
_THREADS = 8
_MOST_UNREACHABLE = 3
_TICK = 0.001


@dataclass(frozen=True)
class RebaseResult:
    counts: dict[str, int]
    """Files by what was found at the new place."""
    stale_input: str | None
    """The manifest or folder that was scanned last, if it still leads to the old place."""


@dataclass(frozen=True)
class _Records:
    """What the folder says of one key."""

    key: str
    rows: list[ScanRow]
    """One for each input that lists the file, the latest first."""
    entry: Entry | None
    time: float
    """Of the latest line, even one that cancels, which a new one must outrank."""

    @property
    def row(self) -> ScanRow | None:
        return next(iter(self.rows), None)


@dataclass(frozen=True)
class _Move:
    old: _Records
    found: Source
    there: _Records


@dataclass(frozen=True)
class _Outcome:
    match: Match
    rows: list[ScanRow] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    has_left: bool = True
    """The records at the old place are to be cancelled."""


@dataclass(frozen=True)
class _Left:
    """What is to be cancelled under an old key."""

    key: str
    time: float
    has_rows: bool
    has_entry: bool


def rebase(
    folder: str,
    old: str,
    new: str,
    *,
    keep: bool = False,
    quick: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> RebaseResult:
    """Raises ValueError or OSError, with nothing written, if no record is under ``old`` or no file is at ``new``."""
    places = Relocation(old, new)
    if not is_url(places.new) and not os.path.exists(places.new):
        raise FileNotFoundError(
            errno.ENOENT, "no such folder or file; move or copy the dataset first", places.new
        )
    ledger = ledger_journal(folder)
    journal = scan_journal(folder)
    counts = dict.fromkeys(map(str, Match), 0)
    recogniser = Recogniser(quick=quick, storage_options=storage_options or {})
    known = _Folder(folder, places, storage_options or {})
    with closing(known), closing(Store[_Left]()) as left, closing(Store[None]()) as arrived:
        total = sum(1 for _ in known.at_old_place())
        if not total and not known.has_left_old_place():
            raise ValueError(f"{folder} has no verdict or scan row under {places.old}{known.example()}")
        _require_a_file(known.moves(), places)
        require_writable(folder)
        inputs = moved_inputs(folder, places)
        new_names = {name: moved.name for name, moved in inputs.items() if moved.name != name}
        with ThreadPoolExecutor(_THREADS) as pool:
            for batch in _batches(known.moves()):
                outcomes = list(pool.map(lambda move: _carry(move, recogniser), batch))
                entries = [entry for outcome in outcomes for entry in outcome.entries]
                rows = [_renamed(row, new_names) for outcome in outcomes for row in outcome.rows]
                ledger.append(*(entry.to_record() for entry in entries))
                journal.append(*(row.to_record() for row in rows))
                for move, outcome in zip(batch, outcomes, strict=True):
                    counts[outcome.match] += 1
                    if not outcome.has_left:
                        continue
                    # An original that is still there keeps a verdict that was not carried.
                    stays = outcome.match is not Match.SAME and recogniser.original(move.old.key) is not None
                    has_entry = move.old.entry is not None and not stays
                    left.add(move.old.key, _Left(move.old.key, move.old.time, bool(move.old.rows), has_entry))
                    arrived.add(move.found.key, None)
                if progress is not None:
                    progress(sum(counts.values()), total)
        input_journal(folder).append(*(moved.to_record() for moved in inputs.values()))
        if not keep:
            _cancel(folder, (one for one in left if one.key not in arrived))
            _rename_inputs(folder, new_names)
    return RebaseResult(counts, stale_input(folder, places))


def _renamed(row: ScanRow, new_names: Mapping[str, str]) -> ScanRow:
    if row.input is None or row.input not in new_names:
        return row
    return replace(row, input=new_names[row.input])


def _cancel(folder: str, left: Iterable[_Left]) -> None:
    ledger = ledger_journal(folder)
    journal = scan_journal(folder)
    for batch in _batches(left):
        rows = []
        entries = []
        for one in batch:
            time = time_after(one.time)
            if one.has_rows:
                rows.append(ScanRow(source=one.key, status=GONE, time=time).to_record())
            if one.has_entry:
                entries.append(Entry(source=one.key, status="released", time=time).to_record())
        journal.append(*rows)
        ledger.append(*entries)


def _rename_inputs(folder: str, new_names: Mapping[str, str]) -> None:
    """An input that has moved takes along its rows of files that have not, so that its old name lists nothing."""
    if not new_names:
        return
    with closing(ScanRows(folder)) as rows:
        for stored in rows:
            time = stored.time + _TICK
            for row in stored.rows:
                if row.input in new_names:
                    renamed = _renamed(stored.rows[0].listed_as(row), new_names)
                    gone = ScanRow(source=stored.key, status=GONE, input=row.input, time=time)
                    rows.append(replace(renamed, time=time), gone)


class _Folder:
    """The records under the old and the new place, as they were when the run began."""

    def __init__(self, folder: str, places: Relocation, storage_options: Mapping[str, Any]) -> None:
        self._places = places
        self._storage_options = storage_options
        self._rows = ScanRows(folder)
        self._entries = Store[Entry]()
        for entry in Quarantine(folder).entries(None):
            self._entries.add(entry.source, entry)

    def at_old_place(self) -> Iterator[_Records]:
        return (self._records(key) for key in self._keys() if self._places.is_old(key))

    def has_left_old_place(self) -> bool:
        """Whether the old place has records that are cancelled, as an earlier run leaves them."""
        keys = itertools.chain((one.key for one in self._rows), (one.source for one in self._entries))
        return any(map(self._places.is_old, keys))

    def example(self) -> str:
        return next((f"; it has one for {key}" for key in self._keys()), "")

    def moves(self) -> Iterator[_Move]:
        for old in self.at_old_place():
            found = resolve(self._places.location(old.key) or old.key, RetryPolicy(), self._storage_options)
            yield _Move(old, found, self._records(found.key))

    def close(self) -> None:
        self._rows.close()
        self._entries.close()

    def _keys(self) -> Iterator[str]:
        yield from (stored.key for stored in self._rows if stored.rows)
        for entry in self._entries:
            if entry.status != "released" and self._rows.latest(entry.source) is None:
                yield entry.source

    def _records(self, key: str) -> _Records:
        stored = self._rows.get(key)
        entry = self._entries.get(key)
        time = stored.time
        if entry is not None:
            time = max(time, entry.time)
        return _Records(key, stored.rows, entry, time)


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, _BATCH)), [])


def _require_a_file(moves: Iterable[_Move], places: Relocation) -> None:
    """A mistyped place must not take the records with it."""
    first = None
    unreachable = 0
    for move in moves:
        sizes = [version.size for version in _versions(move.old)]
        if not sizes:
            continue
        try:
            size = move.found.version().size
        except StorageError as error:
            if first is None:
                first = f"{move.found.display_name}: {error.message}"
            if error.reason is Reason.UNREACHABLE:
                unreachable += 1
            if unreachable == _MOST_UNREACHABLE and is_url(places.new):
                break
            continue
        if size in sizes or not os.path.exists(move.old.key) or move.old.key == move.found.key:
            return
        if first is None:
            first = f"{move.found.display_name} is another file"
    if first is not None:
        raise ValueError(f"none of the files under {places.old} was found under {places.new} ({first})")


def _versions(records: _Records) -> list[FileVersion]:
    versions = []
    if records.row is not None:
        versions.append(records.row.version)
    if records.entry is not None:
        versions.append(version_of_entry(records.entry))
    return [version for version in versions if version is not None]


def _carry(move: _Move, recogniser: Recogniser) -> _Outcome:
    old = move.old
    try:
        return _carry_if_same(move, recogniser)
    except StorageError as error:
        is_unreachable = error.reason is Reason.UNREACHABLE
    match = Match.UNREACHABLE if is_unreachable else Match.ABSENT
    if is_unreachable or old.key == move.found.key or recogniser.original(old.key) is not None:
        return _Outcome(match, has_left=False)  # The records stay for a later run.
    return _placed(match, move, old.row, old.entry)


def _carry_if_same(move: _Move, recogniser: Recogniser) -> _Outcome:
    old = move.old
    there = move.there
    if not _versions(old):  # The file could not be read then either.
        known_there = there.row or there.entry
        if there.time > old.time and known_there is not None and known_there.status != "released":
            return _placed(Match.SAME, move, there.row or old.row, None)
        return _placed(Match.SAME, move, old.row, old.entry)
    now = move.found.version()

    def compared(entry: Entry) -> Match:
        match = recogniser.match(entry, move.found)
        if move.found.version() != now:  # It changed while it was compared.
            return Match.DIFFERENT
        return match

    # What is known of the new place holds already, as when an earlier run got this far.
    has_row_there = there.row is not None and there.row.version == now and there.row.has_same_rules()
    has_entry_there = (
        there.entry is not None and version_of_entry(there.entry) == now and there.entry.has_same_rules()
    )
    is_scanned = has_row_there and depth_of(there.row) >= depth_of(old.row)
    row = old.row
    match = None
    if is_scanned:
        row = there.row
        match = Match.SAME
    elif row is not None and row.version is not None:
        match = compared(row.to_entry())
        if match is Match.SAME:
            row = replace(row, version=now)
        elif has_row_there:
            row = there.row
        else:
            # A row that names no decoder has lapsed, so the file is still counted and the next scan examines it.
            row = replace(row, version=None, fingerprint=None, content_hash=None, decoder="")

    entry = old.entry
    if entry is None or has_entry_there or (is_scanned and not _may_know_more(entry, there.row)):
        entry = None
    elif entry.size is not None:
        entry_match = compared(entry)
        entry = replace(entry, **vars(now))
        if entry_match is not Match.SAME:
            entry = None
        match = match or entry_match
    return _placed(match or Match.SAME, move, row, entry)


def _may_know_more(entry: Entry, row: ScanRow | None) -> bool:
    """Training may have met damage that a scan was too shallow to find."""
    is_damaged = entry.salvageable or entry.status == "degraded"
    return is_damaged and depth_of(row) < DEPTHS.index("full")


def _placed(match: Match, move: _Move, row: ScanRow | None, entry: Entry | None) -> _Outcome:
    """The records keep their times, and so their order, unless they must outrank others at the new place."""
    key = move.found.key
    old_row = move.old.row
    earliest = min((one.time for one in (old_row, entry) if one is not None), default=0.0)
    delay = max(0.0, move.there.time + _TICK - earliest)
    rows = []
    if row is not None and old_row is not None:
        moved = replace(row, source=key, time=old_row.time + delay)
        rows = [moved.listed_as(listed) for listed in move.old.rows]
    entries = []
    if entry is not None:
        entries = [replace(entry, source=key, time=entry.time + delay)]
    return _Outcome(match, rows, entries)
