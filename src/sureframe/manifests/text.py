"""Reads a manifest that is text: a table, JSON, or a list of paths."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from typing import Any, TextIO

from sureframe.manifests.lists import list_rows
from sureframe.manifests.records import item_rows, record_rows
from sureframe.manifests.rows import ManifestOptions, Row, Wanted
from sureframe.manifests.tables import delimited_rows, find_table, json_lines

_HEAD_LINES = 200


def text_rows(path: str, options: ManifestOptions, root: str, wanted: Wanted) -> Iterator[Row]:
    if is_json_array(path):
        yield from item_rows(json_array(path), options, wanted)
        return
    with open_text(path) as file:
        head = list(itertools.islice(file, _HEAD_LINES))
        lines = itertools.chain(head, file)
        if "".join(head).lstrip().startswith('{"') or path.endswith((".json", ".jsonl", ".ndjson")):
            yield from record_rows(json_lines(lines), options, root, wanted)
        elif table := find_table(head, options):
            yield from delimited_rows(lines, table, options, root, wanted)
        else:
            for row in list_rows(lines, head, options, os.path.dirname(path)):
                yield row._replace(values=wanted.among({"label": row.label}, row.lines[0])) if wanted else row


def is_json_array(path: str) -> bool:
    if not path.endswith(".json"):
        return False
    with open_text(path) as file:
        return file.read(4096).lstrip().startswith("[")


def json_array(path: str) -> list[Any]:
    with open_text(path) as file:
        try:
            items: list[Any] = json.load(file)
        except ValueError as error:
            raise ValueError(f"{path}: it is not one JSON array ({error})") from None
    return items


def encoding(path: str) -> tuple[bool, str]:
    """Return whether the manifest has a byte order mark, and a codec that names its byte order."""
    with open(path, "rb") as file:
        head = file.read(512)
    codec = json.detect_encoding(head)
    if codec in ("utf-16", "utf-32"):
        return True, codec + ("-le" if head[0] == 0xFF else "-be")
    if codec == "utf-8-sig" or 0 not in head:
        return codec == "utf-8-sig", "utf-8"  # Windows-1252 too: see rows.readable.
    # detect_encoding sees four bytes: too few for binary files, or UTF-16 with a non-Latin start.
    even, odd = head[::2], head[1::2]
    for high, low, codec in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return False, codec
    raise ValueError(f"{path}: this is not text; a manifest is CSV, TSV, JSON Lines or a list of paths")


def open_text(path: str) -> TextIO:
    """Open the manifest as text, after its mark. Line endings and bytes that aren't UTF-8 are kept."""
    has_mark, codec = encoding(path)
    file = open(path, encoding=codec, errors="surrogateescape", newline="")  # noqa: SIM115
    file.read(int(has_mark))
    return file
