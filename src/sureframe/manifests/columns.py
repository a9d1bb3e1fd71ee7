"""Finds a table's path, label, start and end columns, and turns its records into rows."""

from __future__ import annotations

import functools
import math
import os
import re
import string
import unicodedata
from collections.abc import Callable, Sequence

from sureframe.errors import Reason
from sureframe.manifests import known_datasets
from sureframe.manifests.rows import (
    BadLine,
    Listed,
    ManifestOptions,
    Row,
    Skipped,
    brief,
    column_key,
    listing,
    looks_like_video,
    require_path,
)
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
    "start": (
        "start starttime startsec startseconds timestart begin",
        "starttimestamp timestampstart begintime",
        "starts startsecs starttimes starttimesec starttimeseconds tstart",
    ),
    "end": (
        "end endtime endsec endseconds timeend stop",
        "endtimestamp stoptimestamp timestampend stoptime stopsec stopseconds timestop",
        "ends endsecs endtimes endtimesec endtimeseconds tend",
    ),
}
_ROLES = tuple(_NAMES)
BLANKS = frozenset({"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"})
TOTALS = Skipped("lines of totals")
COMMENTED_OUT = Skipped("rows that are commented out")
_TOTALS = re.compile(
    r"(?:(?:grand |sub-?)?totals?|sum|count|average|summe|gesamt(?:ergebnis)?|totale|totaal|合计|总计|合計|итого)"
    r"(?:[:\s]*(?:\(.*)?|[:\s]+\d.*)",
    re.IGNORECASE,
)
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?\+?((?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?)")
_THOUSANDS = re.compile(r"\d{1,3}([,. '])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+|\d{1,3}( )\d{3}")
"""Only where the mark can't be a decimal one: 1,200.5 and 1 200, but not 1,200."""
_TO_THE_END = re.compile(r"-1(?:[.,]0*)?")


def is_totals_word(text: str) -> bool:
    return _TOTALS.fullmatch(text) is not None


def count_known_names(cells: Cells, options: ManifestOptions) -> int:
    return sum(1 for cell in cells if is_known_name(cell, options))


def is_known_name(name: str, options: ManifestOptions, role: str | None = None) -> bool:
    """Whether it is a usual column name for the role, or for any, or one that the options ask for."""
    if role in (None, "path") and name.endswith("_file_name"):
        return True
    return column_key(name) in _known_keys(options, role)


@functools.lru_cache(maxsize=64)
def _known_keys(options: ManifestOptions, role: str | None) -> frozenset[str]:
    if role:
        roles = [role]
        known: set[str] = set()
    else:
        roles = list(_NAMES)
        known = set(known_datasets.KINETICS_COLUMNS)
    for one in roles:
        known.update(*map(str.split, _NAMES[one]))
        template = getattr(options, one)
        if template:
            known |= {column_key(field) for _, field, _ in _parse_template(template)}
    return frozenset(known - {""})


def usual_columns(header: Cells, role: str) -> list[int]:
    """The columns that have the most usual of the role's names."""
    for rank, group in enumerate(_NAMES[role]):
        names = group.split()
        takes_file_names = role == "path" and rank == 0  # As a Hugging Face videofolder names them.
        found = [
            column
            for column, name in enumerate(header)
            if column_key(name) in names or (takes_file_names and name.endswith("_file_name"))
        ]
        if found:
            return found
    return []


class Columns:
    """Turns a table's records into rows. It raises BadLine if the header leaves a role in doubt.

    ``sample`` is one of the first records. If several columns could be the path, the one with a video in it is used.
    """

    def __init__(self, header: Cells, sample: Cells, options: ManifestOptions, root: str, line: int) -> None:
        self._header = header
        self._keys = [column_key(name) for name in header]
        self._line = line
        self._sample = sample
        self._options = options
        self._names_videos = any(looks_like_video(cell.strip()) for cell in sample)
        # Our own manifests start with these columns, and may carry others that could be taken for them.
        self._leading = next(
            (roles for roles in (_ROLES, _ROLES[:2]) if tuple(header[: len(roles)]) == roles), ()
        )
        is_kinetics = (
            all(name in self._keys for name in known_datasets.KINETICS_COLUMNS) and self._leading != _ROLES
        )
        self._split: Getter | None = None
        if "split" in self._keys:
            self._split = self._column(self._keys.index("split"))
        self._label = self._find("label")
        path = self._find("path")
        if path is None and is_kinetics:
            path = self._kinetics_path(root)
        if path is None:
            raise BadLine(
                line,
                f"no column holds the path: name one of {listing(header)} with path=, or give a template such as "
                "path='{id}.mp4'. If that line is no header, add one",
            )
        self._path = path
        # Kinetics times refer to the YouTube original, and the files are already cut to them.
        self._start: Getter | None = None
        self._end: Getter | None = None
        if options.start or not is_kinetics:
            self._start = self._find("start")
        if options.end or not is_kinetics:
            self._end = self._find("end")

    def row(self, cells: Cells, lines: tuple[int, int]) -> Listed:
        """A row that can't be used is returned as a failed one."""
        label = None
        split = None
        path = ""
        try:
            if self._split:
                split = self._split(self._padded(cells)) or None
            path = self._path(cells)
            if self._label:
                label = self._label(cells) or None
            require_path(path, lines[0])
            row = Row(path, label, self._segment(cells), lines, split=split)
        except IndexError:
            cause = f"it has {len(cells)} of the header's {len(self._header)} fields"
            row = BadLine(lines[0], cause).row(lines)
        except BadLine as error:
            row = BadLine(lines[0], error.cause, error.reason).row(lines, label)
        except (ValueError, OverflowError) as error:
            row = BadLine(lines[0], brief(str(error), 200)).row(lines, label)
        if self._is_totals(cells, row):
            return TOTALS
        if row.source is None:
            return row
        return row._replace(path=path, split=split)

    def _is_totals(self, cells: Cells, row: Row) -> bool:
        word = next(filter(None, map(str.strip, cells)), "")
        if not is_totals_word(word) or any(looks_like_video(cell.strip()) for cell in cells):
            return False
        if row.source is not None or word in row.path:
            return True
        # Where a path has no extension, the word may be a class or a caption.
        return self._names_videos and "/" not in row.path

    def _padded(self, cells: Cells) -> Cells:
        """Some writers leave out a line's last fields if they are empty."""
        missing = len(self._header) - len(cells)
        if missing <= 0:
            return cells
        return [*cells, *[""] * missing]

    def _segment(self, cells: Cells) -> Segment | None:
        if not self._start and not self._end:
            return None
        cells = self._padded(cells)
        return to_segment(_cell(self._start, cells), _cell(self._end, cells))

    def _find(self, role: str) -> Getter | None:
        template = getattr(self._options, role)
        if template:
            return self._template(role, template)
        if role in self._leading:
            return self._column(self._leading.index(role))
        found = usual_columns(self._header, role)
        if role == "path" and len(found) > 1:
            sample = self._padded(self._sample)
            with_videos = [column for column in found if looks_like_video(sample[column].strip())]
            found = with_videos or found
        if len(found) > 1:
            names = " and ".join(repr(self._header[column]) for column in found[:10])
            raise BadLine(self._line, f"{names} could each be the {role}: choose one with {role}=")
        if not found:
            return None
        return self._column(found[0])

    @staticmethod
    def _column(column: int) -> Getter:
        return lambda cells: cells[column].strip()

    def _by_name(self, role: str, name: str) -> Getter:
        found = [column for column, other in enumerate(self._header) if other.strip() == name]
        if not found:
            found = [column for column, other in enumerate(self._keys) if other == column_key(name)]
        if len(found) == 1:
            return self._column(found[0])
        if not found and name == "folder" and role != "path":
            return lambda cells: parent_folder(self._path(cells))
        how = "several columns are" if found else "no column is"
        raise BadLine(
            self._line, f"{role}= asks for {name!r}, but {how} called that; there are {listing(self._header)}"
        )

    def _template(self, role: str, template: str) -> Getter:
        parts: list[tuple[str, Getter | None, str]] = []
        for text, field, spec in _parse_template(template):
            if field:
                parts.append((text, self._by_name(role, field), spec))
            else:
                parts.append((text, None, spec))

        def fill(cells: Cells) -> str:
            filled = ""
            for text, get, spec in parts:
                value = _cell(get, cells)
                if get and not value and role == "path":
                    raise BadLine(
                        0, f"a field of {template!r} is empty, so the row has no video", Reason.MISSING
                    )
                if spec.endswith("d"):
                    filled += text + format(int(float(value)), spec)
                else:
                    filled += text + format(value, spec)
            return filled

        return fill

    def _kinetics_path(self, root: str) -> Getter:
        name = self._template("path", known_datasets.KINETICS_NAME)
        folder = functools.cache(functools.partial(known_datasets.kinetics_folder, root))

        get_label = self._label
        if "folder" in (self._options.label or ""):
            # That label comes from the path, and so can't lead to it.
            get_label = next(map(self._column, usual_columns(self._header, "label")), None)

        def path(cells: Cells) -> str:
            split = _cell(self._split, cells)
            label = _cell(get_label, cells)
            return os.path.join(folder(split, label), name(cells))

        return path


def _cell(get: Getter | None, cells: Cells) -> str:
    if get is None:
        return ""
    return get(cells)


def parent_folder(path: str) -> str:
    return os.path.basename(os.path.dirname(path.replace("\\", "/")))


def _parse_template(template: str) -> list[tuple[str, str, str]]:
    if "{" not in template:
        return [("", template, "")]
    return [(text, field or "", spec or "") for text, field, spec, _ in string.Formatter().parse(template)]


def to_segment(start: str, end: str, *, includes_end: bool = False) -> Segment | None:
    """A blank, or an end of -1, leaves that side open."""
    first = _parse_seconds(start)
    last = None
    if not _TO_THE_END.fullmatch(end):
        last = _parse_seconds(end)
    if last is not None and last <= (first or 0):
        raise ValueError(f"the end ({end}) is not after the start ({start or 0})")
    if not first and last is None:
        return None
    return Segment(first or 0.0, last, includes_end)


def _parse_seconds(text: str) -> float | None:
    """Parse seconds, with a decimal point or comma, or [H:]M:S. A blank gives None."""
    if text in BLANKS:
        return None
    # Nearly every time is plain digits, and this is quick.
    if len(text) < 20 and text.replace(".", "", 1).isdecimal():
        return float(text)
    plain = unicodedata.normalize("NFKC", text).removeprefix("0 days ")  # As pandas writes a duration.
    grouped = _THOUSANDS.fullmatch(plain)
    if grouped:
        plain = plain.replace(grouped[1] or grouped[2], "")
    found = _TIME.fullmatch(plain)
    if found:
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in found.groups("0"))
        value = seconds + 60 * minutes + 3600 * hours
        if value < math.inf:
            return value
    raise ValueError(f"{brief(text)!r} is not a time: give seconds from 0, or H:M:S")
