"""Reads a manifest that is text: a table, JSON, or a list of paths."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from sureframe.manifests.decoding import codec_of, parse_json
from sureframe.manifests.readers import rawframes
from sureframe.manifests.readers.lists import list_rows
from sureframe.manifests.readers.records import Record, item_rows, record_rows
from sureframe.manifests.readers.tables import LONGEST_LINE, delimited_rows, find_table
from sureframe.manifests.rows import BadLine, Listed, ManifestOptions, Row, Wanted, has_stray_bytes

_HEAD_LINES = 200
_CHUNK = 1 << 20
_ARRAY = re.compile(r"""\s*\[\s*(?:\{\s*"|\[\s*"|"|\]\s*$)""")


def text_rows(path: str, options: ManifestOptions, root: str, wanted: Wanted) -> Iterator[Listed]:
    for row in _rows(path, options, root, wanted):
        if isinstance(row, Row) and _has_stray_bytes(row, root, wanted):
            cause = "it isn't in the encoding of the file's other lines: save the file as UTF-8"
            yield BadLine(row.lines[0], cause).row(row.lines)._replace(split=row.split)
        else:
            yield row


def _has_stray_bytes(row: Row, root: str, wanted: Wanted) -> bool:
    """A path may have them if they name a real file."""
    if has_stray_bytes(row.path) and not os.path.lexists(os.path.join(root, row.path)):
        return True
    if row.label is not None and has_stray_bytes(row.label):
        return True
    if not wanted.names or row.values is None:
        return False
    values = (row.values[name] for name in wanted.names)
    return any(isinstance(value, str) and value != row.path and has_stray_bytes(value) for value in values)


def _rows(path: str, options: ManifestOptions, root: str, wanted: Wanted) -> Iterator[Listed]:
    if is_json_array(path):
        options.refuse("JSON", "format")
        yield from item_rows(json_array(path), options, wanted)
        return
    with open_text(path) as file:
        rest = _bounded_lines(file)
        head = list(itertools.islice(rest, _HEAD_LINES))
        lines = itertools.chain(head, rest)
        first = next(filter(None, map(str.strip, head)), "")
        if re.match(r'\{\s*(?:"|$)', first) or path.lower().endswith((".json", ".jsonl", ".ndjson")):
            options.refuse("JSON", "format")
            is_cut_line = len(first) > 1 and path.lower().endswith((".jsonl", ".ndjson"))
            if first.endswith(("{", "[")) and not is_cut_line:
                raise BadLine(
                    1, "one JSON object runs over several lines; give an array, or one object a line"
                )
            yield from record_rows(_json_lines(lines), options, root, wanted)
            return
        if rawframes.is_rawframe_list(head, options, root):
            yield from rawframes.rawframe_rows(lines, options, wanted)
            return
        table = find_table(head, options)
        if table is None:
            yield from list_rows(lines, head, options, os.path.dirname(path), wanted)
        else:
            options.refuse("a table that has a header or delimiters", "format")
            yield from delimited_rows(lines, head, table, options, root, wanted)


def _bounded_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(file.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise BadLine(number, f"it is longer than the limit of {LONGEST_LINE:,} characters")
        yield line


def _json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        text = line.strip().lstrip("\ufeff")
        if not text or text.startswith(("#", "//")):
            continue
        try:
            record = parse_json(text.removesuffix(","))
        except ValueError as error:
            record = BadLine(
                number, f"it is not JSON ({getattr(error, 'msg', error)}); give one object a line"
            )
        if not isinstance(record, dict | BadLine):
            record = BadLine(number, "it is not a JSON object; give one object a line")
        yield number, record


def is_json_array(path: str) -> bool:
    try:
        with open_text(path) as file:
            start = file.read(4096)
    except (OSError, ValueError):  # Reading its rows will say why.
        return False
    if path.lower().endswith(".json"):
        return start.lstrip().startswith("[")
    return _ARRAY.match(start) is not None


def json_array(path: str) -> list[Any]:
    with open_text(path) as file:
        text = file.read()
    try:
        items: list[Any] = parse_json(text)
    except ValueError as error:
        raise BadLine(0, f"it is not one JSON array ({error})") from None
    return items


def encoding(path: str) -> tuple[bool, str]:
    """Return whether the manifest has a byte order mark, and a codec that names its byte order."""
    sample = _telling_part(path)
    found = codec_of(sample)
    if found is None:
        raise BadLine(
            1, "this is not text, or it is cut short; a manifest is CSV, TSV, JSON or a list of paths"
        )
    if found[1] == "cp1252" and _has_utf8_line(sample):
        # Windows-1252 would garble those lines unseen. As UTF-8, the others have stray bytes, and fail.
        return sample.startswith("\ufeff".encode()), "utf_8"
    return found


def _telling_part(path: str) -> bytes:
    """The file's start, and its first chunk that isn't ASCII. ASCII is the same in each encoding that may follow."""
    with open(path, "rb") as file:
        start = file.read(512)
        chunk = file.read(_CHUNK)
        while chunk and chunk.isascii() and start.isascii() and 0 not in start:
            chunk = file.read(_CHUNK)
        # Two ASCII bytes end a character in every encoding.
        while not chunk[-2:].isascii() and len(chunk) < _CHUNK + 65536 and file.peek(1):
            chunk += file.read(4)
    return start + chunk


def _has_utf8_line(data: bytes) -> bool:
    lines = (line for line in data.splitlines() if not line.isascii())
    return any(not has_stray_bytes(line.decode(errors="surrogateescape")) for line in lines)


def open_text(path: str) -> TextIO:
    """Open the manifest as text, after its mark. Line endings and bytes that aren't in its encoding are kept."""
    has_mark, codec = encoding(path)
    file = open(path, encoding=codec, errors="surrogateescape", newline="")  # noqa: SIM115
    if has_mark:
        file.read(1)
    return file
