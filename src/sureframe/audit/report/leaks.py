"""Finds the videos that several inputs list, as one file or as copies, whatever spans their rows take."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sureframe.audit.copies.families import Copies
from sureframe.audit.copies.thumbnails import is_current
from sureframe.audit.outcomes import LOST, USABLE
from sureframe.audit.report.clips import ListedClip
from sureframe.audit.scan.row import Listings, ScanRow

Kind = Literal["same_file", "different_spans", "duplicates", "near_duplicates"]
_ROUNDING = 0.001


class Side(NamedTuple):
    """A file of a leak, with the first row that one input has for it."""

    input: str
    clip: ListedClip


class Leak(NamedTuple):
    kind: Kind
    sides: list[Side]

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(side.input for side in self.sides))

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "sources": [side.clip.source for side in self.sides],
            "inputs": [side.input for side in self.sides],
            "labels": [side.clip.label for side in self.sides],
        }


@dataclass
class Leaks:
    found: list[Leak] = field(default_factory=list)
    unchecked: Counter[str] = field(default_factory=Counter)
    """For each input, how many of its files may be in a leak that only a new scan would show."""
    is_known: bool = True
    """False for an input that was never scanned, since the scan of any other may be of its files."""


class _Listed(NamedTuple):
    stream: str
    sides: list[Side]
    listings: Listings


def find_leaks(rows: Iterable[ScanRow], inputs: Mapping[str, int], copies: Copies) -> Leaks:
    """``inputs`` says how many files each should have rows for. Leaks list their sides in its order."""
    groups = [*copies.families, *copies.bridges]
    related = {source for group in groups for source in group}
    leaks = Leaks()
    met: Counter[str] = Counter()
    files: dict[str, _Listed] = {}
    for row in rows:
        sides = [
            Side(name, ListedClip(row.source, *listed[0]))
            for name, listed in row.listings.items()
            if name is not None and name in inputs
        ]
        met.update(side.input for side in sides)
        if row.status in LOST:
            continue
        if row.status not in USABLE or not is_current(row.signature) or row.source in copies.in_doubt:
            leaks.unchecked.update(side.input for side in sides)
        file = _Listed(row.stream_digest or row.source, sides, row.listings)
        if row.status in USABLE and row.source in related:
            files[row.source] = file
        elif len(sides) > 1:
            leaks.found.append(Leak(_kind([file]), sides))
    leaks.unchecked += Counter(inputs) - met
    for group in groups:
        members = [files[source] for source in group if source in files and files[source].sides]
        sides = [side for member in members for side in member.sides]
        if len({side.input for side in sides}) > 1:
            leaks.found.append(Leak(_kind(members), sides))
    places = {name: place for place, name in enumerate(inputs)}
    for leak in leaks.found:
        leak.sides.sort(key=lambda side: (places[side.input], side.clip.source))
    leaks.found.sort(key=lambda leak: [side.clip.source for side in leak.sides])
    return leaks


def _kind(members: list[_Listed]) -> Kind:
    if len(members) == 1:
        return "same_file" if _share_a_moment(members[0].listings) else "different_spans"
    if len({member.stream for member in members}) == 1:
        return "duplicates"
    return "near_duplicates"


def _share_a_moment(listings: Listings) -> bool:
    """Whether a span that one input takes of a file overlaps one that another takes."""
    spans = [(row, name) for name, rows in listings.items() for row in rows]
    ends: dict[str | None, float] = {}
    for row, name in sorted(spans, key=lambda span: span[0].start):
        if any(end > row.start + _ROUNDING for other, end in ends.items() if other != name):
            return True
        ends[name] = max(ends.get(name, 0.0), math.inf if row.end is None else row.end)
    return False
