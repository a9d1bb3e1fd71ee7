"""Reads the ``path label`` lists of SlowFast, VideoMAE and UCF101, and DALI's ``file_list``."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sureframe.manifests.readers import known_datasets
from sureframe.manifests.readers.columns import COMMENTED_OUT, TOTALS, is_totals_word, parent_folder
from sureframe.manifests.readers.spans import to_segment
from sureframe.manifests.rows import (
    LONGEST_PATH,
    PICTURE_SUFFIX,
    VIDEO_SUFFIX,
    BadLine,
    Listed,
    ManifestOptions,
    Row,
    Skipped,
    Wanted,
    require_path,
)

# A path may hold spaces, so it ends at its last video extension or, failing that, before a last integer.
_BY_SUFFIX = re.compile(rf"""(["']?)(.*{VIDEO_SUFFIX})\1(?:\s+(.*))?""")
_BY_ANY_SUFFIX = re.compile(rf"""(["']?)(.*(?:{VIDEO_SUFFIX}|{PICTURE_SUFFIX}))\1(?:\s+(.*))?""")
_BY_NUMBER = re.compile(r"""(["']?)(.*\S)\1\s+(-?\d+)""")
_NUMBER = re.compile(r"-?\d+(\.\d*)?")
_ABOVE_FIRST_VIDEO = Skipped("lines above the first video that may be titles")


class _Line(NamedTuple):
    path: str
    fields: list[str]
    """Those after the path."""
    is_video: bool
    """Whether the path has a video's extension."""


def list_rows(
    lines: Iterable[str], head: Sequence[str], options: ManifestOptions, folder: str, wanted: Wanted
) -> Iterator[Listed]:
    if options.path or options.start or options.end or options.label not in (None, "{folder}"):
        raise BadLine(1, "no header names the columns that were asked for")
    first_lines = [_split(line.strip(), options) for line in head]
    style = options.format
    if style is None and any(len(line.fields) == 3 for line in first_lines):
        style = "dali"
    has_suffixes = any(line.is_video for line in first_lines)
    class_ids = known_datasets.ucf101_class_ids(folder)
    is_started = False
    for number, raw in enumerate(lines, 1):
        text = raw.strip().lstrip("\ufeff")
        if not text:
            continue
        line = _split(text, options)
        is_other_text = has_suffixes and not line.is_video and "/" not in text
        is_comment = text.startswith("# ") or (text.startswith("#") and not line.is_video)
        if is_comment:
            if line.is_video:
                yield COMMENTED_OUT
            continue
        if is_other_text and not is_started:
            if line.fields:
                yield _ABOVE_FIRST_VIDEO
            continue
        is_started = True
        if is_other_text and is_totals_word(text):
            yield TOTALS
            continue
        try:
            if options.label and style != "dali":
                # With label="{folder}" the one or two fields that hold a label don't matter.
                row = _row(line._replace(fields=[]), style, number)
            else:
                row = _row(line, style, number)
            if options.label:
                row = row._replace(label=parent_folder(line.path) or None)
            elif class_ids and not line.fields:
                row = row._replace(label=class_ids.get(parent_folder(line.path)))
            if wanted:
                row = row._replace(values=wanted.among({"label": row.label}, number))
        except BadLine as error:
            row = error.row()
        yield row


def _split(text: str, options: ManifestOptions) -> _Line:
    if len(text) > LONGEST_PATH:
        return _Line(text, [], False)
    by_suffix = _BY_ANY_SUFFIX if options.images else _BY_SUFFIX
    found = by_suffix.fullmatch(text)
    if found:
        rest = found[3] or ""
        if "\t" in rest:
            fields = rest.split("\t")
        else:
            fields = rest.split()
            if len(fields) > 1 and not _NUMBER.fullmatch(fields[-1]):
                fields = [rest]  # The words form one label.
        return _Line(found[2], [field.strip() for field in fields], True)
    found = _BY_NUMBER.fullmatch(text)
    if found:
        return _Line(found[2], [found[3]], False)
    return _Line(text, [], False)


def _row(line: _Line, style: str | None, number: int) -> Row:
    path, fields, _ = line
    lines = (number, number)
    require_path(path, number)
    if not fields:
        return Row(path, None, None, lines)
    if len(fields) == 1:
        return Row(path, fields[0], None, lines)
    if style == "slowfast" and len(fields) == 2:
        return Row(path, fields[1], None, lines)
    if style != "dali" and len(fields) == 2:
        raise BadLine(
            number,
            "three fields could be DALI's 'path label start' or SlowFast's 'path frames label': "
            "say which with format='dali' or format='slowfast'",
        )
    if len(fields) > 3 or style == "slowfast":
        raise BadLine(
            number, f"it has {len(fields)} fields after the path; a list has 'path label [start end]'"
        )
    # In DALI's lists, an end of zero means the end of the video.
    end = ""
    if len(fields) == 3 and fields[2].strip("0."):
        end = fields[2]
    try:
        return Row(path, fields[0], to_segment(fields[1], end, includes_end=True), lines)
    except ValueError as error:
        raise BadLine(number, str(error)) from None
