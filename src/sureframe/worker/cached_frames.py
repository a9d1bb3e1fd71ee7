"""One read's use of the frame cache. A fault of the cache never fails the read."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import fields
from typing import TypeVar

from sureframe.errors import StorageError
from sureframe.info import VideoInfo
from sureframe.storage.build import BUILD
from sureframe.storage.heartbeat import Heartbeat, Wait
from sureframe.storage.stalls import StallTimer
from sureframe.worker.frame_cache import entries
from sureframe.worker.frame_cache.folder import BoundedFolder
from sureframe.worker.open_videos import OpenVideo
from sureframe.worker.protocol.messages import Plan, ReadRequest

T = TypeVar("T")

_BUILD = BUILD, [field.name for field in fields(VideoInfo)]


class CachedFrames:
    """The key is the plan, with the file's version and info. So an entry lapses once its file is renumbered."""

    def __init__(
        self, folder: BoundedFolder, request: ReadRequest, opened: OpenVideo, plan: Plan, heartbeat: Heartbeat
    ) -> None:
        self._folder = folder
        self._timeout = request.cache_timeout
        self._heartbeat = heartbeat
        self.fault: StorageError | OSError | None = None
        source = opened.source_key, opened.version, opened.video.index.info
        chosen = plan.indices.tolist(), plan.mask.tolist(), plan.output, plan.audio_samples
        key = ascii((_BUILD, source, request.options, chosen))
        self._name = hashlib.sha256(key.encode()).hexdigest()[:40]

    def get(self) -> entries.CachedResult | None:
        with self._heartbeat.waiting_for(Wait.MOVING_FRAMES):
            data = self._guarded(lambda: self._folder.get(self._name))
            return None if data is None else entries.parse(self._name, data)

    def put(self, entry: entries.CachedResult) -> None:
        if self.fault is not None:
            return
        with self._heartbeat.waiting_for(Wait.MOVING_FRAMES):
            data = entries.serialise(self._name, entry)
            self._guarded(lambda: self._folder.put(self._name, data))

    def _guarded(self, call: Callable[[], T]) -> T | None:
        try:
            return StallTimer(self._timeout).call(call)
        except (StorageError, OSError) as error:
            self.fault = error.with_traceback(None)
            return None
