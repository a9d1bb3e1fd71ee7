"""A source that fsspec reads."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from sureframe.errors import BackendError, Reason, StorageError
from sureframe.storage.base import Source
from sureframe.storage.keys.redaction import redact, scrub
from sureframe.storage.local_file import FileIdentity, FileVersion
from sureframe.storage.network.http import HttpReader
from sureframe.storage.network.overlap import overlapping_map
from sureframe.storage.network.remote import RemoteReader, S3Reader
from sureframe.storage.network.replies import WholeObject
from sureframe.storage.retry import RetryPolicy, storage_error, transient
from sureframe.storage.stalls import StallTimer
from sureframe.threads import Cancelled

T = TypeVar("T")

_CACHE_LAYERS = ("simplecache", "filecache", "blockcache", "cached")
_CACHE_LAYER = re.compile(rf"(?:^|(?<=::))(?:{'|'.join(_CACHE_LAYERS)})(?:://)?::")
_READERS = {"HTTPFileSystem": HttpReader, "S3FileSystem": S3Reader}
_PROTOCOL = re.compile(r"(?:^|::)([a-zA-Z][\w+.-]+)(?=://|::)")


def protocols(url: str) -> list[str]:
    """The protocol of each link in a chain of URLs."""
    return _PROTOCOL.findall(url)


class Url(Source):
    has_latency = True
    expects_text = False
    """Set it before the first read, if the object may be text."""

    def __init__(self, url: str, retry_policy: RetryPolicy, options: Mapping[str, Any]) -> None:
        self.key = self.display_name = redact(url)
        self.is_copy = _CACHE_LAYER.search(url) is not None
        if "::" not in url:
            own = options.get(url.partition("://")[0])
            if isinstance(own, Mapping):
                options = own  # An archive's storage options name the protocol that they are for.
        self._url = url
        self._retry_policy = retry_policy
        self._options = options
        self._reader: RemoteReader | None = None
        self._whole: WholeObject | None = None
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
                found = reader.read(at, at + count, size, timer)
                if isinstance(found, bytes):
                    if len(found) != count:
                        raise transient(f"the server sent {len(found)} bytes for a range of {count}")
                    self._takes_ranges = True
                    return found
                self._whole = found  # The server ignores ranges.
            return self._whole.read(at, count)

        return self._use(read)

    def fetch_all(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The reads overlap, once one has shown that the server takes ranges."""
        probe: Sequence[tuple[int, int]] = []
        if not self._takes_ranges:
            probe = ranges[:1]
        first = super().fetch_all(probe)
        rest = ranges[len(first) :]
        reader = self._reader
        if self._takes_ranges and reader is not None and reader.is_async and not self.is_copy:
            return first + overlapping_map(lambda one: self.fetch(*one), rest)
        return first + super().fetch_all(rest)

    def fingerprint(self) -> str:
        if self.is_copy:
            self.start_afresh()
        return super().fingerprint()

    def confirm(self, opened: FileIdentity | None) -> tuple[FileVersion, str] | None:
        then = self.version()
        found = self.fingerprint()
        if self._whole is None:
            self.start_afresh()
        if self.version() != then or self.may_be_cut:
            return None
        return then, found

    def start_afresh(self) -> None:
        self._version = None
        self._whole = None
        self._takes_ranges = False
        self.may_be_cut = False
        if self.is_copy:
            self._leave_cache()
        elif self._reader is not None:
            self._reader.forget()

    def _leave_cache(self) -> None:
        # In a chain, options that name no protocol belong to the first link.
        is_first = protocols(self._url)[0] in _CACHE_LAYERS
        self._url = _CACHE_LAYER.sub("", self._url)
        kept = protocols(self._url)
        options = {
            name: value
            for name, value in self._options.items()
            if name in kept or not (is_first or name in _CACHE_LAYERS)
        }
        if is_first and not options:
            options = self._options.get("target_options", {})
        self._options = options
        self._reader = None
        self.is_copy = False

    def _describe(self, reader: RemoteReader, timer: StallTimer) -> FileVersion:
        version = reader.describe(timer)
        if version.size:
            return version
        if self.is_copy:
            # A caching layer would download a reply of unknown length with no limit.
            self._leave_cache()
            self._reader = self._connect(timer)
            return self._describe(self._reader, timer)
        whole = reader.read_whole(timer)
        # A lost connection looks like the end of such a reply, but seldom comes twice at the same byte.
        if whole.may_be_cut and reader.read_whole(timer).size != whole.size:
            raise transient("the reply states no length, and two tries ended at different bytes")
        self._whole = whole
        self.may_be_cut = whole.may_be_cut
        return FileVersion(whole.size, version.mtime)

    def _connect(self, timer: StallTimer) -> RemoteReader:
        import fsspec

        try:
            # Imports are slow, and must not count as a stall. But opening an archive reads from it, and must.
            kinds = [fsspec.get_filesystem_class(name) for name in protocols(self._url)]

            def locate() -> Any:
                return fsspec.core.url_to_fs(self._url, **self._options)

            reads_nothing = len(kinds) == 1 and kinds[0].async_impl
            if reads_nothing:
                filesystem, path = locate()
            else:
                filesystem, path = timer.call(locate)
            reader = _READERS.get(type(filesystem).__name__, RemoteReader)(filesystem, path)
            reader.expects_text = self.expects_text
            return reader
        except ImportError as error:
            raise BackendError(
                Reason.NOT_INSTALLED, scrub(str(error), self._url, self._options), self.display_name
            ) from None

    def _use(self, call: Callable[[RemoteReader, StallTimer], T]) -> T:
        def attempt(stall: float) -> T:
            timer = StallTimer(stall)
            try:
                if self._reader is None:
                    self._reader = self._connect(timer)
                return call(self._reader, timer)
            except (BackendError, Cancelled):
                raise
            except Exception as error:
                if self.is_copy:  # Its download may be under way still, or have left half a file.
                    self._leave_cache()
                    return attempt(stall)
                if isinstance(error, StorageError):
                    raise
                raise storage_error(error, lambda text: scrub(text, self._url, self._options)) from None

        return self._retry_policy.retry(self.display_name, attempt)
