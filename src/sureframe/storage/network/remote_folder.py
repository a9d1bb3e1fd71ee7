"""A folder of numbered pictures that fsspec reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from sureframe.storage.frame_folder import FolderTerms, JoinedPictures, Picture, split_pattern
from sureframe.storage.frame_numbers import numbered
from sureframe.storage.keys.redaction import redact
from sureframe.storage.local_file import FileVersion
from sureframe.storage.network.overlap import overlapping_map
from sureframe.storage.network.remote import RemoteReader
from sureframe.storage.network.urls import Url
from sureframe.storage.retry import RetryPolicy, changed
from sureframe.storage.stalls import StallTimer


class RemoteFolder(Url):
    """Its bytes are those of a ``JoinedPictures``."""

    _joined: JoinedPictures | None = None

    def __init__(
        self, url: str, terms: FolderTerms, retry_policy: RetryPolicy, options: Mapping[str, Any]
    ) -> None:
        # In a chain, the folder is in the first link that has a path.
        link = next(link for link in url.split("::") if "://" in link)
        folder, self._pattern = split_pattern(link)
        super().__init__(url.replace(link, folder, 1), retry_policy, options)
        self.key = self.display_name = f"{terms}{redact(url)}"
        self._terms = terms

    def version(self) -> FileVersion:
        return self._listed().version

    def fetch(self, at: int, count: int) -> bytes:
        return self._listed().fetch(at, count, self._read)

    def start_afresh(self) -> None:
        super().start_afresh()
        self._joined = None

    def _listed(self) -> JoinedPictures:
        if self._joined is None:
            entries = self._use(lambda reader, timer: reader.entries(timer))
            paths = {_name_in(path): path for path in entries}
            names = numbered(paths, self._pattern, self._terms.listed)
            pictures = [
                Picture(paths[name], entries[paths[name]].size, entries[paths[name]].mtime)
                for name in names.values()
            ]
            if not any(picture.size for picture in pictures):
                pictures = overlapping_map(self._described, pictures)  # A web page lists only names.
            self._joined = JoinedPictures(self._terms, dict(zip(names, pictures, strict=True)))
        return self._joined

    def _described(self, picture: Picture) -> Picture:
        version = self._use(lambda reader, timer: reader.beside(picture.name).describe(timer))
        return Picture(picture.name, version.size, version.mtime)

    def _read(self, picture: Picture, at: int, count: int) -> bytes:
        def read(reader: RemoteReader, timer: StallTimer) -> bytes:
            found = reader.beside(picture.name).read(at, at + count, picture.size, timer)
            if not isinstance(found, bytes):
                found = found.read(at, count)
            if len(found) != count:
                raise changed()
            return found

        data = self._use(read)
        self._takes_ranges = True  # Each picture is an object of its own, so reads may always overlap.
        return data


def _name_in(path: str) -> str:
    name = path.rpartition("/")[2]
    if path.startswith(("http://", "https://")):
        return unquote(name)
    return name
