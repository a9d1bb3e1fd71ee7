"""Turns a row's start and end into seconds, and tells the columns that count in another unit by their names."""

from __future__ import annotations

import functools
import math
import re
import unicodedata

from sureframe.manifests.rows import BLANKS, BadLine, brief
from sureframe.sampling.request import Segment

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?\+?((?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?)")
_THOUSANDS = re.compile(r"\d{1,3}([,. '])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+|\d{1,3}( )\d{3}")
"""Only where the mark can't be a decimal one: 1,200.5 and 1 200, but not 1,200."""
_TO_THE_END = re.compile(r"-1(?:[.,]0*)?")

_SIDES = {"start": "start|begin|from|first", "end": "end|stop|to|last"}
_FILLERS = "time|timestamp|in|clip|segment|video|action|idx|index|id|no|num|number|json"
_PER_SECOND = {
    "ms|msecs?|millis|milliseconds?": 10**3,
    "us|usecs?|micros|microseconds?": 10**6,
    "ns|nsecs?|nanos|nanoseconds?": 10**9,
}
_FRAMES = "frames?"
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_FRAME_ADVICE = (
    "Datasets differ in whether they count frames from 0 and include the last, so give a sampler function that reads "
    "them from its row"
)


def to_segment(
    start: str, end: str, *, includes_end: bool = False, per_second: tuple[int, int] = (1, 1)
) -> Segment | None:
    """A blank, or an end of -1, leaves that side open. ``per_second`` gives the units of the start and the end."""
    first = _parse_time(start, per_second[0])
    last = None
    if "-" not in end or not _TO_THE_END.fullmatch(end):
        last = _parse_time(end, per_second[1])
    if last is not None and last <= (first or 0):
        raise ValueError(f"the end ({end}) is not after the start ({start or 0})")
    if not first and last is None:
        return None
    return Segment(first or 0.0, last, includes_end)


def units_of(start: str | None, end: str | None, line: int) -> tuple[int, int]:
    """How many of each column's units make a second. Raises BadLine for a column of frame numbers."""
    return _per_second("start", start or "", line), _per_second("end", end or "", line)


@functools.lru_cache(maxsize=1 << 12)
def side_in_other_unit(name: str) -> str | None:
    """``"start"`` or ``"end"`` for a name such as ``start_ms`` or ``lastFrame``."""
    key = "".join(_WORD.findall(name)).lower()
    unit = "|".join([*_PER_SECOND, _FRAMES])
    filler = f"(?:{_FILLERS})*"
    for side, words in _SIDES.items():
        orders = f"(?:{words}){filler}(?:{unit})|(?:{unit}){filler}(?:{words})"
        if re.fullmatch(f"{filler}(?:{orders}){filler}", key):
            return side
    return None


def not_used(side: str, name: str, line: int) -> BadLine:
    """The error for a column that would be passed over, so that the whole video would stand for a part of it."""
    if _counts_frames(name):
        advice = _FRAME_ADVICE
    else:
        advice = f"Give {side}={name!r} to use it, in the unit that its name gives"
    return BadLine(
        line,
        f"the column {name!r} seems to narrow each video, but isn't in seconds. {advice}. "
        f"If the files are cut already, name it in columns=",
    )


def _counts_frames(name: str) -> bool:
    return side_in_other_unit(name) is not None and "frame" in name.lower()


def _per_second(side: str, name: str, line: int) -> int:
    name = name.strip("{}")
    if _counts_frames(name):
        raise BadLine(line, f"{side}={name!r} names frame numbers, and not times. {_FRAME_ADVICE}")
    words = [word.lower() for word in _WORD.findall(name)]
    for unit, count in _PER_SECOND.items():
        is_last_word = bool(words) and re.fullmatch(unit, words[-1])
        if is_last_word or (
            side_in_other_unit(name) and re.search(f"^(?:{unit})|(?:{unit})$", "".join(words))
        ):
            return count
    return 1


def _parse_time(text: str, per_second: int) -> float | None:
    """Parse a number, with a decimal point or comma, or [H:]M:S. A blank gives None."""
    if text in BLANKS:
        return None
    # Nearly every time is plain digits, and this is quick.
    if len(text) < 20 and text.replace(".", "", 1).isdecimal():
        return float(text) / per_second
    plain = unicodedata.normalize("NFKC", text).removeprefix("0 days ")  # As pandas writes a duration.
    grouped = _THOUSANDS.fullmatch(plain)
    if grouped:
        plain = plain.replace(grouped[1] or grouped[2], "")
    elif per_second > 1 and re.fullmatch(r"\d{1,3}(?:,\d{3})+", plain):
        plain = plain.replace(",", "")  # Nobody gives milliseconds to three decimals.
    found = _TIME.fullmatch(plain)
    if found:
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in found.groups("0"))
        value = seconds + 60 * minutes + 3600 * hours
        if ":" not in plain:
            value /= per_second
        if value < math.inf:
            return value
    raise ValueError(f"{brief(text)!r} is not a time: give seconds from 0, or H:M:S")
