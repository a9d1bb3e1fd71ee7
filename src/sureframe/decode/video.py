"""An open video: its index, built by the cheapest method that the evidence allows, and its frames."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import av
import numpy as np
from av.codec.hwaccel import HWAccel

from sureframe.bitstream.base import Doubt
from sureframe.container import sample_table, sniff
from sureframe.container.demuxer import Opening, Track
from sureframe.container.packet_reader import Feed
from sureframe.container.packets import Packet
from sureframe.decode.packet_decoder import Frames, Lane
from sureframe.decode.plan import Run, plan
from sureframe.index import counting, packet_scan
from sureframe.index.frame_index import FrameIndex
from sureframe.storage.block_cache import Content


class Video:
    """Indexes the content, unless given its ``index``. Threads may decode different runs at once."""

    def __init__(self, content: Content, opening: Opening, index: FrameIndex | None = None) -> None:
        self.content, self._opening = content, opening
        # What indexing left behind, so that the first decode repeats none of its work.
        self._ready: list[Lane] = []
        self._thread = threading.get_ident()
        self._packets: list[Packet] | None = None
        self._frames: list[av.VideoFrame] = []
        if index is None:
            sniff.refuse_text(content)
            index = self._build(may_use_table=True)
        opening.allow_size(index.coded_size[1], index.coded_size[0])
        opening.allow_frames(index.info.num_frames)
        self.index = index

    def frames(self, runs: Sequence[Run], hwaccel: HWAccel | None = None) -> Frames:
        """Each wanted frame with its number, in order. On Doubt, call ``reindex`` and plan again."""
        if self._frames:
            yield from ((number, self._frames[number]) for run in runs for number in run.frames)
        elif self.index.counted:
            yield from self._recognised(runs)
        elif runs:
            with self.lane(hwaccel) as lane:
                for run in runs:
                    yield from lane.decode(self.index, run)

    def frames_by_threads(self, runs: Sequence[Run], threads: int) -> Frames:
        """As ``frames``, of a video that isn't counted. Only a decoder without threads may judge a fault."""
        given = -1
        with suppress(Doubt), self.lane(threads=threads) as lane:
            for run in runs:
                for given, frame in lane.decode(self.index, run):
                    yield given, frame
        yield from self.frames(plan(self.index, (n for run in runs for n in run.frames if n > given)))

    @contextmanager
    def lane(self, hwaccel: HWAccel | None = None, threads: int = 1) -> Iterator[Lane]:
        if self._ready and hwaccel is None and threads == 1 and threading.get_ident() == self._thread:
            lane = self._ready.pop()
        else:
            index = self.index
            opening = replace(self._opening, stream=index.info.stream)

            def reopen() -> Track:
                return Track(self.content, opening, quick=not index.counted)

            track = Track(self.content, opening, quick=not index.counted, hwaccel=hwaccel)
            if not index.counted:
                track.be_strict()
            lane = Lane(
                track,
                Feed(track, index.packets, reopen, self._packets, fresh=True),
                index.reorder_depth,
                threads,
            )
        with closing(lane):
            yield lane

    def reindex(self, doubt: Doubt) -> None:
        """Number the frames by the next surer method, after decoding contradicted the index."""
        self.close()
        if self.index.info.numbering == "table":
            self.index = self._build(may_use_table=False)
        else:
            self.index = self._count(str(doubt))

    def audit(self) -> None:
        """Decode every frame, so that all damage that can be noticed is known."""
        if self.index.audited:
            return
        self.close()
        counted = self._count("a full decode disagrees with the headers")
        if counted.damage or not np.array_equal(counted.packet_of, self.index.packet_of):
            self.index = counted
        else:
            self.index, self._frames = replace(self.index, audited=True), []

    def close(self) -> None:
        while self._ready:
            self._ready.pop().close()
        self._packets, self._frames = None, []

    def _open(self, *, quick: bool = True) -> Track:
        return Track(self.content, self._opening, quick=quick)

    def _build(self, *, may_use_table: bool) -> FrameIndex:
        track = self._open()
        try:
            if counting.is_truncated(track):
                raise Doubt("the file is cut off")
            survey = None
            if may_use_table and sample_table.is_worthwhile(track):
                try:
                    survey = packet_scan.by_table(track)
                except Doubt:
                    track.close()
                    track = self._open()
            survey = survey or packet_scan.by_scan(track)
            track.be_strict()
            lane = Lane(
                track, Feed(track, survey.packets, self._open, survey.kept, fresh=False), survey.reorder_depth
            )
            index = packet_scan.to_index(track, survey, lane.peek(len(survey.packets)))
        except Doubt as doubt:
            track.close()
            return self._count(str(doubt))
        except BaseException:
            track.close()
            raise
        self._ready, self._packets = [lane], survey.kept
        return index

    def _count(self, doubt: str) -> FrameIndex:
        with closing(self._open(quick=False)) as track:
            index, self._frames = counting.count(track, lambda: self._open(quick=False), doubt)
        return index

    def _recognised(self, runs: Sequence[Run]) -> Frames:
        """Seek to each run. From the first frame that doesn't come out the same, decode from the start."""
        missed: deque[int] = deque()
        with self.lane() as lane:
            for run in runs:
                searching = not missed
                missed.extend(run.frames)
                if searching:
                    yield from lane.recognise(self.index, missed, run.first, run.last)
        if missed:
            with self.lane() as lane:
                yield from lane.recognise(self.index, missed, 0, len(self.index.packets))
        if missed:
            raise Doubt("two sequential decodes differ")
