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
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sureframe.errors import Reason, StorageError
from sureframe.jobs.examining import DEPTHS
from sureframe.jobs.moved_inputs import moved_inputs, stale_input
from sureframe.jobs.outcomes import Progress
from sureframe.jobs.recognising import Match, Recogniser, version_in
from sureframe.jobs.relocation import Relocation
from sureframe.jobs.running import require_writable
from sureframe.jobs.scan_inputs import input_journal
from sureframe.jobs.scan_rows import GONE, ScanRows, place_of, scan_journal, time_after, with_place
from sureframe.jobs.store import Record, Store
from sureframe.quarantine.entry import Entry, same_rules
from sureframe.quarantine.ledger import Quarantine, ledger_journal
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileVersion
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import is_url, resolve

T = TypeVar("T")

_BATCH = 256
_THREADS = 8
_MOST_UNREACHABLE = 3
_OF_THE_CONTENT = ("size", "mtime", "ctime", "fingerprint", "content_hash")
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
    rows: list[Record]
    """One for each input that lists the file, the latest first."""
    entry: Record | None
    time: float
    """Of the latest line, even one that cancels, which a new one must outrank."""

    @property
    def row(self) -> Record | None:
        return self.rows[0] if self.rows else None


@dataclass(frozen=True)
class _Move:
    old: _Records
    found: Source
    there: _Records


@dataclass(frozen=True)
class _Outcome:
    match: Match
    rows: list[Record] = field(default_factory=list)
    entries: list[Record] = field(default_factory=list)
    has_left: bool = True
    """The records at the old place are to be cancelled."""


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
    with closing(known), closing(Store()) as left, closing(Store()) as arrived:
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
                ledger.append(*(entry for outcome in outcomes for entry in outcome.entries))
                journal.append(*(_renamed(row, new_names) for outcome in outcomes for row in outcome.rows))
                for move, outcome in zip(batch, outcomes, strict=True):
                    counts[outcome.match] += 1
                    if not outcome.has_left:
                        continue
                    # An original that is still there keeps a verdict that was not carried.
                    stays = outcome.match is not Match.SAME and recogniser.original(move.old.key)
                    releases = move.old.entry is not None and not stays
                    cancelled = {"has_rows": bool(move.old.rows), "releases": releases}
                    left.add(move.old.key, {"key": move.old.key, "time": move.old.time, **cancelled})
                    arrived.add(move.found.key, {})
                if progress is not None:
                    progress(sum(counts.values()), total)
        input_journal(folder).append(*(moved.to_record() for moved in inputs.values()))
        if not keep:
            _cancel(folder, (one for one in left if arrived.get(one["key"]) is None))
            _rename_inputs(folder, new_names)
    return RebaseResult(counts, stale_input(folder, places))


def _renamed(row: Record, new_names: Mapping[str, str]) -> Record:
    if row.get("input") in new_names:
        return row | {"input": new_names[row["input"]]}
    return row


def _cancel(folder: str, left: Iterable[Record]) -> None:
    ledger = ledger_journal(folder)
    journal = scan_journal(folder)
    for batch in _batches(left):
        rows = []
        entries = []
        for one in batch:
            time = time_after(one["time"])
            if one["has_rows"]:
                rows.append({"source": one["key"], "status": GONE, "time": time})
            if one["releases"]:
                entries.append(Entry(source=one["key"], status="released", time=time).to_record())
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
                if row.get("input") in new_names:
                    renamed = _renamed(with_place(stored.rows[0], place_of(row)), new_names)
                    gone = {"source": stored.key, "status": GONE, "input": row["input"]}
                    rows.journal.append(renamed | {"time": time}, gone | {"time": time})


class _Folder:
    """The records under the old and the new place, as they were when the run began."""

    def __init__(self, folder: str, places: Relocation, storage_options: Mapping[str, Any]) -> None:
        self._places = places
        self._storage_options = storage_options
        self._rows = ScanRows(folder)
        self._entries = Store()
        for entry in Quarantine(folder).entries(None):
            self._entries.add(entry.source, entry.to_record())

    def at_old_place(self) -> Iterator[_Records]:
        return (self._records(key) for key in self._keys() if self._places.is_old(key))

    def has_left_old_place(self) -> bool:
        """Whether the old place has records that are cancelled, as an earlier run leaves them."""
        keys = itertools.chain((one.key for one in self._rows), (one["source"] for one in self._entries))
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
            if entry["status"] != "released" and self._rows.latest(entry["source"]) is None:
                yield entry["source"]

    def _records(self, key: str) -> _Records:
        stored = self._rows.get(key)
        entry = self._entries.get(key)
        return _Records(key, stored.rows, entry, max(stored.time, entry["time"] if entry else 0.0))


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, _BATCH)), [])


