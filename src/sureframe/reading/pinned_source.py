"""Holds all the steps of a read to one version of its source."""

from __future__ import annotations

import itertools

from sureframe.errors import Reason, SourceChanged, StorageError
from sureframe.reading.held import HeldVideo
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileIdentity, FileRange, FileVersion
from sureframe.storage.retry import changed
from sureframe.worker.protocol.messages import OpenRequest

_MOST_CHANGES = 2
_tokens = itertools.count()


class PinnedSource:
    """Call ``locate`` first."""

    opening: OpenRequest
    opened: FileIdentity | None = None
    """The local file that was read."""
    _changes = 0

    def __init__(self, source: Source, held: HeldVideo | None) -> None:
        self._source = source
        self._held = held

    def locate(self, *, may_be_copy: bool = True) -> None:
        """Find where the source's bytes are."""
        source = self._source
        location = source.local or source.version()
        is_from_copy = may_be_copy and source.is_copy
        may_store_damage = not (is_from_copy or source.may_be_cut)
        self.opening = OpenRequest(next(_tokens), source.key, location, source.has_latency, may_store_damage)
        self.opened = None
        if self._held is None:
            return
        if isinstance(self._held.version, FileIdentity):
            self.opened = self._held.version
        elif location != self._held.version:
            raise changed()

    def locate_afresh(self, change: SourceChanged | None) -> None:
        """After a change, or else damage in a copy. A source that keeps changing raises its error."""
        if change is not None:
            self._changes += 1
            if self._changes > _MOST_CHANGES:
                raise change
        elif self._source.may_be_cut:
            message = (
                "the reply states no length and holds no intact video, so it may be cut off (tried twice)"
            )
            raise StorageError(Reason.UNREACHABLE, message)
        self._source.start_afresh()
        self.locate(may_be_copy=False)

    def pin(self, opened: FileIdentity | None) -> None:
        """Hold later steps to the file that was opened, whichever worker serves them."""
        if self.opened is None:
            self.opened = opened

    def pin_present_file(self) -> None:
        """A worker that is lost can't say which file it had open."""
        if self.opened is None:
            self.opened = self._source.identity()

    @property
    def version(self) -> FileIdentity | FileVersion:
        """What was read, once a step has been answered."""
        version = self.opened or self.opening.location
        assert not isinstance(version, FileRange)
        return version

    @property
    def is_local(self) -> bool:
        return isinstance(self.opening.location, FileRange)

    @property
    def is_from_copy(self) -> bool:
        """Whether any of what was read may have come from a caching layer, or from a reply that was cut off."""
        return not self.opening.may_store_damage
