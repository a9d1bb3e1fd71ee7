"""Tells which split a folder or a file belongs to, by its name."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from sureframe.manifests.rows import listing

ALL = "all"
"""As ``split=``, it takes every split, as it does in Hugging Face's datasets."""

_NAMES = "training|train|validation|valid|val|dev|testing|test|evaluation|eval|holdout"
_FOLDER = re.compile(rf"(?:{_NAMES})(?:[-_ ]?(?:\d+p?|set|split|data|videos?|clips))?", re.IGNORECASE)
_IN_FILE_NAME = re.compile(rf"(?<![a-z])(?:{_NAMES})(?![a-z])", re.IGNORECASE)
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def is_split_name(name: str) -> bool:
    return _FOLDER.fullmatch(name) is not None


def is_chosen(split: str | None, chosen: str | None) -> bool:
    """Whether ``split=`` may take something of that split. None is a split that isn't known yet."""
    if split is None or chosen is None or chosen == ALL:
        return True
    return _plain(split) == _plain(chosen)


def of_file(relative: str, chosen: str | None) -> str | None:
    """The split of a shard or a Parquet file, as in ``train/0.tar``, ``split=train/0.parquet`` or ``train-00.tar``."""
    *folders, name = relative.split(os.sep)
    for folder in folders:
        if folder.startswith("split="):
            return folder.removeprefix("split=")
        if is_split_name(folder) or folder == chosen:
            return folder
    if chosen and re.match(rf"{re.escape(chosen)}(?:-\d|\.)", name):
        return chosen
    found = _IN_FILE_NAME.search(name)
    if found is None:
        return None
    return found[0]


def require_choice(folder: str, names: Iterable[str | None], advice: str = "") -> None:
    """Raise if the folder holds several splits, since training on it would train on the test set."""
    found = {name for name in names if name}
    if len(set(map(_plain, found))) > 1:
        raise choice_needed(folder, found, advice)


def choice_needed(where: str, names: Iterable[str], advice: str = "") -> ValueError:
    return ValueError(
        f"{where} holds the splits {listing(sorted(names))}: choose one with split=, "
        f"or take them all with split={ALL!r}{advice}"
    )


def not_found(where: str, chosen: str, names: Iterable[str]) -> ValueError:
    found = sorted(names)
    if found:
        return ValueError(f"split={chosen!r} is not in {where}, whose splits are {listing(found)}")
    return ValueError(f"split={chosen!r} can't be used: {where} has no split folders and no 'split' column")


def _plain(name: str) -> str:
    name = name.casefold()
    return _SYNONYMS.get(name, name)
