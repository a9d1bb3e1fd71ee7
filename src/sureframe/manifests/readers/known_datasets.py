"""The rules of particular public datasets."""

from __future__ import annotations

import contextlib
import os
import re

KINETICS_COLUMNS = ("youtubeid", "timestart", "timeend")
KINETICS_NAME = "{youtube_id}_{time_start:06d}_{time_end:06d}.mp4"


def kinetics_folder(root: str, split: str, label: str) -> str:
    """Kinetics clips lie in the root or in their split's folder, either directly or in label folders."""
    joined = label.replace(" ", "_")
    spellings = (label, joined, re.sub("['()]", "", joined))
    names = [name for name in spellings if name]
    folders = [os.path.join(base, name) for base in ("", split) for name in names]
    folders.append(split)
    return next((folder for folder in folders if os.path.isdir(os.path.join(root, folder))), "")


def ucf101_class_ids(folder: str) -> dict[str, str]:
    """Read each folder's id from classInd.txt. UCF101's train lists use these; its test lists have none."""
    with (
        contextlib.suppress(OSError, UnicodeError),
        open(os.path.join(folder, "classInd.txt"), encoding="utf-8-sig") as file,
    ):
        return {pair[1]: pair[0] for pair in map(str.split, file) if len(pair) == 2}
    return {}
