"""Reads the ``path label`` lists of SlowFast, VideoMAE and UCF101, and DALI's ``file_list``."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from sureframe.manifests.columns import to_segment
from sureframe.manifests.rows import VIDEO_SUFFIX, BadLine, ManifestOptions, Row

# A path may hold spaces, so it ends at its last video extension or, failing that, before a last integer.
_BY_SUFFIX = re.compile(rf"""(["']?)(.*{VIDEO_SUFFIX})\1(?:\s+(.*))?""")
_BY_NUMBER = re.compile(r"""(["']?)(.*\S)\1\s+(-?\d+)""")
_NUMBER = re.compile(r"-?\d+(\.\d*)?")


def list_rows(
    lines: Iterable[str], head: Sequence[str], options: ManifestOptions, folder: str
) -> Iterator[Row]:
    if options.path or options.start or options.end or options.label not in (None, "{folder}"):
        raise BadLine(1, "no header names the columns that were asked for")
    split_head = [_split(line.strip()) for line in head]
    style = options.format or ("dali" if any(len(fields) == 3 for _, fields, _ in split_head) else None)
    has_suffixes = any(is_video for _, _, is_video in split_head)
    class_ids, started = _ucf101_class_ids(folder), False
    for number, line in enumerate(lines, 1):
        text = line.strip().lstrip("\ufeff")
        if not text:
            continue
        path, fields, is_video = _split(text)
        is_title = has_suffixes and not is_video and not started and "/" not in text
        if is_title or text.startswith("# ") or (text.startswith("#") and not is_video):
            continue
        started = True
        if options.label or (class_ids and not fields):
            name = os.path.basename(os.path.dirname(path.replace("\\", "/")))
            yield Row(path, (name if options.label else class_ids.get(name)) or None, None, (number, number))
        elif len(fields) < 2:
            yield Row(path, fields[0] if fields else None, None, (number, number))
        else:
            yield _row_with_extra_fields(path, fields, style, number)


def _split(text: str) -> tuple[str, list[str], bool]:
    """Split a line into the path, the fields after it, and whether the path has a video's extension."""
    if found := _BY_SUFFIX.fullmatch(text):
        rest = found[3] or ""
        fields = rest.split("\t" if "\t" in rest else None)
        if len(fields) > 1 and "\t" not in rest and not _NUMBER.fullmatch(fields[-1]):
            fields = [rest]  # The words form one label.
        return found[2], [field.strip() for field in fields], True
    found = _BY_NUMBER.fullmatch(text)
    return (found[2], [found[3]], False) if found else (text, [], False)


def _row_with_extra_fields(path: str, fields: list[str], style: str | None, number: int) -> Row:
    if style == "slowfast" and len(fields) == 2:
        return Row(path, fields[1], None, (number, number))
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
    end = fields[2] if len(fields) == 3 and fields[2].strip("0.") else ""
    try:
        return Row(path, fields[0], to_segment(fields[1], end, includes_end=True), (number, number))
    except ValueError as error:
        raise BadLine(number, str(error)) from None


def _ucf101_class_ids(folder: str) -> dict[str, str]:
    """Read each folder's id from classInd.txt. UCF101's train lists use these; its test lists have none."""
    with (
        contextlib.suppress(OSError, UnicodeError),
        open(os.path.join(folder, "classInd.txt"), encoding="utf-8-sig") as file,
    ):
        return {pair[1]: pair[0] for pair in map(str.split, file) if len(pair) == 2}
    return {}
