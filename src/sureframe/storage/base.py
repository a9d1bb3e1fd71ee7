"""The interface that every kind of source has: a key, a version, and reads by range."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sureframe.storage.block_cache import fingerprint
from sureframe.storage.local_file import FileIdentity, FileRange, FileVersion


class Source(ABC):
    key: str
    """Identifies the source in the ledger, the index cache and a job's records. It holds no credentials."""
    former_keys: tuple[str, ...] = ()
    """The other keys that earlier releases gave the source, latest first. Other sources may have had them too."""
    display_name: str
    """Names the source in logs and errors."""
    is_stable = True
    """Whether the same key and version always mean the same content."""
    is_copy = False
    """Whether reads come from a caching layer, whose copy may be incomplete. A copy is no evidence against a file."""
    may_be_cut = False
    """Whether it came in a reply whose end nothing marked. That is no evidence either. ``version`` sets it."""
    has_latency = False
    """Whether each read is a request over a network, so that few large ones are best."""
    is_reported = False
    """Whether its failure has been warned of already, as a failed row's has."""

    @abstractmethod
    def version(self) -> FileVersion: ...

    @abstractmethod
    def fetch(self, at: int, count: int) -> bytes: ...

    def fetch_all(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes at each offset and of each length."""
        return [self.fetch(*one) for one in ranges]

    @property
    def local(self) -> FileRange | None:
        """Where a worker can read the source by itself. The caller reads any other source for the worker."""
        return None

    def identity(self) -> FileIdentity | None:
        """Which file ``local`` leads to now."""
        return None

    def fingerprint(self) -> str:
        return fingerprint(self.fetch, self.version().size)

    def confirm(self, opened: FileIdentity | None) -> tuple[FileVersion, str] | None:
        """The version and fingerprint to store with a verdict, or None if the source is no longer what was read."""
        return self.version(), self.fingerprint()

    def start_afresh(self) -> None:  # noqa: B027 (most sources remember nothing)
        """Forget what is known of the source, and from now on read the original and not a copy."""
