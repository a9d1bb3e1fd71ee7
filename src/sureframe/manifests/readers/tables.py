"""Reads manifests of delimited text, such as CSV."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from sureframe.manifests.readers.blocks import CellBlocks, TextRecord
from sureframe.manifests.readers.columns import COMMENTED_OUT, Columns, count_known_names
from sureframe.manifests.rows import (
    BadLine,
    Block,
    Listed,
    ManifestOptions,
    Row,
    Wanted,
    find_column,
    looks_like_video,
)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 12
_FREE_TEXT = re.compile("caption|text|title|descr|prompt|sentence|question|note|comment", re.IGNORECASE)
LONGEST_LINE = 64 << 20
"""In characters. It is also the limit on a cell that runs over several lines."""


@dataclass(frozen=True)
class Table:
    delimiter: str
    header: Sequence[str]
    skip: int
    """The number of lines before the first record."""


def find_table(head: Sequence[str], options: ManifestOptions) -> Table | None:
    """Find the delimiter and header in a file's first lines. Return None for a space-separated list."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    best = None
    score = 0
    numbered = [(number, line) for number, line in enumerate(head, 1) if line.strip(_DELIMITERS + " \r\n")]
    for number, line in numbered[:_MAX_TITLE_LINES]:
        splits = {delimiter: _split(line, delimiter) for delimiter in (*_DELIMITERS, _NO_DELIMITER)}
        if any(map(options.may_be_row, itertools.chain(line.split(), *splits.values()))):
            break
        for delimiter, cells in splits.items():
            found = 2 * count_known_names(cells, options)
            if len(cells) > 1:
                found += 1
            # If two lines score alike, the later one is the header and the earlier one a title.
            if found >= max(2, score) and (len(cells) > 1 or (delimiter == _NO_DELIMITER and cells[0] != "")):
                best = Table(delimiter, cells, number)
                score = found
    return (
        best
        or _table_from_records(numbered, options.may_be_row)
        or _table_from_shape(numbered, options.may_be_row)
    )


def _table_from_records(numbered: list[tuple[int, str]], is_source: Callable[[str], bool]) -> Table | None:
    for delimiter in _DELIMITERS:
        records = [(number, _split(line, delimiter)) for number, line in numbered]
        videos = [
            (number, cells) for number, cells in records if len(cells) > 1 and any(map(is_source, cells))
        ]
        if not videos or 2 * len(videos) < len(records):
            continue
        number, cells = videos[0]
        if delimiter == "\t" and is_source(cells[0]) and number == records[0][0]:
            return None  # The list reader handles tabs as well as spaces.
        column = [is_source(cell) for cell in cells].index(True)
        if column and any(len(other) == 1 and is_source(other[0]) for _, other in records):
            continue  # The delimiter is part of the paths.
        above = next((other for line, other in reversed(records) if line < number), [])
        if len([cell for cell in above if cell]) > 1:
            return Table(delimiter, above, number - 1)
        for earlier, other in reversed(records):
            # A record that has lost its path is no title.
            if earlier == number - 1 and len(other) == len(cells) and not other[column]:
                number = earlier
        while not cells[-1]:
            cells.pop()
        if len(cells) not in (1, 2, 4) or (column and len(cells) != 2):
            raise BadLine(number, f"there is no header to say what its {len(cells)} fields are: add one")
        if column:
            return Table(delimiter, ["label", "path"], number - 1)
        return Table(delimiter, ["path", "label", "start", "end"][: len(cells)], number - 1)
    return None


def _table_from_shape(numbered: list[tuple[int, str]], is_source: Callable[[str], bool]) -> Table | None:
    """Lines that name no video, but have one number of fields, are a table whose names we don't know."""
    if any(is_source(word) for _, line in numbered for word in line.split()[:1]):
        return None
    for delimiter in _DELIMITERS:
        records = [(number, _split(line, delimiter)) for number, line in numbered]
        widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
        for width, count in widths.most_common(1):
            number, header = next(record for record in records if len(record[1]) == width)
            is_list = delimiter == "\t" and width == 2 and header[1].lstrip("-").isdecimal()
            is_one_path = any(map(is_source, " ".join(header).split()))
            if 2 * count > len(records) and not is_list and not is_one_path:
                return Table(delimiter, header, number)
    return None


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [
            cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]
    except csv.Error:
        return [line]


