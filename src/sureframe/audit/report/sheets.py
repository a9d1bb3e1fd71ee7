"""Draws contact sheets: frames in a grid, each with its number, and a red border where the mask is False."""

from __future__ import annotations

import math

import numpy as np

from sureframe.media.picture.convert import Pixels
from sureframe.sampling.timeline import Bools, Ints

# Each glyph is 3 pixels wide and 5 high. One octal digit holds the pixels of one row.
_GLYPHS = dict(
    zip(
        "0123456789-",
        ["75557", "26227", "71747", "71717", "55711", "74717", "74757", "71111", "75757", "75717", "00700"],
        strict=True,
    )
)
_GAP = 2
_RED = (230, 40, 40)


def contact_sheet(frames: Pixels, indices: Ints, mask: Bools, columns: int) -> Pixels:
    """Lay out ``frames``, which are T x H x W x 3, as one RGB image."""
    count, height, width, _ = frames.shape
    scale = max(1, min(height, width) // 32 // 2 + 1)
    rows = math.ceil(count / columns)
    sheet = np.full((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, 3), 24, np.uint8)
    for position in range(count):
        row, column = divmod(position, columns)
        top = row * (height + _GAP)
        left = column * (width + _GAP)
        cell = sheet[top : top + height, left : left + width]
        cell[:] = frames[position]
        if not mask[position]:
            cell[: scale + 1] = cell[-scale - 1 :] = cell[:, : scale + 1] = cell[:, -scale - 1 :] = _RED
        label = _draw_number(str(indices[position])).repeat(scale, 0).repeat(scale, 1)[:height, :width]
        cell[height - len(label) :, : label.shape[1]] = label[..., None]
    return sheet


def _draw_number(text: str) -> Pixels:
    glyphs = [
        np.array([[int(row) >> bit & 1 for bit in (2, 1, 0, 3)] for row in _GLYPHS[char]]) for char in text
    ]
    return np.array(255 * np.pad(np.hstack(glyphs), ((1, 1), (1, 0))), np.uint8)
