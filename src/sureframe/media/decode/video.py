"""An open video: its index, built by the cheapest method that the evidence allows, and its frames."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

import av
import numpy as np

from sureframe import memory
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.container import sample_table, sniff
from sureframe.media.container.decoder_setup import DecoderSetup
from sureframe.media.container.demuxer import Demuxer, StreamLimits, configure, make_strict
from sureframe.media.container.packet_reader import DemuxingReader, PacketReader, ThinReader
from sureframe.media.container.packets import Packet
from sureframe.media.decode import byte_spans, local_damage
from sureframe.media.decode.packet_decoder import Frames, PacketDecoder, RunFailed, Stream
from sureframe.media.decode.plan import Run, plan
from sureframe.media.index import counting, packet_scan
from sureframe.media.index.audio_entry import AudioEntry
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.index.packet_scan import PacketScan
from sureframe.storage.block_cache import BlockCache


class Video:
    """Indexes the content, unless given its ``index``. Threads may decode different runs at once."""

    def __init__(self, content: BlockCache, limits: StreamLimits, index: FrameIndex | None = None) -> None:
        self.content = content
        self._limits = limits
        self.audio_entry: AudioEntry | None = None
        """Where the audio's index is cached, if anywhere."""
        # The decoder, packets and frames left from indexing, so that the first decode repeats no work.
        self._ready: list[PacketDecoder] = []
        self._thread = threading.get_ident()
        self._packets: list[Packet] | None = None
        self._frames: list[av.VideoFrame] = []
        self._has_header = False
        self._extradata: bytes | None = None
        if index is None:
            self._fetch_header(is_indexed=False)
            sniff.refuse_text(content)
            index = self._build(may_use_table=True)
        limits.allow_size(index.coded_size[1], index.coded_size[0])
        limits.allow_frames(index.info.num_frames)
        self.index = index

    def expect(self, runs: Sequence[Run]) -> None:
        """Say that these runs will be decoded next, so that a remote file's bytes for them are fetched together."""
        if self.content.plans_reads and not (self._frames or self._packets):
            if self.index.setup is None:
                self._fetch_header(is_indexed=True)
            self.content.expect(byte_spans.of_runs(self.index, runs))

    def frames(self, runs: Sequence[Run]) -> Frames:
        """Each wanted frame with its number, in order. On IndexUnreliable, call ``reindex`` and plan again."""
        counted_frames = self._frames
        if counted_frames:
            yield from ((number, counted_frames[number]) for run in runs for number in run.frames)
        elif self.index.counted:
            yield from self._frames_by_checksum(runs)
        elif self.index.damaged_gops:
            yield from self._frames_around_damage(runs)
        elif runs:
            yield from self._intact_frames(runs)

    def frames_by_threads(self, runs: Sequence[Run], threads: int) -> Frames:
        """Like ``frames``, with FFmpeg's frame threads. The video must not be counted.

        On an error, decode the rest again on one thread, since threads make errors depend on timing.
        """
        last_yielded = -1
        with suppress(IndexUnreliable), self.packet_decoder(threads=threads) as packet_decoder:
            for run in itertools.takewhile(self._is_clear_of_damage, runs):
                for last_yielded, frame in packet_decoder.decode(self.index, run):
                    yield last_yielded, frame
        asked = itertools.chain.from_iterable(run.frames for run in runs)
        yield from self.frames(plan(self.index, (number for number in asked if number > last_yielded)))

    def packet_decoder(self, threads: int = 1) -> closing[PacketDecoder]:
        """A decoder for one block: the one that is left from indexing, or a new one."""
        if self._ready and threads == 1 and threading.get_ident() == self._thread:
            return closing(self._ready.pop())
        return closing(self.new_decoder(threads))

    def new_decoder(self, threads: int = 1, *, is_strict: bool = True) -> PacketDecoder:
        """The caller must close it. If the packets are plain byte ranges, the container is not opened."""
        index = self.index
        reader: PacketReader
        if index.setup is None:
            demuxer = self.open_demuxer()
            decoder = demuxer.decoder
            extradata = demuxer.extradata
            reader = DemuxingReader(demuxer, index.packets, self.open_demuxer, self._packets, fresh=True)
        else:
            decoder = index.setup.new_decoder()
            configure(decoder, self._limits)
            extradata = index.setup.extradata
            reader = ThinReader(self.content, index.packets, index.setup.offset)
        if is_strict and not index.counted:
            make_strict(decoder)
        stream = Stream(
            index.info.codec, extradata, index.reorder_depth, self.content.heartbeat, self.open_demuxer
        )
        return PacketDecoder(stream, decoder, reader, threads)

    def open_demuxer(self) -> Demuxer:
        """A new demuxer of the indexed stream. The caller must close it."""
        self._fetch_header(is_indexed=True)
        limits = replace(self._limits, stream=self.index.info.stream)
        return Demuxer(self.content, limits, quick=not self.index.counted, joins=self.index.joins)

    def left_from_indexing(self) -> tuple[bytes | None, list[Packet] | None]:
        """The stream's extradata and all its packets, each if it is still in memory."""
        return self._extradata, self._packets

    def reindex(self, error: IndexUnreliable) -> None:
        """After decoding contradicted the index, note the damage there, or else number the frames by a surer method."""
        memory.require(self.index.coded_size[0] * self.index.coded_size[1])
        self.close()
        found = None
        if isinstance(error, RunFailed):
            found = local_damage.with_damage(self.index, error, self.open_demuxer, self.new_decoder)
        if found is not None:
            self.index = found
        elif self.index.info.numbering == "table" and not self.index.damaged_gops:
            self.index = self._build(may_use_table=False)
        else:
            self.index = self._count(str(error))

    def audit(self) -> None:
        """Decode every frame, so that all damage that can be noticed is known."""
        if self.index.audited:
            return
        self.close()
        counted = self._count("a full decode disagrees with the headers")
        if counted.damage or not np.array_equal(counted.packet_of, self.index.packet_of):
            self.index = counted
        else:
            self.index = replace(self.index, audited=True)
            self._frames = []

    def close(self) -> None:
        while self._ready:
            self._ready.pop().close()
        self._packets = None
        self._frames = []

    def _fetch_header(self, *, is_indexed: bool) -> None:
        if self.content.plans_reads and not self._has_header:
            self._has_header = True
            byte_spans.fetch_header(self.content, is_indexed=is_indexed)

    def _open(self, *, quick: bool = True) -> Demuxer:
        return Demuxer(self.content, self._limits, quick=quick, is_indexing=True)

    def _build(self, *, may_use_table: bool) -> FrameIndex:
        demuxer = self._open()
        try:
            if counting.is_truncated(demuxer):
                raise IndexUnreliable("the file is cut off")
            scan = None
            if may_use_table and sample_table.is_worthwhile(demuxer):
                if self.content.plans_reads:
                    self.content.expect(byte_spans.of_first_packets(demuxer))
                try:
                    scan = packet_scan.by_table(demuxer)
                    demuxer.places.compare_table(demuxer.stream.index_entries, scan.packets)
                except IndexUnreliable:
                    demuxer.close()
                    demuxer = self._open()
            if scan is None:
                self.content.expect([(0, self.content.size)])
                scan = packet_scan.by_scan(demuxer)
            setup = demuxer.setup()
            packet_decoder = self._first_decoder(demuxer, scan, setup)
            index = packet_scan.to_index(demuxer, scan, packet_decoder.first_frame(len(scan.packets)))
        except IndexUnreliable as error:
            demuxer.close()
            return self._count(str(error))
        except BaseException:
            demuxer.close()
            raise
        if isinstance(packet_decoder.reader, ThinReader):
            demuxer.close()
        self._ready = [packet_decoder]
        self._packets = scan.kept
        self._extradata = demuxer.extradata
        return replace(index, setup=setup)

    def _first_decoder(self, demuxer: Demuxer, scan: PacketScan, setup: DecoderSetup | None) -> PacketDecoder:
        """It has the container's own decoder, since only that one gives frames their rotation."""
        reader: PacketReader
        if setup is None or scan.kept:
            reader = DemuxingReader(demuxer, scan.packets, self._open, scan.kept, fresh=False)
        else:
            reader = ThinReader(self.content, scan.packets, setup.offset)
        make_strict(demuxer.decoder)
        stream = Stream(
            demuxer.codec, demuxer.extradata, scan.reorder_depth, self.content.heartbeat, self.open_demuxer
        )
        return PacketDecoder(stream, demuxer.decoder, reader)

    def _count(self, reason: str) -> FrameIndex:
        with closing(self._open(quick=False)) as demuxer:
            self.content.expect([(0, self.content.size)])
            index, self._frames = counting.count(demuxer, lambda: self._open(quick=False), reason)
            return replace(index, setup=demuxer.setup())

    def _intact_frames(self, runs: Sequence[Run]) -> Frames:
        with self.packet_decoder() as packet_decoder:
            packet_decoder.read_ahead(self.index, runs)
            for run in runs:
                first = run.first
                try:
                    for number, frame in packet_decoder.decode(self.index, run):
                        first = self.index.entry_of.item(number)
                        yield number, frame
                except IndexUnreliable as error:
                    raise RunFailed(str(error), first, run.last) from error

    def _is_clear_of_damage(self, run: Run) -> bool:
        return all(run.last < gops.first or gops.end <= run.first for gops in self.index.damaged_gops)

    def _frames_around_damage(self, runs: Sequence[Run]) -> Frames:
        index = self.index
        asked = itertools.chain.from_iterable(run.frames for run in runs)
        for gops, numbers in itertools.groupby(asked, functools.partial(local_damage.gops_of, index)):
            if gops is None:
                yield from self._intact_frames(plan(index, numbers))
                continue
            with closing(self.new_decoder(is_strict=False)) as decoder:
                yield from local_damage.decode_again(
                    index, gops, list(numbers), decoder, self.content.heartbeat
                )

    def _frames_by_checksum(self, runs: Sequence[Run]) -> Frames:
        """Decode a counted video by seeking to each run. After a checksum mismatch, decode from the start."""
        missed: deque[int] = deque()
        with self.packet_decoder() as packet_decoder:
            for run in runs:
                searching = not missed
                missed.extend(run.frames)
                if searching:
                    yield from packet_decoder.decode_by_checksum(self.index, missed, run.first, run.last)
        if missed:
            with self.packet_decoder() as packet_decoder:
                yield from packet_decoder.decode_by_checksum(self.index, missed, 0, len(self.index.packets))
        if missed:
            raise IndexUnreliable("two sequential decodes differ")
