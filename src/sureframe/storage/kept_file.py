"""A local file that is read through a descriptor, since its path may no longer lead to it."""

from __future__ import annotations

import weakref

from sureframe.errors import Reason, StorageError
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileIdentity, FileVersion
from sureframe.storage.retry import changed
from sureframe.storage.sources import LocalFile


class KeptFile(Source):
    """The file that had that identity. Its descriptor is closed when nothing refers to it."""

    is_stable = False

    def __init__(self, at_path: LocalFile, identity: FileIdentity) -> None:
        # The path itself would name whichever file is there now.
        self.key = self.display_name = f"<kept {at_path.key}>"
        self._at_path = at_path
        self._file = at_path.with_retries(at_path.local.open)
        weakref.finalize(self, self._file.close)
        if not self._file.identity.continues(identity):
            raise changed()
        self._size = identity.version.size

    def has_left_its_path(self) -> bool:
        try:
            return self._at_path.identity().inode != self._file.identity.inode
        except StorageError as error:
            return error.reason is Reason.MISSING

    def version(self) -> FileVersion:
        return FileVersion(self._size, None)

    def fetch(self, at: int, count: int) -> bytes:
        def read() -> bytes:
            data = self._file.fetch(at, count)
            self._file.require_unchanged()
            return data

        return self._at_path.with_retries(read)
