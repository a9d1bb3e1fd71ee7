"""The videos that a session has open: the one that it is reading, and those whose decoders it keeps for small reads."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing

from sureframe.errors import VideoError
from sureframe.media.decode.picture_video import open_video
from sureframe.media.decode.plan import Run
from sureframe.media.index.audio_entry import AudioEntry
from sureframe.media.index.cache import Stamp, key_for, stamp_reader
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.index.summary import IndexSummary
from sureframe.storage.block_cache import BlockCache, FetchAll
from sureframe.storage.heartbeat import Heartbeat, Wait
from sureframe.storage.local_file import FileIdentity, FileRange, FileVersion, OpenContent
from sureframe.storage.retry import changed
from sureframe.worker.kept_decoder import KeptDecoder
from sureframe.worker.onward import OnwardDecoder
from sureframe.worker.process_state import ProcessState
from sureframe.worker.protocol.messages import ReadRequest, Step

_MOST_VIDEOS = 64
_MOST_BYTES = 128 << 20
_MOST_BYTES_FOR_READERS = 512 << 20
"""A reader that loses its decoder starts at a keyframe again, and several cameras are often read in step."""
# Rough costs of a decoder with its pictures, and of our index with the demuxer's.
_BYTES_PER_PIXEL = 16
_BYTES_PER_PACKET = 128

_FEW_PACKETS = 8
"""So few packets gain nothing from threads, and less from a GPU than it costs to send them there."""
_PIXELS_PER_INDEX_ROW = 200
"""Opening a long file takes about as long as decoding this many pixels for each of its packets."""


class _Bytes:
    """Where an open video's bytes come from just now. A kept video has no source between reads."""

    file: OpenContent | None = None
    from_caller: FetchAll | None = None

    def fetch(self, at: int, count: int) -> bytes:
        if self.file is not None:
            return self.file.fetch(at, count)
        return self.fetch_all([(at, count)])[0]

    def fetch_all(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        assert self.from_caller is not None
        return self.from_caller(ranges)

    def require_unchanged(self, heartbeat: Heartbeat) -> None:
        if self.file is not None:
            with heartbeat.reading_source():
                self.file.require_unchanged()

    def close(self) -> None:
        file = self.file
        self.file = None
        self.from_caller = None
        if file is not None:
            file.close()


class OpenVideo:
    """One version of one source. Making it loads the index, or else builds it."""

    def __init__(
        self,
        state: ProcessState,
        heartbeat: Heartbeat,
        request: ReadRequest,
        step: Step,
        source: _Bytes,
        identity: FileIdentity | FileVersion,
    ) -> None:
        opening = step.video
        self.source = source
        self.source_key = opening.source_key
        self.identity = identity
        self.version = identity.version if isinstance(identity, FileIdentity) else identity
        self.shows_changes = self.version.mtime is not None or self.version.ctime is not None
        self.kept: KeptDecoder | None = None
        """The decoder that is kept for small reads, once there has been one."""
        self.onward: OnwardDecoder | None = None
        """The decoder that is kept for a reader that goes forward."""
        self._state = state
        self._limits = request.options.limits
        self._may_store_damage = opening.may_store_damage
        self._summary: tuple[FrameIndex, IndexSummary] | None = None
        self._entry: tuple[str, str, str] | None = None
        """Its place in the index cache."""
        self._read_stamp: Callable[[], Stamp | None] | None = None
        self._stamp: Stamp | None = None
        if request.index_cache is not None and self.shows_changes:
            key = key_for(opening.source_key, self._limits.stream)
            self._entry = request.index_cache, key, self.version.cache_tag
            self._read_stamp = stamp_reader(request.index_cache, key)
            with heartbeat.waiting_for(Wait.INDEX_CACHE):
                self._stamp = self._read_stamp()

        self._stored = step.frame_index
        if self._stored is None and self._entry is not None:
            with heartbeat.waiting_for(Wait.INDEX_CACHE):
                self._stored = state.indexes.get(*self._entry)
        content = BlockCache(
            source.fetch,
            self.version.size,
            heartbeat,
            remote=source.file is None,
            fetch_all=source.fetch_all if opening.has_latency else None,
        )
        self.video = open_video(content, self._limits, self._stored, opening.source_key)
        if self._entry is not None and opening.may_store_damage:
            self.video.audio_entry = AudioEntry(state.indexes, *self._entry)
        if request.options.audit:
            self.video.audit()

    @property
    def is_index_cached(self) -> bool:
        """Whether another worker would find the index."""
        return self._entry is not None

    @property
    def summary(self) -> IndexSummary:
        index = self.video.index
        if self._summary is None or self._summary[0] is not index:
            self._summary = index, IndexSummary.of(index)
        return self._summary[1]

    @property
    def size(self) -> int:
        """Roughly the memory that keeping it takes."""
        index = self.video.index
        return _BYTES_PER_PIXEL * math.prod(index.coded_size) + _BYTES_PER_PACKET * len(index.packets)

    def is_index_current(self) -> bool:
        """False once any process has stored another index of the video, which it does on disproving this one."""
        if self._read_stamp is None:
            return True
        with self.video.content.heartbeat.waiting_for(Wait.INDEX_CACHE):
            return self._read_stamp() in (None, self._stamp)

    def save_index(self) -> None:
        """Put the index in the cache, if it is new."""
        index = self.video.index
        if self._entry is None or index is self._stored:
            return
        self._stored = index
        if self._may_store_damage or not index.damage:
            with self.video.content.heartbeat.waiting_for(Wait.INDEX_CACHE):
                self._state.indexes.put(*self._entry, index)

    def require_unchanged(self) -> None:
        self.source.require_unchanged(self.video.content.heartbeat)

    def is_small(self, runs: Sequence[Run], slots: int, most_pixels: int) -> bool:
        """Whether a kept decoder can serve that read, and it is no more work than so many pixels."""
        index = self.video.index
        summary = self.summary
        if not (self.shows_changes and self._may_store_damage):
            return False
        if index.counted or index.info.variable_size or summary.damage:
            return False
        packets = sum(run.last + 1 - run.first for run in runs)
        if packets <= _FEW_PACKETS:
            return True
        pixels = (packets + 2 * slots) * math.prod(index.coded_size)
        return most_pixels > 0 and pixels <= most_pixels + _PIXELS_PER_INDEX_ROW * len(index.packets)

    def kept_decoder(self) -> KeptDecoder:
        if self.kept is None:
            self.kept = KeptDecoder()
        return self.kept

    def drop_decoder(self) -> None:
        kept = self.kept
        self.kept = None
        if kept is not None:
            kept.close()
        onward = self.onward
        self.onward = None
        if onward is not None:
            onward.close()


class OpenVideos:
    """Only the current video has a file descriptor. Of the others, those read longest ago are closed first."""

    def __init__(self, state: ProcessState, heartbeat: Heartbeat) -> None:
        self._state = state
        self._heartbeat = heartbeat
        self.current: OpenVideo | None = None
        self.opened: FileIdentity | None = None
        """The local file that was opened for the current read, even if it holds no video."""
        self._token: int | None = None
        self._key: Hashable = None
        self._kept: OrderedDict[Hashable, OpenVideo] = OrderedDict()
        self._kept_bytes = 0
        self._reindexes = state.reindexes

    def continues(self, step: Step) -> bool:
        """Whether the step goes on with the current video."""
        return self.current is not None and self._token == step.video.token and step.frame_index is None

    def hand_on(self, step: Step) -> None:
        """Let another read go on with the current video."""
        self._token = step.video.token

    def open(self, request: ReadRequest, step: Step, from_caller: FetchAll) -> OpenVideo:
        """Make the step's video the current one. Any other must have been released."""
        source = _Bytes()
        try:
            identity = self._connect(source, step)
            source.from_caller = from_caller
            self._key = step.video.source_key, request.options.limits, request.index_cache, step.onward
            # A reader takes a new token whenever its index changes.
            has_index = step.frame_index is not None and step.onward is None
            video = self._take_kept(identity, needs_audit=request.options.audit, has_index=has_index)
            if video is None:
                video = OpenVideo(self._state, self._heartbeat, request, step, source, identity)
            else:
                video.source.file = source.file
                video.source.from_caller = from_caller
        except VideoError:
            with closing(source):
                source.require_unchanged(self._heartbeat)
            raise
        except BaseException:
            source.close()
            raise
        self.current = video
        self._token = step.video.token
        return video

    def release(self) -> None:
        """End the current read. Its video is kept if it has a decoder for later reads."""
        video = self.current
        self.current = None
        self.opened = None
        if video is None:
            return
        video.video.close()
        video.source.close()
        if video.kept is None and video.onward is None:
            return
        video.video.content.clear()
        self._kept[self._key] = video
        self._kept_bytes += video.size
        most_bytes = _MOST_BYTES if video.onward is None else _MOST_BYTES_FOR_READERS
        while len(self._kept) > _MOST_VIDEOS or (self._kept_bytes > most_bytes and len(self._kept) > 1):
            self._drop_oldest()

    def _connect(self, source: _Bytes, step: Step) -> FileIdentity | FileVersion:
        """The path is opened for each request, since that is what makes a network file system ask its server."""
        location = step.video.location
        if not isinstance(location, FileRange):
            return location
        with self._heartbeat.reading_source():
            source.file = location.open()
        self.opened = source.file.identity
        if step.expected is None:
            return self.opened
        if not self.opened.continues(step.expected):
            raise changed()
        return step.expected

    def _take_kept(
        self, identity: FileIdentity | FileVersion, *, needs_audit: bool, has_index: bool
    ) -> OpenVideo | None:
        if self._reindexes != self._state.reindexes:
            # A session in this process has disproved an index, and the cache may not have taken the new one.
            self._reindexes = self._state.reindexes
            while self._kept:
                self._drop_oldest()
        video = self._kept.pop(self._key, None)
        if video is None:
            return None
        self._kept_bytes -= video.size
        lacks_audit = needs_audit and not video.video.index.audited
        if video.identity != identity or has_index or lacks_audit or not video.is_index_current():
            video.drop_decoder()
            return None
        return video

    def _drop_oldest(self) -> None:
        _, oldest = self._kept.popitem(last=False)
        self._kept_bytes -= oldest.size
        oldest.drop_decoder()
