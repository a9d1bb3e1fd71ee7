"""The videos that a session keeps open for small reads. Between requests it holds no file descriptor."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from sureframe.backends.pyav import PyAVSpec
from sureframe.decode.plan import plan
from sureframe.decode.reused_video import ReusedVideo
from sureframe.ipc.messages import GroupDone, GroupRequest, KeptFile, SmallRead
from sureframe.picture.convert import Pixels
from sureframe.storage.block_cache import BlockCache
from sureframe.storage.heartbeat import Heartbeat
from sureframe.storage.local_file import OpenFile
from sureframe.storage.retry import changed
from sureframe.worker.frame_writer import FrameWriter
from sureframe.worker.pictures import pictures_for

_MOST_VIDEOS, _MOST_BYTES = 64, 128 << 20
_BYTES_PER_PIXEL, _BYTES_PER_PACKET = 16, 128
"""Rough costs of a decoder with its pictures, and of our index with the demuxer's."""
_CPU = PyAVSpec().open(0, None)


class KeptVideos:
    """The videos read longest ago are closed first."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._videos: OrderedDict[int, _KeptVideo] = OrderedDict()

    def read(self, request: GroupRequest, outs: list[Pixels]) -> GroupDone:
        """If one read of a file fails, all its reads fail, and the file is closed."""
        rows_of: dict[int, list[int]] = {}
        for row, read in enumerate(request.reads):
            rows_of.setdefault(read.token, []).append(row)
        packets: list[int | None] = [None] * len(outs)
        for token, file in request.files.items():
            self._videos.setdefault(token, _KeptVideo(file, self._heartbeat))
        for token, rows in rows_of.items():
            if (kept := self._videos.pop(token, None)) is None:
                continue
            try:
                with kept.unchanged_file():
                    counts = [kept.read(request.reads[row], outs[row]) for row in rows]
            except (
                Exception
            ):  # The caller reads those rows again one by one, which finds whose fault this was.
                kept.close()
                continue
            self._videos[token] = kept
            for row, count in zip(rows, counts, strict=True):
                packets[row] = count
        size = sum(kept.size for kept in self._videos.values())
        while len(self._videos) > _MOST_VIDEOS or (size > _MOST_BYTES and len(self._videos) > 1):
            oldest = self._videos.popitem(last=False)[1]
            size -= oldest.size
            oldest.close()
        return GroupDone(packets, frozenset(self._videos))


class _KeptVideo:
    def __init__(self, kept: KeptFile, heartbeat: Heartbeat) -> None:
        self._kept, self._heartbeat, index = kept, heartbeat, kept.index
        self._files = files = list[OpenFile]()
        """The open file, during a request."""
        size = kept.identity.version.size
        content = BlockCache(lambda at, count: files[0].fetch(at, count), size, heartbeat, remote=False)
        self._video = ReusedVideo(content, kept.limits, index)
        pixels = index.coded_size[0] * index.coded_size[1]
        self.size = _BYTES_PER_PIXEL * pixels + _BYTES_PER_PACKET * len(index.packets)

    @contextlib.contextmanager
    def unchanged_file(self) -> Iterator[None]:
        """Raise SourceChanged unless the path leads to the same file, in the same state, before and after the block.

        The path is opened each time, since that is what makes a network file system ask its server.
        """
        with self._heartbeat.reading_source():
            self._files[:] = [OpenFile(self._kept.location)]
        with closing(self._files[0]) as file:
            if file.identity != self._kept.identity:
                raise changed()
            yield
            with self._heartbeat.reading_source():
                if file.version() != file.identity.version:
                    raise changed()
        self._files.clear()
        self._video.content.clear()

    def read(self, read: SmallRead, out: Pixels) -> int:
        """Returns how many packets the frames took."""
        video, indices, resize = self._video, np.array(read.indices, np.int64), read.output.resize
        info = video.index.geometry(square_pixels=resize.square_pixels)
        writer = FrameWriter(read.output.view(out), resize, info, indices, self._heartbeat)
        runs = plan(video.index, indices.ravel().tolist())
        with closing(pictures_for(_CPU, video, runs, 1, resize)) as pictures:
            writer.write(pictures, [frame for run in runs for frame in run.frames])
        return sum(run.last + 1 - run.first for run in runs)

    def close(self) -> None:
        self._video.close()
