"""Finds a table's path, label, start and end columns, and turns its records into rows."""

from __future__ import annotations

import functools
import os
import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sureframe.errors import Reason
from sureframe.manifests.readers import known_datasets, spans
from sureframe.manifests.rows import (
    BadLine,
    Listed,
    ManifestOptions,
    Row,
    Skipped,
    Wanted,
    brief,
    column_key,
    find_column,
    listing,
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
_PICTURE_NAMES = [
    "image",
    "img",
    "picture",
    "photo",
    "imagepath",
    "imgpath",
    "imagefile",
    "imagename",
    "imageurl",
    "jpg",
    "jpeg",
    "png",
    "webp",
]
TOTALS = Skipped("lines of totals")
COMMENTED_OUT = Skipped("rows that are commented out")
_TOTALS = re.compile(
    r"(?:(?:grand |sub-?)?totals?|sum|count|average|summe|gesamt(?:ergebnis)?|totale|totaal|合计|总计|合計|итого)"
    r"(?:[:\s]*(?:\(.*)?|[:\s]+\d.*)",
    re.IGNORECASE,
)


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
    if options.images and "path" in roles:
        known.update(_PICTURE_NAMES)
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


def picture_columns(header: Cells, options: ManifestOptions) -> list[int]:
    """The columns in which a row with no video may name a still picture."""
    if not options.images or options.path:
        return []
    return [column for column, name in enumerate(header) if column_key(name) in _PICTURE_NAMES]


class PlainColumns(NamedTuple):
    """The column that each role is read from, where none is a template."""

    path: str
    label: str | None
    start: str | None
    end: str | None
    split: str | None
    per_second: tuple[int, int]


class Columns:
    """Turns a table's records into rows. It raises BadLine if the header leaves a role in doubt.

    ``sample`` is one of the first records. If several columns could be the path, the one with a video in it is used.
    """

    def __init__(self, header: Cells, sample: Cells, options: ManifestOptions, root: str, line: int) -> None:
        self._header = header
        self._keys = [column_key(name) for name in header]
        self._line = line
        self._plain: dict[Getter | None, str | None] = {None: None}
        """The name of the column that a getter reads as it is."""
        self._sample = sample
        self._options = options
        self._names_videos = any(options.may_be_row(cell.strip()) for cell in sample)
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
        path = self._or_picture(path)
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
        self._units = spans.units_of(options.start, options.end, line)
        self._is_kinetics = is_kinetics

    def plain(self) -> PlainColumns | None:
        path = self._plain.get(self._path)
        others = (self._label, self._start, self._end, self._split)
        if path is None or not all(get in self._plain for get in others):
            return None
        label, start, end, split = (self._plain[get] for get in others)
        return PlainColumns(path, label, start, end, split, self._units)

    def require_spans_used(self, wanted: Wanted) -> None:
        """Raise BadLine if a start or an end is only in a column of another unit, which nothing reads."""
        if not wanted.needs_spans or wanted.others or self._is_kinetics:
            return
        in_other_units = {name: spans.side_in_other_unit(name) for name in self._header}
        if any(in_other_units.get(find_column(name, self._header) or "") for name in wanted.names):
            return
        for name, side in in_other_units.items():
            if side is not None and not {"start": self._start, "end": self._end}[side]:
                raise spans.not_used(side, name, self._line)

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
        if not is_totals_word(word) or any(self._options.may_be_row(cell.strip()) for cell in cells):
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
        return spans.to_segment(_cell(self._start, cells), _cell(self._end, cells), per_second=self._units)

    def _find(self, role: str) -> Getter | None:
        template = getattr(self._options, role)
        if template:
            return self._template(role, template)
        if role in self._leading:
            return self._column(self._leading.index(role))
        found = usual_columns(self._header, role)
        if role == "path" and len(found) > 1:
            sample = self._padded(self._sample)
            with_videos = [column for column in found if self._options.may_be_row(sample[column].strip())]
            found = with_videos or found
        if len(found) > 1:
            names = " and ".join(repr(self._header[column]) for column in found[:10])
            raise BadLine(self._line, f"{names} could each be the {role}: choose one with {role}=")
        if not found:
            return None
        return self._column(found[0])

    def _or_picture(self, path: Getter | None) -> Getter | None:
        """A picture beside a video is its thumbnail, so it counts only in a row that has no video."""
        pictures = [self._column(column) for column in picture_columns(self._header, self._options)]
        if not pictures:
            return path
        getters = [get for get in (path, *pictures) if get is not None]

        def first_given(cells: Cells) -> str:
            cells = self._padded(cells)
            return next((get(cells) for get in getters if get(cells)), "")

        return first_given

    def _column(self, column: int) -> Getter:
        def get(cells: Cells) -> str:
            return cells[column].strip()

        self._plain[get] = self._header[column]
        return get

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
        if "{" not in template:
            return self._by_name(role, template)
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
