"""Describes and reads one object over HTTP. Only a complete, successful reply counts as its content."""

from __future__ import annotations

import contextlib
import re
import zlib
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from sureframe.errors import Reason, StorageError
from sureframe.storage.local_file import FileVersion
from sureframe.storage.network.remote import RemoteReader
from sureframe.storage.network.replies import ContentRange, WholeObject, collect, range_header, wrong_length
from sureframe.storage.retry import changed, transient
from sureframe.storage.stalls import StallTimer

_OK = 200
_PARTIAL = 206
_BAD_RANGE = 416
_TOO_MANY_REQUESTS = 429
_MOST_VALIDATORS = 4
_SNIFFED_BYTES = 1024
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]|^YUV4MPEG")


@dataclass(frozen=True)
class _Part:
    """The reply to a request for a range. It starts where the range does, but may end early."""

    data: bytes
    validators: tuple[str, str]
    """The ETag and the date."""
    is_placed: bool
    """Whether the server said where it starts."""


class HttpReader(RemoteReader):
    """fsspec's own methods hide redirects, take every failure for a missing file, and requote the URL."""

    _first: tuple[int, int, int] | None = None
    """The start, end and checksum of the first range that was read."""
    _validators: set[tuple[str, str]]
    """Those that the server has given for these same bytes."""

    def describe(self, timer: StallTimer) -> FileVersion:
        return timer.run(self._describe(timer), self._filesystem.loop)

    def read(self, start: int, end: int, size: int, timer: StallTimer) -> bytes | WholeObject:
        return timer.run(self._read(start, end, size, timer), self._filesystem.loop)

    def read_whole(self, timer: StallTimer) -> WholeObject:
        return timer.run(self._read_whole(timer), self._filesystem.loop)

    def forget(self) -> None:
        self._first = None

    async def _describe(self, timer: StallTimer) -> FileVersion:
        import aiohttp

        # A signed URL may allow GET alone, and some servers know no HEAD.
        with contextlib.suppress(
            aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.TooManyRedirects
        ):
            async with await self._request("HEAD") as reply:
                if reply.status == _TOO_MANY_REQUESTS or "Retry-After" in reply.headers:
                    reply.raise_for_status()
                if reply.status == _OK and _stated_length(reply):
                    return FileVersion(_stated_length(reply), _tag(reply))
        timer.reset()
        async with await self._request("GET") as reply:
            _require_whole(reply)
            if "Content-Length" in reply.headers or _is_encoded(reply):
                return FileVersion(_stated_length(reply), _tag(reply))
        timer.reset()
        # A server that streams its replies may still give the length with a range.
        async with await self._request("GET", range_header(0, 1)) as ranged:
            sent = _content_range(ranged)
            if ranged.status == _PARTIAL and sent is not None and sent.total and not _is_encoded(ranged):
                return FileVersion(sent.total, _tag(ranged))
        return FileVersion(0, _tag(reply))

    async def _read_whole(self, timer: StallTimer) -> WholeObject:
        async with await self._request("GET") as reply:
            timer.reset()
            _require_whole(reply)
            return await _whole_body(reply, _stated_length(reply), timer, self.expects_text)

    async def _read(self, start: int, end: int, size: int, timer: StallTimer) -> bytes | WholeObject:
        """A server may limit the size of a range, so the rest is asked for."""
        parts: list[bytes] = []
        while start < end:
            part = await self._get(start, end, size, timer, is_first=not parts)
            if isinstance(part, WholeObject):
                return part
            await self._require_unchanged(part, start, size, timer)
            parts.append(part.data)
            start += len(part.data)
            if not (part.data and part.is_placed):
                break
        return b"".join(parts)

    async def _require_unchanged(self, part: _Part, start: int, size: int, timer: StallTimer) -> None:
        if self._first is None:
            if part.data:
                self._first = start, start + len(part.data), zlib.crc32(part.data)
                self._validators = {part.validators}
            return
        if part.validators in self._validators or len(self._validators) >= _MOST_VALIDATORS:
            return
        # Replicas may differ in their ETags, and a script may give the present time, so the bytes decide.
        first_start, first_end, checksum = self._first
        again = await self._get(first_start, first_end, size, timer, is_first=True)
        if isinstance(again, WholeObject) or zlib.crc32(again.data) != checksum:
            raise changed()
        self._validators.add(part.validators)

    async def _get(
        self, start: int, end: int, size: int, timer: StallTimer, *, is_first: bool
    ) -> _Part | WholeObject:
        async with await self._request("GET", range_header(start, end)) as reply:
            if is_first:
                timer.reset()  # Later headers are no progress, or ranges of one byte could go on for ever.
            if reply.status == _BAD_RANGE:
                raise wrong_length(size)
            _require_success(reply)
            sent = _content_range(reply)
            if reply.status == _OK and sent is None:
                return await _whole_body(reply, size, timer, self.expects_text)
            data = await collect(reply.content.iter_any(), end - start, timer)
        if start == 0:
            _refuse_login_page(reply, data, self.expects_text)
        if sent is not None:
            if sent.total not in (None, size):
                raise wrong_length(size)
            if sent.start != start:
                raise transient(f"the server sent a range from byte {sent.start}, and not from {start}")
            data = data[: end - start]
        validators = reply.headers.get("ETag", ""), reply.headers.get("Last-Modified", "")
        return _Part(data, validators, is_placed=sent is not None)

    async def _request(self, method: str, headers: dict[str, str] | None = None) -> Any:
        import aiohttp

        system = self._filesystem
        options = {"allow_redirects": True, **system.kwargs}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **(headers or {})}
        if "timeout" not in system.client_kwargs:
            options.setdefault("timeout", aiohttp.ClientTimeout())  # The stall timer is the only limit.
        session = await system.set_session()
        return await session.request(method, self._exact_url(), **options)

    def _exact_url(self) -> Any:
        """A signature covers the URL as it was quoted, so escapes are sent as they are."""
        import yarl

        url = self._filesystem.encode_url(self._path)
        if "%" not in self._path:
            return url
        parts = urlsplit(re.sub("%(?![0-9a-fA-F]{2})", "%25", self._path))
        if parts.query:
            target = f"{parts.path}?{parts.query}"
        else:
            target = parts.path
        target = quote(target, "%/?:@!$&'()*+,;=[]")
        return yarl.URL(f"{url.scheme}://{url.raw_authority}{target}", encoded=True)


