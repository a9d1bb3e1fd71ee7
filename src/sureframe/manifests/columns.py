"""Finds a table's path, label, start and end columns, and turns its records into rows."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import string
from collections.abc import Callable, Sequence

from sureframe.manifests.rows import BadLine, ManifestOptions, Row, looks_like_video
from sureframe.sampling.request import Segment

Cells = Sequence[str]
Getter = Callable[[Cells], str]

# The usual column names for each role, in groups. The first group that matches a column is used.
_NAMES = {
    "path": (
        "path filepath videopath filename file videofile videofilename clippath relativepath relpath",
        "video clip videoname clipname source",
        "url uri videourl",
    ),
    "label": (
        "label",
        "labels class classname category action target labelname",
        "labelid classid classindex",
    ),
    "start": ("start starttime startsec startseconds timestart begin",),
    "end": ("end endtime endsec endseconds timeend stop",),
}
_ROLES = tuple(_NAMES)
_KINETICS = ("youtubeid", "timestart", "timeend")
_BLANKS = frozenset({"", "nan", "NaN", "NA", "N/A", "null", "NULL"})


def _normalise(name: str) -> str:
    """Return a column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def count_known_names(cells: Cells, options: ManifestOptions) -> int:
    return sum(is_known_name(cell, options) for cell in cells)


def is_known_name(name: str, options: ManifestOptions, role: str | None = None) -> bool:
    """Whether it is a usual column name for the role, or for any, or one that the options ask for."""
    known = set() if role else set(_KINETICS)
    for one in [role] if role else _NAMES:
        known.update(*map(str.split, _NAMES[one]))
        if template := getattr(options, one):
            known |= {_normalise(field) for _, field, _ in _parse_template(template)}
    return bool(_normalise(name)) and (_normalise(name) in known or name.endswith("_file_name"))


class Columns:
    """Turns a table's records into rows.

    ``sample`` is the first record. If several columns could be the path, the one with a video in it is used.
    """

    def __init__(self, header: Cells, sample: Cells, options: ManifestOptions, root: str, line: int) -> None:
        self._header, self._keys, self._line = header, [_normalise(name) for name in header], line
        self._sample, self._options, self._root = sample, options, root
        # Our own manifests start with these columns, and may carry others that could be taken for them.
        self._leading = next(
            (roles for roles in (_ROLES, _ROLES[:2]) if tuple(header[: len(roles)]) == roles), ()
        )
        is_kinetics = all(name in self._keys for name in _KINETICS) and self._leading != _ROLES
        self._label = self._find("label")
        path = self._find("path") or (self._kinetics_path() if is_kinetics else None)
        if path is None:
            raise BadLine(line, f"no column holds the path: name one of {list(header)} with path=")
        self._path = path
        # Kinetics times refer to the YouTube original, and the files are already cut to them.
        self._start = self._find("start") if options.start or not is_kinetics else None
        self._end = self._find("end") if options.end or not is_kinetics else None

    def row(self, cells: Cells, lines: tuple[int, int]) -> Row:
        try:
            path = self._path(cells)
            if not path:
                raise ValueError("the path is empty, so the row has no video")
            label = self._label(cells) if self._label else ""
            segment = None
            if self._start or self._end:
                padded = [*cells, *[""] * (len(self._header) - len(cells))]
                segment = to_segment(
                    self._start(padded) if self._start else "", self._end(padded) if self._end else ""
                )
        except IndexError:
            raise BadLine(
                lines[0], f"it has {len(cells)} of the header's {len(self._header)} fields"
            ) from None
        except ValueError as error:
            raise BadLine(lines[0], str(error)) from None
        return Row(path, label or None, segment, lines)

    def _find(self, role: str) -> Getter | None:
        if template := getattr(self._options, role):
            return self._template(role, template)
        if role in self._leading:
            return self._column(self._leading.index(role))
        for rank, group in enumerate(_NAMES[role]):
            found = [column for column, name in enumerate(self._keys) if name in group.split()]
            if role == "path" and not rank:
                found += [
                    n for n, name in enumerate(self._header) if name.endswith("_file_name") and n not in found
                ]
            if role == "path" and len(found) > 1:
                found = [
                    n for n in found if n < len(self._sample) and looks_like_video(self._sample[n].strip())
                ] or found
            if len(found) > 1:
                names = " and ".join(repr(self._header[column]) for column in found)
                raise BadLine(self._line, f"{names} could each be the {role}: choose one with {role}=")
            if found:
                return self._column(found[0])
        return None

    @staticmethod
    def _column(column: int) -> Getter:
        return lambda cells: cells[column].strip()

    def _by_name(self, role: str, name: str) -> Getter:
        found = [column for column, other in enumerate(self._header) if other.strip() == name]
        found = found or [column for column, other in enumerate(self._keys) if other == _normalise(name)]
        if len(found) == 1:
            return self._column(found[0])
        if not found and name == "folder" and role != "path":
            return lambda cells: os.path.basename(os.path.dirname(self._path(cells).replace("\\", "/")))
        how = "several columns are" if found else "no column is"
        raise BadLine(
            self._line, f"{role}= asks for {name!r}, but {how} called that; there are {list(self._header)}"
        )

    def _template(self, role: str, template: str) -> Getter:
        parts = [
            (text, self._by_name(role, field) if field else None, spec)
            for text, field, spec in _parse_template(template)
        ]

        def fill(cells: Cells) -> str:
            filled = ""
            for text, get, spec in parts:
                value = get(cells) if get else ""
                if get and not value and role == "path":
                    raise ValueError(f"a field of {template!r} is empty")
                filled += text + format(int(float(value)) if spec.endswith("d") else value, spec)
            return filled

        return fill

    def _kinetics_path(self) -> Getter:
        """Find Kinetics clips in the root or the split's folder, either directly or in label folders."""
        name = self._template("path", "{youtube_id}_{time_start:06d}_{time_end:06d}.mp4")
        split = self._by_name("path", "split") if "split" in self._keys else None

        @functools.cache
        def folder(split: str, label: str) -> str:
            joined = label.replace(" ", "_")
            labels = (label, joined, re.sub("['()]", "", joined))
            options = [os.path.join(base, name) for base in ("", split) for name in labels if name] + [split]
            return next((option for option in options if os.path.isdir(os.path.join(self._root, option))), "")

        return lambda cells: os.path.join(
            folder(split(cells) if split else "", self._label(cells) if self._label else ""), name(cells)
        )


def _parse_template(template: str) -> list[tuple[str, str, str]]:
    if "{" not in template:
        return [("", template, "")]
    return [(text, field or "", spec or "") for text, field, spec, _ in string.Formatter().parse(template)]


def to_segment(start: str, end: str, *, includes_end: bool = False) -> Segment | None:
    first, last = _parse_seconds(start), _parse_seconds(end)
    if last is not None and last <= (first or 0):
        raise ValueError(f"the end ({end}) is not after the start ({start or 0})")
    return None if not first and last is None else Segment(first or 0.0, last, includes_end)


def _parse_seconds(text: str) -> float | None:
    """Parse seconds, with a decimal point or comma, or [H:]M:S. A blank gives None."""
    if text in _BLANKS:
        return None
    with contextlib.suppress(ValueError):
        value = sum(
            float(part) * 60**place for place, part in enumerate(text.replace(",", ".").split(":")[::-1])
        )
        if 0 <= value < math.inf:
            return float(value)
    raise ValueError(f"{text!r} is not a time: give seconds from 0, or H:M:S")
