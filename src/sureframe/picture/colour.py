"""FFmpeg's numbers for colour matrices and ranges."""

from __future__ import annotations

MATRICES = {0: "rgb", 1: "bt709", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}

FULL_RANGE = 2