class _Lines(Iterator[str]):
    """Feeds csv.reader, and can take back the lines that an open quote swallowed."""

    def __init__(self, lines: Iterator[str], number: int) -> None:
        self._lines = lines
        self._given_back: deque[str] = deque()
        self._reread = 0
        self.number = number
        """Of the last line that was taken."""
        self.taken: list[str] = []

    def __next__(self) -> str:
        if self._given_back:
            line = self._given_back.popleft()
        else:
            line = next(self._lines)
        self.number += 1
        self.taken.append(line)
        return line

    def give_back_all_but_first(self) -> None:
        later = self.taken[1:]
        self._reread += len(later)
        if self._reread > 10 * self.number + 100_000:  # Each open quote may swallow the whole file again.
            raise BadLine(
                self.number - len(later), "too many quotes are not closed to tell where each row ends"
            )
        self._given_back.extendleft(reversed(later))
        self.number -= len(later)


def _records(lines: Iterable[str], table: Table) -> Iterator[TextRecord]:
    feed = _Lines(itertools.islice(lines, table.skip, None), table.skip)
    reader = csv.reader(feed, delimiter=table.delimiter, skipinitialspace=True)
    while True:
        first = feed.number + 1
        feed.taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"{error}; is a quote left open?"
        else:
            if len(feed.taken) == 1 or not _has_open_quote(feed.taken, cells, table.delimiter):
                yield (first, feed.number), cells
                continue
            cause = "a quote is not closed"
        feed.give_back_all_but_first()
        yield (first, first), BadLine(first, cause)


def delimited_rows(
    lines: Iterable[str],
    head: Sequence[str],
    table: Table,
    options: ManifestOptions,
    root: str,
    wanted: Wanted,
) -> Iterator[Listed]:
    first_records = (_split(line, table.delimiter) for line in head[table.skip :])
    sample = next((cells for cells in first_records if any(map(options.may_be_row, cells))), [])
    columns = Columns(table.header, sample, options, root, max(1, table.skip))
    columns.require_spans_used(wanted)
    width = len(table.header)
    names = _distinct(table.header)
    records: Iterable[TextRecord | Block] = _records(lines, table)
    roles = columns.plain()
    has_columns = all(find_column(name, names) for name in wanted.names)
    if wanted.takes_blocks and roles is not None and has_columns and names == list(table.header):
        records = CellBlocks(names, roles, wanted).among(_records(lines, table))
    for found in records:
        if isinstance(found, Block):
            yield found
            continue
        span, cells = found
        if isinstance(cells, BadLine):
            yield cells.row(span)
            continue
        if _is_no_record(cells, table):
            continue
        if _is_comment(cells, table):
            if any(options.may_be_row(cell.strip()) for cell in cells):
                yield COMMENTED_OUT
            continue
        if len(cells) > width and "".join(cells[width:]).strip():
            cause = f"it has {len(cells)} fields for {width} columns: quote a value that holds {table.delimiter!r}"
            yield BadLine(span[0], cause).row(span)
            continue
        row = columns.row(cells, span)
        if wanted and isinstance(row, Row) and row.source is None:
            record = dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False))
            try:
                row = row._replace(values=wanted.among(record, span[0]))
            except BadLine as error:
                row = error.row(span, row.label)._replace(path=row.path, split=row.split)
        yield row


def _distinct(header: Sequence[str]) -> list[str]:
    """A name that the header repeats gets a number, as pandas gives it."""
    seen: Counter[str] = Counter()
    names = []
    for name in header:
        if seen[name]:
            names.append(f"{name}.{seen[name]}")
        else:
            names.append(name)
        seen[name] += 1
    return names


def _is_no_record(cells: list[str], table: Table) -> bool:
    """A blank line, or the header again, as in files that were joined."""
    if not "".join(cells).strip():
        return True
    if cells[0].strip("\ufeff ") != table.header[0]:
        return False
    return [cell.strip() for cell in cells[1:]] == table.header[1:]


def _is_comment(cells: list[str], table: Table) -> bool:
    """In a whole record whose first column is free text, the mark belongs to that text."""
    if not cells[0].lstrip().startswith("# "):
        return False
    return len(cells) < len(table.header) or not _FREE_TEXT.search(table.header[0])


def _has_open_quote(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Whether a record of several lines is really several records."""
    try:
        next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return _holds_other_rows(cells, delimiter)


def _holds_other_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a cell's later lines have the shape of records. A description may merely name a video."""
    further = (line.split(delimiter) for cell in cells for line in cell.splitlines()[1:])
    own = {column for column, cell in enumerate(cells) if "\n" not in cell and looks_like_video(cell)}
    return any(
        looks_like_video(part.strip('" ')) and (not own or (column in own and len(parts) > 1))
        for parts in further
        for column, part in enumerate(parts)
    )
