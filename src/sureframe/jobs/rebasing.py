"""Carries a quarantine folder's verdicts and scan rows over to a dataset that has moved or been copied.

Lines are only added. The new place gets all of its lines before those of the old place are cancelled, so a run that
is killed loses nothing, and the next one finishes the work.
"""

from __future__ import annotations

import errno
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from sureframe.errors import Reason, StorageError
from sureframe.jobs.examining import DEPTHS
from sureframe.jobs.moved_inputs import moved_inputs, stale_input, with_input
from sureframe.jobs.outcomes import Progress
from sureframe.jobs.recognising import Match, Recogniser, is_same_time, version_in
from sureframe.jobs.relocation import Relocation
from sureframe.jobs.running import require_writable
from sureframe.jobs.scanning import input_journal, scan_journal, time_after
from sureframe.jobs.store import Record, Store
from sureframe.quarantine.entry import Entry, same_rules
from sureframe.quarantine.ledger import Quarantine, ledger_journal
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileVersion
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import is_url, resolve

T = TypeVar("T")

_BATCH, _THREADS = 256, 8
_MOST_UNREACHABLE, _TIMES_COMPARED = 3, 8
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
    """What the folder says of one key. A row that is gone counts as none, but its time must be outranked."""

    key: str
    row: Record | None
    entry: Record | None
    time: float = 0.0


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
    progress: Progress | None = None,
) -> RebaseResult:
    """Raises ValueError or OSError, with nothing written, if no record is under ``old`` or no file is at ``new``."""
    places = Relocation(old, new)
    if not is_url(places.new) and not os.path.exists(places.new):
        raise FileNotFoundError(
            errno.ENOENT, "no such folder or file; move or copy the dataset first", places.new
        )
    ledger, journal, counts = ledger_journal(folder), scan_journal(folder), dict.fromkeys(map(str, Match), 0)
    with closing(_Folder(folder, places)) as known, closing(Store()) as left, closing(Store()) as arrived:
        total = sum(1 for _ in known.at_old_place())
        if not total and not known.has_left_old_place():
            raise ValueError(f"{folder} has no verdict or scan row under {places.old}{known.example()}")
        _require_a_file(known.moves(), places)
        recogniser = Recogniser(quick=quick, keeps_times=_keeps_times(known.moves()))
        require_writable(folder)
        inputs = moved_inputs(folder, places)
        with ThreadPoolExecutor(_THREADS) as pool:
            for batch in _batches(known.moves()):
                outcomes = list(pool.map(lambda move: _carry(move, recogniser), batch))
                ledger.append(*(entry for outcome in outcomes for entry in outcome.entries))
                journal.append(*(with_input(row, inputs) for outcome in outcomes for row in outcome.rows))
                for move, outcome in zip(batch, outcomes, strict=True):
                    counts[outcome.match] += 1
                    if outcome.has_left:
                        # An original that is still there keeps a verdict that was not carried.
                        stays = outcome.match is not Match.SAME and recogniser.original(move.old.key)
                        left.add(move.old.key, vars(move.old) | ({"entry": None} if stays else {}))
                        arrived.add(move.found.key, {})
                if progress is not None:
                    progress(sum(counts.values()), total)
        input_journal(folder).append(*inputs.values())
        for gone in _batches(_Records(**one) for one in left if not keep and arrived.get(one["key"]) is None):
            journal.append(
                *({"source": one.key, "status": "gone", "time": _after(one)} for one in gone if one.row)
            )
            released = (
                Entry(source=one.key, status="released", time=_after(one)) for one in gone if one.entry
            )
            ledger.append(*(entry.to_record() for entry in released))
    return RebaseResult(counts, stale_input(folder, places))


class _Folder:
    """The records under the old and the new place, as they were when the run began."""

    def __init__(self, folder: str, places: Relocation) -> None:
        self._places, self._rows, self._entries = places, Store.of(scan_journal(folder)), Store()
        for entry in Quarantine(folder).entries(None):
            self._entries.add(entry.source, entry.to_record())

    def at_old_place(self) -> Iterator[_Records]:
        return (self._records(key) for key in self._keys() if self._places.is_old(key))

    def has_left_old_place(self) -> bool:
        """Whether the old place has records that are cancelled, as an earlier run leaves them."""
        return any(self._places.is_old(one["source"]) for one in itertools.chain(self._rows, self._entries))

    def example(self) -> str:
        return next((f"; it has one for {key}" for key in self._keys()), "")

    def moves(self) -> Iterator[_Move]:
        for old in self.at_old_place():
            found = resolve(self._places.location(old.key) or old.key, RetryPolicy())
            yield _Move(old, found, self._records(found.key))

    def close(self) -> None:
        self._rows.close()
        self._entries.close()

    def _keys(self) -> Iterator[str]:
        yield from (row["source"] for row in self._rows if _is_listed(row))
        for entry in self._entries:
            if entry["status"] != "released" and not _is_listed(self._rows.get(entry["source"])):
                yield entry["source"]

    def _records(self, key: str) -> _Records:
        row, entry = self._rows.get(key), self._entries.get(key)
        time = max((one["time"] for one in (row, entry) if one), default=0.0)
        return _Records(key, row if _is_listed(row) else None, entry, time)


