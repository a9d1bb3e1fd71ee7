"""Reads mmaction2's lists of frame folders: ``folder frames label``, or ``folder offset frames label``."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from sureframe.manifests.readers.columns import COMMENTED_OUT, TOTALS, is_totals_word, parent_folder
from sureframe.manifests.rows import (
    LONGEST_PATH,
    BadLine,
    Listed,
    ManifestOptions,
    Row,
    Skipped,
    Wanted,
    locate,
)
from sureframe.storage.frame_folder import FolderTerms

FORMATS = ("rawframes", "rawframes_offset")
_NUMBER = re.compile(r"-?\d{1,18}")
_TITLE = Skipped("lines above the first folder that may be titles")


def is_rawframe_list(head: Sequence[str], options: ManifestOptions, root: str) -> bool:
    """Whether most lines are a name with no video's extension, and then two numbers or more."""
    if options.format is not None:
        return options.format in FORMATS
    lines = [line.strip() for line in head if line.strip() and not line.startswith("#")]
    found = []
    for line in lines:
        folder, numbers = _split(line)
        if len(numbers) >= 2 and not re.search("[,;|\t]", folder) and not _names_video(folder, options):
            found.append(line)
    if 2 * len(found) <= len(lines):
        return False
    # In `take 12 3`, the first number may belong to a file's name.
    return not any(os.path.lexists(locate(root, line.rsplit(maxsplit=1)[0])) for line in found[:10])


def rawframe_rows(lines: Iterable[str], options: ManifestOptions, wanted: Wanted) -> Iterator[Listed]:
    if options.path or options.start or options.end or options.label not in (None, "{folder}"):
        raise BadLine(1, "no header names the columns that were asked for")
    is_started = False
    for number, raw in enumerate(lines, 1):
        text = raw.strip().lstrip("\ufeff")
        folder, numbers = _split(text)
        if not text or text.startswith("#"):
            if len(numbers) >= 2:
                yield COMMENTED_OUT
        elif is_totals_word(text):
            yield TOTALS
        elif not is_started and len(numbers) < 2:
            yield _TITLE
        else:
            is_started = True
            try:
                yield _row(folder, numbers, options, wanted, number)
            except BadLine as error:
                yield error.row()


def _names_video(text: str, options: ManifestOptions) -> bool:
    return any(options.may_be_row(word.strip("\"'")) for word in text.split())


def _split(text: str) -> tuple[str, list[int]]:
    """The folder, whose name may hold spaces, and the numbers after it."""
    if len(text) > LONGEST_PATH:
        return text, []
    words = list(re.finditer(r"\S+", text))
    numbers: list[int] = []
    while len(words) > 1 and _NUMBER.fullmatch(words[-1][0]):
        numbers.append(int(words.pop()[0]))
    folder = text[: words[-1].end()] if words else ""
    return folder.strip("\"'"), numbers[::-1]


def _row(folder: str, numbers: list[int], options: ManifestOptions, wanted: Wanted, line: int) -> Row:
    has_offset = options.format == "rawframes_offset"
    if not has_offset and len(numbers) > 2:
        raise BadLine(
            line,
            "it has more numbers than 'folder frames label': if the first is an offset, give "
            "format='rawframes_offset'. For several labels, use a table with a column of them",
        )
    if not has_offset:
        numbers = [0, *numbers]
    if len(numbers) != 3 or not folder or "\0" in folder:
        raise BadLine(line, f"it is not 'folder {'offset ' * has_offset}frames label'")
    offset, count, label = numbers
    if offset < 0 or count < 1:
        raise BadLine(line, f"it gives {count} frames from frame {offset}")
    terms = FolderTerms(listed=range(offset, offset + count))
    row = Row(f"{terms}{folder}", str(label), None, (line, line))
    if options.label:
        row = row._replace(label=parent_folder(folder) or None)
    if wanted:
        row = row._replace(values=wanted.among({"label": row.label}, line))
    return row
