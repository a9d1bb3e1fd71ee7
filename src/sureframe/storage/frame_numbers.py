"""Numbers the pictures of a folder by their names."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from fractions import Fraction

from sureframe.errors import Reason, StorageError

_SUFFIXES = frozenset(
    {".avif", ".bmp", ".dpx", ".exr", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)
_NUMBER = re.compile(r"(\d+(?:\.\d{3,}$)?)")
"""Only the end of a name may have decimals, as a timestamp does."""
_FLOW = re.compile(r"(flow_)?[xy]_")
"""mmaction2 keeps a video's optical flow beside its frames."""


def numbered(names: Iterable[str], pattern: str) -> dict[int, str]:
    """The name of each frame's picture, in order. The lowest number is frame 0, and a gap is a missing frame.

    Raises StorageError if no picture matches the pattern, or if their order is ambiguous.
    """
    series: defaultdict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
    for name in names:
        stem, suffix = os.path.splitext(name)
        if suffix.lower() in _SUFFIXES and not name.startswith(".") and fnmatchcase(name, pattern):
            parts = _NUMBER.split(stem)
            if len(parts) > 1:
                series[tuple(parts[::2])][name] = parts[1::2]
    found = [pictures for words, pictures in series.items() if not _FLOW.fullmatch(words[0])]
    found = found or list(series.values())
    if not found:
        raise StorageError(Reason.MISSING, f"the folder has no numbered picture that matches {pattern}")
    if len(found) > 1:
        first, second = sorted(map(min, found))[:2]
        raise _ambiguous(first, second)
    return _by_frame(_by_number(found[0]))


def _by_number(pictures: dict[str, list[str]]) -> dict[int | Fraction, str]:
    """A name may hold several numbers. The first that varies is the picture's."""
    columns = list(zip(*pictures.values(), strict=True))
    column = next((column for column in columns if len(set(column)) > 1), columns[-1])
    names: dict[int | Fraction, str] = {}
    for name, text in zip(pictures, column, strict=True):
        number = Fraction(text) if "." in text else int(text)
        if number in names:
            raise _ambiguous(*sorted((names[number], name)))
        names[number] = name
    return names


def _by_frame(names: dict[int | Fraction, str]) -> dict[int, str]:
    """Numbers that rise by multiples of one step count frames. Others, such as times, give only the order."""
    numbers = sorted(names)
    gaps = {later - earlier for earlier, later in itertools.pairwise(numbers)}
    step = min(gaps, default=1)
    if any(gap % step for gap in gaps):
        return dict(enumerate(names[number] for number in numbers))
    return {(number - numbers[0]) // step: names[number] for number in numbers}


def _ambiguous(first: str, second: str) -> StorageError:
    return StorageError(
        Reason.MISSING,
        f"the folder has no single series of pictures, since it holds both {first!r} and {second!r}: "
        "end the path with a pattern that chooses one, such as /img_*.jpg",
    )