def _is_listed(row: Record | None) -> bool:
    return row is not None and row.get("status", "gone") != "gone"


def _after(records: _Records) -> float:
    return time_after({"time": records.time})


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


def _keeps_times(moves: Iterable[_Move]) -> bool:
    """Whether any of the first files has its old mtime at the new place."""
    for move in itertools.islice(moves, _TIMES_COMPARED):
        with suppress(StorageError):
            if any(is_same_time(then.mtime, move.found.version().mtime) for then in _versions(move.old)):
                return True
    return False


def _carry(move: _Move, recogniser: Recogniser) -> _Outcome:
    old, found = move.old, move.found
    try:
        return _carry_if_same(move, recogniser)
    except StorageError as error:
        match = Match.UNREACHABLE if error.reason is Reason.UNREACHABLE else Match.ABSENT
    if match is Match.UNREACHABLE or old.key == found.key or recogniser.original(old.key) is not None:
        # The records stay for a later run. The row is written again, since its input may have moved.
        rows = [old.row | {"time": old.row["time"] + _TICK / 100}] if old.row else []
        return _Outcome(match, rows, has_left=False)
    return _placed(match, move, old.row, old.entry)


def _carry_if_same(move: _Move, recogniser: Recogniser) -> _Outcome:
    old, found, there = move.old, move.found, move.there
    versioned = [one for one in (old.entry, old.row) if one and version_in(one)]
    if not versioned:  # The file could not be read then either.
        is_newer = there.time > old.time and (there.row or there.entry or {}).get("status") not in (
            None,
            "released",
        )
        return _Outcome(Match.SAME) if is_newer else _placed(Match.SAME, move, old.row, old.entry)
    now = found.version()

    def is_current(record: Record | None) -> bool:
        return bool(record and version_in(record) == now and same_rules(record))

    is_scanned = is_current(there.row) and _depth(there.row) >= _depth(old.row)
    # Training may have met damage that a scan of the new place was too shallow to find.
    is_damaged = old.entry is not None and (old.entry.get("salvageable") or old.entry["status"] == "degraded")
    if is_scanned and not (
        is_damaged and not is_current(there.entry) and _depth(there.row) < len(DEPTHS) - 1
    ):
        return _Outcome(Match.SAME)  # The new place has been scanned, or an earlier run got this far.
    # A row and an entry that are about one version of the file share their evidence.
    evidence: dict[object, Record] = {}
    for one in versioned:
        evidence[version_in(one)] = evidence.get(version_in(one), {}) | {
            k: v for k, v in one.items() if v is not None
        }
    matches = {version: recogniser.match(record, found) for version, record in evidence.items()}
    if found.version() != now:
        matches = dict.fromkeys(matches, Match.DIFFERENT)

    def carried(record: Record | None) -> Record | None:
        if record is None or version_in(record) is None:
            return record
        return record | vars(now) if matches[version_in(record)] is Match.SAME else None

    row, entry = (
        None if is_scanned else carried(old.row),
        None if is_current(there.entry) else carried(old.entry),
    )
    match = matches[version_in(versioned[-1])]
    if old.row and row is None and not is_current(there.row):
        # A row that names no decoder has lapsed, so the file is still counted and the next scan examines it.
        row = {name: value for name, value in old.row.items() if name not in _OF_THE_CONTENT} | {
            "decoder": ""
        }
    return _placed(match, move, row, entry)


def _depth(row: Record | None) -> int:
    return DEPTHS.index(row["depth"]) if row and row.get("depth") in DEPTHS else 0


def _placed(match: Match, move: _Move, row: Record | None, entry: Record | None) -> _Outcome:
    """The records keep their times, and so their order, unless they must outrank others at the new place."""
    earliest = min((one["time"] for one in (row, entry) if one), default=0.0)
    delay = max(0.0, move.there.time + _TICK - earliest)
    rows, entries = (
        [one | {"source": move.found.key, "time": one["time"] + delay}] if one else [] for one in (row, entry)
    )
    return _Outcome(match, rows, entries)
