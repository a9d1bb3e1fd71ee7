"""Tells which sources are one file, so that a split can keep it on one side."""

from __future__ import annotations

import functools
import os

from sureframe.manifests.rows import FailedRow
from sureframe.storage.frame_folder import FOLDER_URL, split_pattern
from sureframe.storage.members.listed import MEMBER_URL, ListedMember
from sureframe.storage.sources import SourceLike, is_url, key_of


class FileKeys:
    """Links are followed. They are found by listing each folder once, which is quicker than asking of each file."""

    def __init__(self) -> None:
        self._folder = functools.cache(_real_folder_and_links)

    def of(self, source: SourceLike) -> object:
        """A member of a shard is a file of its own, and a folder of frames is one file."""
        if isinstance(source, FailedRow):
            return object()
        if isinstance(source, ListedMember):
            return self._of_name(source.url)
        if isinstance(source, str):
            return self._of_name(source)
        if hasattr(source, "read"):
            return id(source)
        return key_of(source)

    def _of_name(self, name: str) -> object:
        if not is_url(name):
            return self._real_path(name)
        frames = FOLDER_URL.fullmatch(name)
        if frames:
            folder, pattern = split_pattern(frames["path"])
            return self._of_name(folder.rstrip("/")), pattern
        member = MEMBER_URL.fullmatch(name)
        if member:
            return self._of_name(member[3]), member[2]
        key = key_of(name)
        if is_url(key):
            return key
        return self._real_path(key)

    def _real_path(self, path: str) -> str:
        folder, name = os.path.split(path)
        real_folder, links = self._folder(folder)
        if name in links:
            return os.path.realpath(path)
        return os.path.join(real_folder, name)


def _real_folder_and_links(folder: str) -> tuple[str, set[str]]:
    real_folder = os.path.realpath(folder)
    try:
        with os.scandir(real_folder) as entries:
            return real_folder, {entry.name for entry in entries if entry.is_symlink()}
    except OSError:
        return real_folder, set()