async def _whole_body(reply: Any, size: int, timer: StallTimer, expects_text: bool) -> WholeObject:
    """``size`` is the object's, or 0 if no reply has given it."""
    whole = WholeObject(size)
    await whole.fill(reply.content.iter_any(), timer)
    _refuse_login_page(reply, whole.read(0, _SNIFFED_BYTES), expects_text)
    # aiohttp raises an error if a reply ends before its stated length or its last chunk.
    is_chunked = "chunked" in reply.headers.get("Transfer-Encoding", "").lower()
    has_marked_end = is_chunked or "Content-Length" in reply.headers
    if size and whole.size < size and not has_marked_end:
        raise transient(f"the reply was cut off after {whole.size} of {size} bytes")
    if size and whole.size != size:
        raise wrong_length(size)
    whole.may_be_cut = not size and not has_marked_end
    return whole


def _require_success(reply: Any) -> None:
    """Other replies under 400, such as 202, 204 and 304, are no errors to aiohttp. But they don't hold the file."""
    reply.raise_for_status()
    if reply.status not in (_OK, _PARTIAL):
        raise transient(f"the server answered HTTP {reply.status}, and did not send the file")


def _require_whole(reply: Any) -> None:
    """For the reply to a request that named no range."""
    _require_success(reply)
    sent = _content_range(reply)
    is_all = sent is not None and sent.start == 0 and sent.end == sent.total
    if reply.status == _PARTIAL and not is_all:
        raise transient("the server answered HTTP 206, and sent only part of the file")


def _refuse_login_page(reply: Any, head: bytes, expects_text: bool) -> None:
    if expects_text and reply.content_type != "text/html":
        return
    tag = reply.headers.get("ETag", "")
    # A stored file has a date or a strong ETag.
    is_stored = "Last-Modified" in reply.headers or (tag and not tag.startswith("W/"))
    is_generated = reply.content_type == "text/html" and not is_stored
    if (reply.history or is_generated) and not _BINARY.search(head[:_SNIFFED_BYTES]):
        how = "redirected to" if reply.history else "answered with"
        raise StorageError(Reason.UNREACHABLE, f"the server {how} a page of text, such as a login page")


def _is_encoded(reply: Any) -> bool:
    return reply.headers.get("Content-Encoding", "identity") not in ("identity", "")


def _stated_length(reply: Any) -> int:
    """The length of the body once it is decoded, or 0 if that is not stated."""
    if _is_encoded(reply):
        return 0
    return int(reply.headers.get("Content-Length", 0))


def _content_range(reply: Any) -> ContentRange | None:
    return ContentRange.parse(reply.headers.get("Content-Range"))


def _tag(reply: Any) -> str | None:
    tag: str | None = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
    return tag