def _require_a_file(moves: Iterable[_Move], places: Relocation) -> None:
    """A mistyped place must not take the records with it."""
    first, unreachable = None, 0
    for move in moves:
        if sizes := [version.size for version in _versions(move.old)]:
            try:
                if (
                    move.found.version().size in sizes
                    or not os.path.exists(move.old.key)
                    or move.old.key == move.found.key
                ):
                    return
                first = first or f"{move.found.display_name} is another file"
            except StorageError as error:
                first = first or f"{move.found.display_name}: {error.message}"
                unreachable += error.reason is Reason.UNREACHABLE
                if unreachable == _MOST_UNREACHABLE and is_url(places.new):
                    break
    if first is not None:
        raise ValueError(f"none of the files under {places.old} was found under {places.new} ({first})")


def _versions(records: _Records) -> list[FileVersion]:
    return [version for one in (records.row, records.entry) if one and (version := version_in(one))]


def _carry(move: _Move, recogniser: Recogniser) -> _Outcome:
    old = move.old
    try:
        return _carry_if_same(move, recogniser)
    except StorageError as error:
        match = Match.UNREACHABLE if error.reason is Reason.UNREACHABLE else Match.ABSENT
    if match is Match.UNREACHABLE or old.key == move.found.key or recogniser.original(old.key) is not None:
        return _Outcome(match, has_left=False)  # The records stay for a later run.
    return _placed(match, move, old.row, old.entry)


def _carry_if_same(move: _Move, recogniser: Recogniser) -> _Outcome:
    old = move.old
    there = move.there
    if not _versions(old):  # The file could not be read then either.
        status_there = (there.row or there.entry or {}).get("status", "released")
        if there.time > old.time and status_there != "released":
            return _placed(Match.SAME, move, there.row or old.row, None)
        return _placed(Match.SAME, move, old.row, old.entry)
    now = move.found.version()

    def is_current(record: Record | None) -> bool:
        return record is not None and version_in(record) == now and same_rules(record)

    def judged(record: Record | None) -> Match | None:
        if record is None or version_in(record) is None:
            return None
        match = recogniser.match(record, move.found)
        return match if move.found.version() == now else Match.DIFFERENT

    # What is known of the new place already holds, as when an earlier run got this far.
    is_scanned = is_current(there.row) and _depth(there.row) >= _depth(old.row)
    row_match = Match.SAME if is_scanned else judged(old.row)
    if is_scanned:
        row = there.row
    elif old.row is None or row_match is None:
        row = old.row
    elif row_match is Match.SAME:
        row = old.row | vars(now)
    elif is_current(there.row):
        row = there.row
    else:
        # A row that names no decoder has lapsed, so the file is still counted and the next scan examines it.
        row = {name: value for name, value in old.row.items() if name not in _OF_THE_CONTENT} | {
            "decoder": ""
        }

    if (
        old.entry is None
        or is_current(there.entry)
        or (is_scanned and not _may_know_more(old.entry, there.row))
    ):
        return _placed(row_match or Match.SAME, move, row, None)
    entry_match = judged(old.entry)
    if entry_match is None:
        entry = old.entry
    elif entry_match is Match.SAME:
        entry = old.entry | vars(now)
    else:
        entry = None
    return _placed(row_match or entry_match or Match.SAME, move, row, entry)


def _may_know_more(entry: Record, row: Record | None) -> bool:
    """Training may have met damage that a scan was too shallow to find."""
    is_damaged = entry.get("salvageable") or entry["status"] == "degraded"
    return bool(is_damaged) and _depth(row) < DEPTHS.index("full")


def _depth(row: Record | None) -> int:
    return DEPTHS.index(row["depth"]) if row and row.get("depth") in DEPTHS else 0


def _placed(match: Match, move: _Move, row: Record | None, entry: Record | None) -> _Outcome:
    """The records keep their times, and so their order, unless they must outrank others at the new place."""
    rows = []
    if row is not None and move.old.row is not None:
        # Each input that listed the file lists it at the new place.
        rows = [
            with_place(row, place_of(listed)) | {"time": move.old.row["time"]} for listed in move.old.rows
        ]
    entries = [] if entry is None else [entry]
    earliest = min((one["time"] for one in (*rows, *entries)), default=0.0)
    delay = max(0.0, move.there.time + _TICK - earliest)

    def moved(record: Record) -> Record:
        return record | {"source": move.found.key, "time": record["time"] + delay}

    return _Outcome(match, list(map(moved, rows)), list(map(moved, entries)))
