"""A source that fsspec reads."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from sureframe.errors import BackendError, Reason, StorageError
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileIdentity, FileVersion
from sureframe.storage.overlap import overlapping_map
from sureframe.storage.redaction import former_key, redact, scrub
from sureframe.storage.remote import RemoteReader, reader_for
from sureframe.storage.retry import RetryPolicy, storage_error, transient
from sureframe.storage.stalls import StallTimer
from sureframe.threads import Cancelled

T = TypeVar("T")

_CACHE_LAYERS = ("simplecache", "filecache", "blockcache", "cached")
_CACHE_LAYER = re.compile(rf"(?:^|(?<=::))(?:{'|'.join(_CACHE_LAYERS)})(?:://)?::")
_PROTOCOL = re.compile(r"(?:^|::)([a-zA-Z][\w+.-]+)(?=://|::)")


def protocols(url: str) -> list[str]:
    """The protocol of each link in a chain of URLs."""
    return _PROTOCOL.findall(url)


class Url(Source):
    has_latency = True

    def __init__(self, url: str, retry_policy: RetryPolicy, options: Mapping[str, Any]) -> None:
        self.key = self.display_name = redact(url)
        self.former_key = former if (former := former_key(url)) != self.key else None
        self.is_copy = _CACHE_LAYER.search(url) is not None
        if "::" not in url and isinstance(own := options.get(url.partition("://")[0]), Mapping):
            options = own  # An archive's storage options name the protocol that they are for.
        self._url, self._retry_policy, self._options = url, retry_policy, options
        self._reader: RemoteReader | None = None
        self._whole: bytes | None = None
        self._takes_ranges = False
        self._version: FileVersion | None = None

    def version(self) -> FileVersion:
        if self._version is None:
            self._version = self._use(self._describe)
        return self._version

    def fetch(self, at: int, count: int) -> bytes:
        size = self.version().size

        def read(reader: RemoteReader, timer: StallTimer) -> bytes:
            if self._whole is None:
                data = reader.read((at, at + count), timer)
                if len(data) == count:
                    self._takes_ranges = True
                    return data
                if len(data) != size:
                    raise transient(f"the server sent {len(data)} bytes for a range of {count}")
                self._whole = data  # The server ignores ranges.
            return self._whole[at : at + count]

        return self._use(read)

    def fetch_all(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The reads overlap, once one has shown that the server takes ranges."""
        first = super().fetch_all(ranges[: not self._takes_ranges])
        rest, reader = ranges[len(first) :], self._reader
        if self._takes_ranges and reader is not None and reader.is_async and not self.is_copy:
            return first + overlapping_map(lambda one: self.fetch(*one), rest)
        return first + super().fetch_all(rest)

    def fingerprint(self) -> str:
        if self.is_copy:
            self.start_afresh()
        return super().fingerprint()

    def confirm(self, opened: FileIdentity | None) -> tuple[FileVersion, str] | None:
        then, found = self.version(), self.fingerprint()
        if self._whole is None:
            self.start_afresh()
        return (then, found) if self.version() == then else None

    def start_afresh(self) -> None:
        self._version, self._whole, self._takes_ranges = None, None, False
        if self.is_copy:
            self._leave_cache()
        elif self._reader is not None:
            self._reader.forget()

    def _leave_cache(self) -> None:
        # In a chain, options that name no protocol belong to the first link.
        is_first = protocols(self._url)[0] in _CACHE_LAYERS
        self._url = _CACHE_LAYER.sub("", self._url)
        kept = protocols(self._url)
        self._options = {
            name: value
            for name, value in self._options.items()
            if name in kept or not (is_first or name in _CACHE_LAYERS)
        } or (self._options.get("target_options", {}) if is_first else {})
        self._reader, self.is_copy = None, False

    def _describe(self, reader: RemoteReader, timer: StallTimer) -> FileVersion:
        if (version := reader.describe(timer)).size:
            return version
        self._whole = reader.read(None, timer)
        return FileVersion(len(self._whole), version.mtime)

    def _connect(self, timer: StallTimer) -> RemoteReader:
        import fsspec

        try:
            # Imports are slow, and must not count as a stall. But opening an archive reads from it, and must.
            kinds = [fsspec.get_filesystem_class(name) for name in protocols(self._url)]

            def locate() -> Any:
                return fsspec.core.url_to_fs(self._url, **self._options)

            return reader_for(*(locate() if len(kinds) == 1 and kinds[0].async_impl else timer.call(locate)))
        except ImportError as error:
            raise BackendError(
                Reason.NOT_INSTALLED, scrub(str(error), self._url), self.display_name
            ) from None

    def _use(self, call: Callable[[RemoteReader, StallTimer], T]) -> T:
        def attempt(stall: float) -> T:
            timer = StallTimer(stall)
            try:
                self._reader = self._reader or self._connect(timer)
                return call(self._reader, timer)
            except (BackendError, Cancelled):
                raise
            except Exception as error:
                if self.is_copy:  # Its download may be under way still, or have left half a file.
                    self._leave_cache()
                    return attempt(stall)
                if isinstance(error, StorageError):
                    raise
                raise storage_error(error, lambda text: scrub(text, self._url)) from None

        return self._retry_policy.retry(self.display_name, attempt)
