"""Turns bytes into text, and text into JSON values."""

from __future__ import annotations

import json
import math
from typing import Any

DEEPEST_JSON = 100
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]
"""In order of preference. The library's own ranking suits prose, and takes a few paths for UTF-16."""


def codec_of(data: bytes) -> tuple[bool, str] | None:
    """Whether the text starts with a byte order mark, and a codec that keeps the mark. None if it isn't text."""
    import charset_normalizer

    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    for match in sorted(matches, key=lambda match: _ENCODINGS.index(match.encoding)):
        if not _is_plausible(str(match), match.encoding):
            continue
        if match.encoding in ("utf_16", "utf_32"):
            byte_order = "le" if data[0] == 0xFF else "be"
            return True, f"{match.encoding}_{byte_order}"
        return match.bom, match.encoding
    return None


def _is_plausible(text: str, encoding: str) -> bool:
    """A zero far into the text is one row's fault. At its start, zeros show a binary file or a wider encoding."""
    start = text[:512]
    first_line, _, rest = start.partition("\n")
    if "\0" in first_line + rest[:1] or 4 * start.count("\0") > len(start):
        return False
    # Nearly any bytes are valid UTF-16, but a manifest has a line break or an extension.
    return not encoding.endswith(("_le", "_be")) or "\n" in text or "." in text


def parse_json(text: str) -> Any:
    """Raises ValueError. Depth is limited because the value is later pickled and copied by recursion."""
    too_deep = ValueError(f"it is nested deeper than the limit of {DEEPEST_JSON} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    if text.count("[") + text.count("{") > DEEPEST_JSON and _is_too_deep(value):
        raise too_deep
    return value


def _is_too_deep(value: Any) -> bool:
    level = _containers([value])
    for _ in range(DEEPEST_JSON):
        level = [child for container in level for child in _containers(container)]
    return bool(level)


def _containers(parent: Any) -> list[Any]:
    """The lists and dicts that lie directly in a list or a dict."""
    if isinstance(parent, dict):
        parent = parent.values()
    return [child for child in parent if isinstance(child, list | dict)]
