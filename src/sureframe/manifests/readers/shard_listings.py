"""Lists shards side by side, and each only once: for all later runs, all processes of a machine and all ranks."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import hashlib
import json
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from sureframe.media.index.cache import IndexCache
from sureframe.storage.base import Source
from sureframe.storage.members.listed import Member
from sureframe.storage.members.tar import Gap, TarEntry, TarListing
from sureframe.threads import TaskThread, own_cancellation, raise_if_set, settle

IsRead = Callable[[str, int], bool]
"""Tells by a member's name and size whether its content is read."""

_FORMAT_VERSION = 1
_LONGEST_WAIT = 120
"""Seconds, for another process's listing. That process may have been stopped."""
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
_LARGEST_POST = 4 << 20
"""torch's store refuses a value of twice this."""

_cache = IndexCache()


@dataclass(frozen=True)
class ShardListings:
    folder: str | None = None
    """The index cache's. With None, nothing is kept."""
    find_store: Callable[[], Any] | None = None
    """Gives the key-value store that the ranks share, or None. No rank has to take part."""

    def get(self, archive: Source, is_needed: IsRead, is_cheap: IsRead) -> TarListing:
        """The ``is_cheap`` members are read as well, so that the listing will serve a dataset with other columns."""
        from sureframe.storage.members.archives import list_tar

        def afresh() -> TarListing:
            return list_tar(archive, lambda name, size: is_needed(name, size) or is_cheap(name, size))

        version = archive.version()
        store = self.find_store() if self.find_store else None
        is_shared = self.folder is not None or store is not None
        if version.mtime is None or archive.is_copy or not is_shared:
            return _with_needed(afresh(), is_needed)
        entry = _Entry(self.folder, store, archive.key, version.cache_tag, is_needed)
        found = entry.from_disk() or entry.from_another_rank()
        if found is None:
            found = entry.made(afresh)
        return _with_needed(found, is_needed)


def side_by_side(
    calls: Iterable[Callable[[], TarListing]], at_once: int
) -> Generator[Future[TarListing], None, None]:
    """The future of each call, in order. Closing the generator gives up those that are under way."""
    cancelled = threading.Event()
    started: deque[Future[TarListing]] = deque()
    try:
        for call in calls:
            started.append(Future())
            thread = TaskThread(target=settle, args=(started[-1], call), daemon=True, name="sureframe")
            thread.cancelled = cancelled
            thread.start()
            if len(started) == at_once:
                yield started.popleft()
        yield from started
    finally:
        cancelled.set()


class _Entry:
    """The places where one version of one shard's listing may be."""

    def __init__(self, folder: str | None, store: Any, key: str, version: str, is_needed: IsRead) -> None:
        self._folder = folder
        self._store = store
        self._key = f"shard listing {_FORMAT_VERSION}\0{key}"
        self._version = version
        self._name = hashlib.sha256(ascii((self._key, version)).encode()).hexdigest()[:32]
        self._post = f"sureframe/listing/{self._name}"
        self._is_needed = is_needed
        self._owes_post = False

    def from_disk(self) -> TarListing | None:
        if self._folder is None:
            return None
        return self._usable(_cache.get_bytes(self._folder, self._key, self._version))

    def from_another_rank(self) -> TarListing | None:
        """The first rank to ask gets None, and the others wait for it."""
        if self._store is None:
            return None
        with contextlib.suppress(RuntimeError, zlib.error):  # The store's host may have ended.
            if self._store.add(f"{self._post}/askers", 1) == 1:
                self._owes_post = True
            elif _wait_until(lambda: self._store.check([self._post])):
                data = zlib.decompress(self._store.get(self._post))
                found = self._usable(data)
                if found is not None:
                    self._keep(data)
                return found
        return None

    def made(self, afresh: Callable[[], TarListing]) -> TarListing:
        data = b""
        try:
            with self._lock():
                found = self.from_disk()  # Another process may have held the lock.
                is_new = found is None
                found = found or afresh()
                data = _serialised(found)
                if is_new:
                    self._keep(data)
                return found
        finally:
            # After a failure the post is empty, and each rank tries by itself.
            self._tell_ranks(data)

    def _tell_ranks(self, data: bytes) -> None:
        if not self._owes_post:
            return
        packed = zlib.compress(data, 1)
        if len(packed) > _LARGEST_POST:
            packed = zlib.compress(b"")
        with contextlib.suppress(RuntimeError):
            self._store.set(self._post, packed)

    def _keep(self, data: bytes) -> None:
        if self._folder is not None:
            _cache.put_bytes(self._folder, self._key, self._version, data)

    def _usable(self, data: bytes | None) -> TarListing | None:
        if not data:
            return None
        try:
            found = _parsed(data)
        except (ValueError, TypeError):
            return None
        for entry in found.entries:
            is_unread = entry.content is None and not entry.member.is_cut
            if is_unread and self._is_needed(entry.name, entry.member.size):
                return None
        return found

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """It only saves work, so a folder that is read-only or has no locks does without."""
        with contextlib.ExitStack() as stack:
            if self._folder is not None:
                with contextlib.suppress(OSError):
                    os.makedirs(self._folder, exist_ok=True)
                    path = os.path.join(self._folder, f".{self._name}.lock")
                    file = stack.enter_context(open(path, "ab"))
                    stack.callback(_release, file, path)
                    _wait_until(lambda: _try_lock(file))
            yield


def _try_lock(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release(file: Any, path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing isn't enough if the process has forked.


def _wait_until(is_ready: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _LONGEST_WAIT
    pause = _FIRST_PAUSE
    while not is_ready():
        raise_if_set(own_cancellation())
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


def _with_needed(found: TarListing, is_needed: IsRead) -> TarListing:
    """The rows must not depend on what else was read."""
    entries = []
    for entry in found.entries:
        if entry.content is not None and not is_needed(entry.name, entry.member.size):
            entry = entry._replace(content=None, check="")
        entries.append(entry)
    return found._replace(entries=entries)


def _serialised(found: TarListing) -> bytes:
    return json.dumps(found, default=lambda content: base64.b64encode(content).decode()).encode()


def _parsed(data: bytes) -> TarListing:
    stored, gaps, cut, version = json.loads(data)
    entries = []
    for name, unique_name, member, part, content, check in stored:
        if content is not None:
            content = base64.b64decode(content)
        entries.append(TarEntry(name, unique_name, Member(*member), part, content, check))
    return TarListing(entries, [Gap(*gap) for gap in gaps], cut, version)
