"""Reads manifests that have columns: delimited text and JSON Lines."""

from __future__ import annotations

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sureframe.manifests.columns import Columns, count_known_names
from sureframe.manifests.rows import BadLine, ManifestOptions, Row, Wanted, looks_like_video, readable

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 12
_LONGEST_CELL = 64 << 20


@dataclass(frozen=True)
class Table:
    delimiter: str
    header: Sequence[str]
    skip: int
    """The number of lines before the first record."""


def find_table(head: Sequence[str], options: ManifestOptions) -> Table | None:
    """Find the delimiter and header in a file's first lines. Return None for a space-separated list."""
    best, score = None, 0
    numbered = [(number, line) for number, line in enumerate(head, 1) if line.strip(_DELIMITERS + " \r\n")]
    for number, line in numbered[:_MAX_TITLE_LINES]:
        splits = {delimiter: _split(line, delimiter) for delimiter in (*_DELIMITERS, _NO_DELIMITER)}
        if any(map(looks_like_video, itertools.chain(line.split(), *splits.values()))):
            break
        for delimiter, cells in splits.items():
            found = 2 * count_known_names(cells, options) + (len(cells) > 1)
            # If two lines score alike, the later one is the header and the earlier one a title.
            if found >= max(2, score) and (len(cells) > 1 or (delimiter == _NO_DELIMITER and cells[0] != "")):
                best, score = Table(delimiter, cells, number), found
    return best or _table_from_records(numbered)


def _table_from_records(numbered: list[tuple[int, str]]) -> Table | None:
    for delimiter in _DELIMITERS:
        records = [(number, _split(line, delimiter)) for number, line in numbered]
        videos = [
            (number, cells)
            for number, cells in records
            if len(cells) > 1 and any(map(looks_like_video, cells))
        ]
        if not videos or 2 * len(videos) < len(records):
            continue
        number, cells = videos[0]
        if delimiter == "\t" and looks_like_video(cells[0]) and number == records[0][0]:
            return None  # The list reader handles tabs as well as spaces.
        column = [looks_like_video(cell) for cell in cells].index(True)
        if column and any(len(other) == 1 and looks_like_video(other[0]) for _, other in records):
            continue  # The delimiter is part of the paths.
        above = next((other for line, other in reversed(records) if line < number), [])
        if sum(map(bool, above)) > 1:
            return Table(delimiter, above, number - 1)
        while not cells[-1]:
            cells.pop()
        if len(cells) not in (1, 2, 4) or (column and len(cells) != 2):
            raise BadLine(number, f"there is no header to say what its {len(cells)} fields are: add one")
        return Table(
            delimiter,
            ["label", "path"] if column else ["path", "label", "start", "end"][: len(cells)],
            number - 1,
        )
    return None


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [
            cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]
    except csv.Error:
        return [line]


def delimited_rows(
    lines: Iterable[str], table: Table, options: ManifestOptions, root: str, wanted: Wanted
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    records = csv.reader(
        itertools.islice(lines, table.skip, None), delimiter=table.delimiter, skipinitialspace=True
    )
    columns, width, last = None, len(table.header), table.skip
    # A name that the header repeats gets a number, as pandas gives it.
    repeats = (table.header[:column].count(name) for column, name in enumerate(table.header))
    names = [
        readable(name) + f".{count}" * bool(count) for name, count in zip(table.header, repeats, strict=True)
    ]
    try:
        for cells in records:
            span = last + 1, table.skip + records.line_num
            last = span[1]
            joined = "".join(cells).strip()
            if not joined or joined.startswith("# "):
                continue
            if (
                cells[0].strip("\ufeff ") == table.header[0]
                and [c.strip() for c in cells[1:]] == table.header[1:]
            ):
                continue  # Concatenated files repeat the header.
            if len(cells) > width and "".join(cells[width:]).strip():
                cause = f"it has {len(cells)} fields for {width} columns: quote a value that holds {table.delimiter!r}"
                raise BadLine(span[0], cause)
            columns = columns or Columns(table.header, cells, options, root, max(1, table.skip))
            if span[0] < span[1] and _holds_other_rows(cells, table.delimiter):
                raise BadLine(span[0], "a quote is not closed, so the lines after it would be lost")
            row = columns.row(cells, span)
            if wanted:
                record = dict(zip(names, map(readable, [*cells, *[""] * width]), strict=False))
                row = row._replace(values=wanted.among(record, span[0]))
            yield row
    except csv.Error as error:
        raise BadLine(last + 1, f"{error}; is a quote left open?") from None


def _holds_other_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a cell's later lines have the shape of records. A description may merely name a video."""
    further = (line.split(delimiter) for cell in cells for line in cell.splitlines()[1:])
    own = [column for column, cell in enumerate(cells) if "\n" not in cell and looks_like_video(cell)]
    return any(
        looks_like_video(part.strip('" ')) and (not own or (column in own and len(parts) > 1))
        for parts in further
        for column, part in enumerate(parts)
    )


def json_lines(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))
        except ValueError as error:
            raise BadLine(
                number, f"it is not JSON ({getattr(error, 'msg', error)}); give one object a line"
            ) from None
        if not isinstance(record, dict):
            raise BadLine(number, "it is not a JSON object; give one object a line")
        yield number, record
