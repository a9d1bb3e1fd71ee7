"""Gives each manifest that is a URL a local copy, since the readers go over a file several times."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

from sureframe.errors import Reason, StorageError
from sureframe.manifests import files
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import is_url, resolve

LARGEST_DOWNLOAD = 16 << 30
_CHUNK = 32 << 20


class Downloads:
    """The copies last as long as this object. A pickle of it has none, and makes its own."""

    def __init__(self, retry_policy: RetryPolicy, storage_options: Mapping[str, Any]) -> None:
        self._retry_policy = retry_policy
        self._storage_options = storage_options
        self._copies: dict[str, str] = {}
        self._faults: dict[str, StorageError] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Downloads, (self._retry_policy, self._storage_options)

    def local(self, file: str) -> str:
        """A path that holds the file. Raises StorageError."""
        if not is_url(file):
            return file
        if file in self._faults:
            raise self._faults[file]
        if file not in self._copies:
            try:
                self._copies[file] = self._downloaded(file)
            except StorageError as error:
                self._faults[file] = error
                raise
        return self._copies[file]

    def _downloaded(self, url: str) -> str:
        from sureframe.storage.network.urls import Url

        source = resolve(url, self._retry_policy, self._storage_options)
        if isinstance(source, Url):
            source.expects_text = True
        size = source.version().size
        if size > LARGEST_DOWNLOAD:
            message = f"it is larger than the limit of {LARGEST_DOWNLOAD >> 30} GiB for a manifest at a URL"
            raise StorageError(Reason.UNREACHABLE, message)
        folder = tempfile.mkdtemp(prefix="sureframe-")
        weakref.finalize(self, _remove, folder, os.getpid())
        # The readers go by the extension.
        path = os.path.join(folder, "manifest" + os.path.splitext(files.without_query(url))[1][:16])
        with open(path, "wb") as file:
            for at in range(0, size, _CHUNK):
                file.write(source.fetch(at, min(_CHUNK, size - at)))
        return path


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's copy alone.
        shutil.rmtree(folder, ignore_errors=True)
