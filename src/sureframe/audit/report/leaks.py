"""Finds the videos that several inputs list, as one file or as copies, whatever spans their rows take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sureframe.audit.copies.families import Copies
from sureframe.audit.copies.thumbnails import is_current
from sureframe.audit.outcomes import LOST, USABLE
from sureframe.audit.report.clips import ListedClip
from sureframe.audit.scan.row import ScanRow

Kind = Literal["same_file", "duplicates", "near_duplicates"]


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
        if row.status in USABLE and row.source in related:
            files[row.source] = _Listed(row.stream_digest or row.source, sides)
        elif len(sides) > 1:
            leaks.found.append(Leak("same_file", sides))
    leaks.unchecked += Counter(inputs) - met
    for group in groups:
        members = [files[source] for source in group if source in files and files[source].sides]
        leak = Leak(_kind(members), [side for member in members for side in member.sides])
        if len(leak.inputs) > 1:
            leaks.found.append(leak)
    places = {name: place for place, name in enumerate(inputs)}
    for leak in leaks.found:
        leak.sides.sort(key=lambda side: (places[side.input], side.clip.source))
    leaks.found.sort(key=lambda leak: [side.clip.source for side in leak.sides])
    return leaks


def _kind(members: list[_Listed]) -> Kind:
    if len(members) == 1:
        return "same_file"
    if len({member.stream for member in members}) == 1:
        return "duplicates"
    return "near_duplicates"
