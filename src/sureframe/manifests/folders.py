"""Lists the videos under a folder, each labelled with its top-level subfolder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from sureframe.manifests.rows import Row, looks_like_video

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def folder_rows(root: str) -> Iterator[Row]:
    """Yield the videos in name order. Hidden files and folders are skipped, and links are followed."""
    for path in _walk(root, "", frozenset()):
        folder, separator, _ = path.partition(os.sep)
        yield Row(path, folder if separator else None)


def files_under(root: str, suffix: str) -> list[str]:
    """The paths of the files with that suffix, in name order."""
    return [
        os.path.join(root, path) for path in _walk(root, "", frozenset(), lambda name: name.endswith(suffix))
    ]


def metadata_files(root: str) -> list[str]:
    """A Hugging Face videofolder's metadata: one file in the folder itself, or else one in each split's folder."""

    def within(folder: str) -> list[str]:
        return [path for name in _METADATA if os.path.isfile(path := os.path.join(folder, name))][:1]

    splits = sorted(name for name in os.listdir(root) if not _is_hidden(name) and "." not in name)
    return within(root) or [path for name in splits for path in within(os.path.join(root, name))]


def empty_classes(root: str) -> list[str]:
    """Return the empty subfolders. They count as classes, so that removing bad files changes no class id."""
    with os.scandir(root) as entries:
        folders = [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    return [folder.name for folder in folders if not os.listdir(folder)]


def _walk(
    root: str, within: str, ancestors: frozenset[str], matches: Callable[[str], bool] = looks_like_video
) -> Iterator[str]:
    folder = os.path.join(root, within)
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as entries:
        listed = sorted((entry.name, _is_folder(entry)) for entry in entries if not _is_hidden(entry.name))
    for name, is_folder in listed:
        if is_folder:
            yield from _walk(root, os.path.join(within, name), ancestors | {real}, matches)
        elif matches(name):
            yield os.path.join(within, name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # The entry is a symbolic link that loops.
        return False


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "lost+found")
