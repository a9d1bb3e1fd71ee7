"""One sample's use of the frame cache. A fault of the cache never fails the sample."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from dataclasses import fields
from typing import TypeVar, cast

from sureframe.engine.open_video import OpenVideo
from sureframe.engine.runtime import Runtime
from sureframe.engine.sample import Sample
from sureframe.engine.selection import Selection
from sureframe.engine.settings import Settings
from sureframe.errors import StorageError
from sureframe.events import emit
from sureframe.frame_cache import entries
from sureframe.frame_cache.options import FrameCache
from sureframe.index.cache import key_for, stored_info
from sureframe.info import VideoInfo
from sureframe.ipc.frame_buffer import FrameBuffer
from sureframe.picture.budget import PixelBudget
from sureframe.picture.output import ArraySpec
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.slots import Sampler
from sureframe.storage.build import BUILD
from sureframe.storage.local_file import FileRange, FileVersion
from sureframe.storage.stalls import StallTimer

T = TypeVar("T")

_PAUSE = 60.0
_LONGEST_WAIT = 10.0
_BUILD = BUILD, [field.name for field in fields(VideoInfo)]
_NOT_IN_KEY = {
    *("schedule", "gpu_sessions", "gpu_memory", "isolate", "workers", "retry_policy"),
    *("quarantine", "index_cache", "frame_cache", "storage_options", "framing"),
}
"""These don't affect a result, or come with the request. Any other setting is in the key, so none can be forgotten."""


class CachedFrames:
    """A request made of plain values is its own key, so a hit needs no worker.

    With a function for the sampler or the size, the key is what that function chose.
    """

    def __init__(self, cache: FrameCache, settings: Settings, runtime: Runtime, video: OpenVideo) -> None:
        self._settings, self._runtime, self._video = settings, runtime, video
        self._path, self._folder = str(cache.folder), runtime.frame_folder(cache)
        self._missed: tuple[str, FileVersion] | None = None
        """The name of the entry that was not found, and the version of the source that it is for."""
        self._has_function = False

    def by_request(self, request: SampleRequest, buffer: FrameBuffer) -> Sample | None:
        """Call this first."""
        size = self._settings.framing.size
        if isinstance(request.sampler, Sampler) and (size is None or isinstance(size, PixelBudget)):
            return self._get((request.sampler, request.segment, size), buffer)
        self._has_function = True
        return None

    def for_selection(self, selection: Selection, buffer: FrameBuffer) -> Sample | None:
        """Look for the frames that were chosen, if a function had a say. One that takes ``rng`` counts as random."""
        if not self._has_function:
            return None
        self._missed = None
        if selection.is_drawn:
            return None
        slots = selection.slots
        chosen = (slots.indices.tolist(), slots.mask.tolist(), selection.in_video.tolist(), slots.span)
        return self._get((*chosen, selection.output), buffer)

    def store(self, sample: Sample) -> None:
        name, version = self._missed or (None, None)
        if name is None or sample.is_drawn or sample.warnings or self._video.version != version:
            return
        entry = entries.Entry(
            sample.pixels,
            sample.audio,
            sample.indices,
            sample.timestamps,
            sample.mask,
            sample.info,
            sample.backend,
        )
        data = entries.serialise(name, entry)
        self._guarded(lambda: self._folder.put(name, data))

    def _get(self, request: object, buffer: FrameBuffer) -> Sample | None:
        entry, self._missed = self._guarded(lambda: self._read(request)) or (None, None)
        if entry is None:
            return None
        pixels = buffer.allocate(ArraySpec(entry.pixels.shape, f"uint{8 * entry.pixels.itemsize}")).pixels
        pixels[:] = entry.pixels
        return Sample(
            pixels,
            entry.indices,
            entry.timestamps,
            entry.mask,
            entry.info,
            entry.backend,
            attempts=(),
            warnings=(),
            on_gpu=None,
            name=self._video.name,
            resize=self._settings.output.resize,
            audio=entry.audio,
        )

    def _read(self, request: object) -> tuple[entries.Entry | None, tuple[str, FileVersion] | None]:
        """The entry, or else the name and version under which to store one."""
        opening, settings = self._video.request, self._settings
        try:
            # Until a worker has opened the file, only a local file's version is unknown.
            version = self._video.version or cast(FileRange, opening.location).version()
        except StorageError:
            return None, None
        if version.mtime is None and version.ctime is None:
            return None, None  # Nothing would show that the source has changed.
        options = {name: value for name, value in vars(settings).items() if name not in _NOT_IN_KEY}
        options["backends"] = [backend.name for backend in settings.backends]
        key = ascii((_BUILD, opening.source_key, version, options, request))
        name = hashlib.sha256(key.encode()).hexdigest()[:40]
        entry = entries.parse(name, self._folder.get(name) or b"")
        if entry is not None and opening.cache_folder is not None:
            # Any process may since have found that the video's frames are numbered otherwise, or damaged.
            index_key = key_for(opening.source_key, opening.limits.stream)
            if stored_info(opening.cache_folder, index_key, version.cache_tag) not in (None, entry.info):
                entry = None
        return entry, None if entry else (name, version)

    def _guarded(self, call: Callable[[], T]) -> T | None:
        """A folder that stalls is left alone for a while. One that can't be written is still read."""
        runtime = self._runtime
        if runtime.stalled_caches.get(self._path, 0) > time.monotonic():
            return None
        try:
            return StallTimer(min(_LONGEST_WAIT, self._settings.retry_policy.timeout)).call(call)
        except StorageError as error:
            runtime.stalled_caches[self._path] = time.monotonic() + _PAUSE
            emit("warning", "frame_cache_stalled", folder=self._path, message=error.message)
        except OSError as error:
            if self._path not in runtime.unwritable_caches:
                runtime.unwritable_caches.add(self._path)
                emit("warning", "frame_cache_unwritable", folder=self._path, message=error.strerror)
        return None
