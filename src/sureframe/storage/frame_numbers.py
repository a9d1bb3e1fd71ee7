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
    {".avif", ".bmp", ".dpx", ".exr", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)
_NUMBER = re.compile(r"(\d+(?:\.\d{3,}$)?)")
"""Only the end of a name may have decimals, as a timestamp does."""
_CLOCK = re.compile(r"(?<!\d)(?:19|20)\d\d(?:\D?\d\d){2}\D{0,4}\d\d(?:\D?\d\d){2}")
"""A date and a time of day, as in a time-lapse camera's names."""
_FLOW = re.compile(r"(flow_)?[xy]_")
"""mmaction2 keeps a video's optical flow beside its frames."""


def numbered(names: Iterable[str], pattern: str, listed: range | None = None) -> dict[int, str]:
    """The name of each frame's picture, in order. The lowest number is frame 0, and a gap is a missing frame.

    ``listed`` are the frames that a rawframe list names. Only those are given, and the first of them is frame 0.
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
    found.sort(key=len, reverse=True)
    by_number = _by_number(found[0])
    for other in found[1:]:
        if not _is_stray(other, by_number):
            raise _ambiguous(*sorted((min(found[0]), min(other))))
    if listed is None:
        return _by_frame(by_number)
    frames = _by_listed_frame(by_number, listed.stop)
    frames = {frame - listed.start: name for frame, name in frames.items() if frame in listed}
    if not frames:
        message = f"the folder has none of the {len(listed)} listed pictures, from frame {listed.start} on"
        raise StorageError(Reason.MISSING, message)
    return frames


def _is_stray(pictures: dict[str, list[str]], series: dict[int | Fraction, str]) -> bool:
    """Whether it is a lone picture, such as a copy or a cover, that would not carry the series on at either end."""
    if len(pictures) > 1 or len(series) == 1:
        return False
    [texts] = pictures.values()
    return {min(series) - 1, max(series) + 1}.isdisjoint(map(Fraction, texts))


def _by_number(pictures: dict[str, list[str]]) -> dict[int | Fraction, str]:
    """A name may hold several numbers. The first that varies is the picture's."""
    clocks = {found[0] for found in map(_CLOCK.search, pictures) if found}
    if len(clocks) == len(pictures) > 1:
        # A clock's digits skip from 59 to 100, so they give only the order.
        return dict(enumerate(sorted(pictures, key=lambda name: [*map(Fraction, pictures[name])]), 1))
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


def _by_listed_frame(names: dict[int | Fraction, str], count: int) -> dict[int, str]:
    """A list has ``count`` frames. As in mmaction2, picture 1 is the first, unless there is a picture 0."""
    numbers = sorted(names)
    is_in_steps = numbers[-1] > count and all(number + 1 not in names for number in numbers)
    starts_later = numbers[0] > count >= len(numbers)
    if is_in_steps or starts_later or isinstance(numbers[0], Fraction):
        return _by_frame(names)  # These are not the numbers of frames.
    first = min(1, numbers[0])
    return {int(number - first): names[number] for number in numbers}


def _ambiguous(first: str, second: str) -> StorageError:
    return StorageError(
        Reason.MISSING,
        f"the folder has no single series of pictures, since it holds both {first!r} and {second!r}: "
        "end the path with a pattern that chooses one, such as /img_*.jpg",
    )
