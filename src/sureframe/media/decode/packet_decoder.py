"""One decoder working forward through runs of packets, checking every frame that comes out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import av

from sureframe.media.bitstream import references_for
from sureframe.media.bitstream.base import HIDDEN, NON_REFERENCE, IndexUnreliable
from sureframe.media.bitstream.zero_runs import zero_check_for
from sureframe.media.container.demuxer import Demuxer, repacked, tag_of
from sureframe.media.container.packet_reader import PacketReader, ThinReader
from sureframe.media.container.packets import DEEPEST_REORDER, Packet
from sureframe.media.decode.frame_order import FrameOrderChecker
from sureframe.media.decode.plan import Run
from sureframe.media.decode.pruning import Pruner, Step
from sureframe.media.decode.table_check import TableChecker
from sureframe.media.index.frame_index import CONCEALED, FrameIndex
from sureframe.media.picture.convert import checksum
from sureframe.media.picture.tags import with_tags
from sureframe.storage.heartbeat import Heartbeat

Frames = Iterator[tuple[int, av.VideoFrame]]
_Prepared = tuple[FrameOrderChecker, Iterable[list[Step]]]

_BYTES_AHEAD = 1 << 20
_PACKET_BYTES = 1024
"""About what a packet takes besides its data."""
_LONGEST_HEAD = 64
_PACKED_DELAY = 4
# These decoders learn from the stream's first packet which encoder's bugs to work around.
_NEEDS_FIRST_PACKET = frozenset({"h264", "mpeg4"})
# H.264's end-of-sequence NAL unit, after a start code or a four-byte length. It makes FFmpeg output a frame
# that is waiting in the DPB. Unlike draining, it keeps the reference pictures.
_END_OF_SEQUENCE = b"\0\0\0\1\x0a"


class RunFailed(IndexUnreliable):
    """Decoding contradicted the index, somewhere from packet ``first``, a random access point, to ``last``."""

    def __init__(self, reason: str, first: int = 0, last: int = -1) -> None:
        super().__init__(reason)
        self.first = first
        self.last = last


class Stream(NamedTuple):
    """What a PacketDecoder needs to know of the stream."""

    codec: str
    extradata: bytes
    reorder_depth: int
    heartbeat: Heartbeat
    open_demuxer: Callable[[], Demuxer]


class PacketDecoder:
    """Decodes runs, which must come in stream order.

    A decoder that has seen later parameter sets can't be trusted with earlier packets. Methods raise
    IndexUnreliable when anything differs from what the index says.
    """

    def __init__(
        self, stream: Stream, decoder: av.VideoCodecContext, reader: PacketReader, threads: int = 1
    ) -> None:
        self.codec = stream.codec
        self.extradata = stream.extradata
        self.reader = reader
        self._open_demuxer = stream.open_demuxer
        self._demuxer: Demuxer | None = None
        self._table_checker: TableChecker | None = None
        self._beat = stream.heartbeat.beat
        self._decoder: Any = decoder
        self._reorder_depth = stream.reorder_depth
        self._find_zeros = zero_check_for(self.codec, self.extradata)
        self._threads = max(1, min(threads, DEEPEST_REORDER - stream.reorder_depth))
        if self._threads > 1:
            decoder.thread_type = "FRAME"
            decoder.thread_count = self._threads
            # The H.264 decoder loses a frame's corrupt flag if it outputs the frame while a thread is still
            # decoding it. Holding back one more frame for each thread rules that out.
            self._reorder_depth += self._threads
            self._set_reorder_depth()
        # The packets that ``first_frame`` decoded, and the frames that the last of them gave.
        self._head: list[Packet] = []
        self._head_frames: list[av.VideoFrame] = []
        self._has_started = False
        self._prepared: dict[Run, _Prepared] = {}

    @property
    def demuxer(self) -> Demuxer:
        """The container, for a backend that copies its stream. It is opened when first asked for."""
        if self._demuxer is None:
            self._demuxer = self._open_demuxer()
        return self._demuxer

    def use(self, decoder: object) -> None:
        """Decode with another object that acts as a PyAV codec context, such as a hardware decoder."""
        self._decoder = decoder
        self._head = []
        self._head_frames = []
        self._has_started = False

    def first_frame(self, packets: int) -> av.VideoFrame:
        """Decode the first picture of a stream of that many packets. A run from packet 0 resumes from here."""
        self._reset()
        self._has_started = True
        for packet in self.reader.read(0, min(packets, _LONGEST_HEAD) - 1):
            self.check_for_zeros(packet)
            self._head.append(packet)
            self._head_frames = self._decode(packet)
            if not self._head_frames and len(self._head) == 1 and self.codec == "h264":
                self._head_frames = self._decode(repacked(_END_OF_SEQUENCE, packet), may_fail=True)
            if self._head_frames:
                return self._head_frames[0]
        self._head = []
        for frame in self._decode(None):
            return frame
        raise IndexUnreliable("the first packets give no picture")

    def check_for_zeros(self, packet: Packet) -> None:
        """Call this for each packet that is decoded."""
        if self._find_zeros is not None and self._find_zeros(packet):
            raise IndexUnreliable("a picture holds a run of zeros")

    def packets(self, index: FrameIndex, run: Run, skip: int = 0) -> Iterator[tuple[int, Packet, int]]:
        """The run's (ordinal, packet, flags). If the index came from a sample table, headers are checked here."""
        first = run.first + skip
        if index.info.numbering == "table":
            if self._table_checker is None:
                self._table_checker = TableChecker(self.codec, self.extradata, self.reader)
            return self._table_checker.packets(index.packets, first, run)
        flags = index.packets.flags[first : run.last + 1].tolist()
        return zip(range(first, run.last + 1), self.reader.read(first, run.last), flags, strict=True)

    def _needed_packets(
        self, index: FrameIndex, run: Run, skip: int, wanted: Collection[int]
    ) -> Iterator[tuple[int, Packet, int]]:
        """Like ``packets``, less the pictures that nothing refers to, unless they are wanted."""
        if index.info.numbering == "table":
            checked = self.packets(index, run, skip)
            return (step for step in checked if not step[2] & NON_REFERENCE or step[0] in wanted)
        first = run.first + skip
        flags = enumerate(index.packets.flags[first : run.last + 1].tolist(), first)
        needed = {
            ordinal: value for ordinal, value in flags if not value & NON_REFERENCE or ordinal in wanted
        }
        return zip(needed, self.reader.pick(list(needed)), needed.values(), strict=True)

    def read_ahead(self, index: FrameIndex, runs: Sequence[Run]) -> None:
        """Read and check the first few of the runs that will be decoded next, if they are short.

        Each picture pushes Python out of the CPU's caches, so this is quicker now than between pictures.
        And damage that shows in the bytes is found before any run has been decoded in vain.
        """
        if not isinstance(self.reader, ThinReader):
            return  # A demuxer's seek would flush the decoder.
        if len(runs) == 1:
            return
        room = _BYTES_AHEAD
        for run in runs:
            if self._head and run.first == 0:
                continue  # It has begun.
            sizes = index.packets.size[run.first : run.last + 1]
            room -= int(sizes.sum()) + _PACKET_BYTES * len(sizes)
            if room < 0:
                return
            order_checker, batches = self._prepare(index, run, [])
            try:
                self._prepared[run] = order_checker, list(batches)
            except IndexUnreliable as error:
                raise RunFailed(str(error), run.first, run.last) from error

    def decode(self, index: FrameIndex, run: Run) -> Frames:
        """The run's frames in order. Packets that none of them depends on are skipped."""
        if run.first == 0:
            head = self._head
            replay = self._head_frames
        else:
            head = []
            replay = []
        self._head = []
        self._head_frames = []
        if head:
            # Its parser may have read later runs, and this one goes on in the middle of a GOP.
            self._table_checker = None
        else:
            self._start(run.first)
        prepared = self._prepared.pop(run, None)
        if prepared is None:
            prepared = self._prepare(index, run, head)
        order_checker, batches = prepared
        accept = order_checker.accept
        if replay:
            yield from accept(replay)
        for batch in batches:
            for ordinal, packet, _ in batch:
                ready = accept(self._decode(packet, may_fail=ordinal in order_checker.leading))
                if ready:
                    yield from ready
        if self._threads > 1 and self.codec == "h264":
            # Draining outputs every frame at once, so first make each thread finish its frame, by sending
            # packets that the decoder skips.
            with self._headers_only():
                idle = [frame for _ in range(self._threads) for frame in self._decode(packet)]
            yield from accept(idle)
        yield from accept(self._decode(None))
        order_checker.finish()

    def _prepare(self, index: FrameIndex, run: Run, head: list[Packet]) -> _Prepared:
        """The run's checker and its batches, each of which is read and checked when it is asked for."""
        wanted = {index.packet_of.item(frame): frame for frame in run.frames}
        order_checker = FrameOrderChecker(index, run.first, max(run.last + 1, len(head)), wanted)
        if head:
            order_checker.expect(one for one in range(len(head)) if not index.packets.flags[one] & HIDDEN)
        may_leave_out = run.last + 1 - run.first > len(wanted)
        references = None
        if may_leave_out:
            references = references_for(self.codec, self.extradata)

        def batches() -> Iterator[list[Step]]:
            packets = self._needed_packets(index, run, min(len(head), run.last + 1), wanted)
            for batch in Pruner(wanted, references, head).batches(packets):
                order_checker.expect([ordinal for ordinal, _, shows in batch if shows])
                if self._find_zeros is not None:
                    for _, packet, _ in batch:
                        self.check_for_zeros(packet)
                yield batch

        return order_checker, batches()

    def decode_by_checksum(self, index: FrameIndex, frames: deque[int], first: int, last: int) -> Frames:
        """Decode packets of a counted video, and yield and pop each of ``frames`` whose checksum matches."""
        from_start = first == 0 and not self._has_started
        if not from_start:
            self._start(first)
        self._has_started = True
        wanted: dict[int, list[int]] = {}
        for number in frames:
            wanted.setdefault(int(index.packet_of[number]), []).append(number)
        found: dict[int, av.VideoFrame] = {}

        def accept(decoded: list[av.VideoFrame], ordinal: int) -> Frames:
            for frame in decoded:
                numbers = wanted.get(tag_of(frame, ordinal), [])
                value = None
                if numbers:
                    value = checksum(frame)
                for number in numbers:
                    # Error concealment may use uninitialised memory, so a concealed frame's checksum can
                    # vary.
                    tags, expected = divmod(index.checksums.item(number), 1 << 32)
                    is_it = value == expected or (from_start and index.state[number] == CONCEALED)
                    if not is_it:
                        continue
                    exact: av.VideoFrame | None = frame
                    if not from_start:
                        exact = with_tags(frame, tags)
                    if exact is not None:
                        numbers.remove(number)
                        found[number] = exact
                        break
            while frames and frames[0] in found:
                yield frames[0], found.pop(frames.popleft())

        ordinal = first
        # Decode a little past the last wanted packet, so that delayed frames (such as packed B-frames) come
        # out as they did in the sequential decode.
        last = min(last + _PACKED_DELAY, len(index.packets) - 1)
        for ordinal, packet in enumerate(self.reader.read(first, last), first):
            if index.setup is not None or not packet.has_sidedata("encryption_info"):
                yield from accept(self._decode(packet, may_fail=True), ordinal)
            if not frames or len(found) > _LONGEST_HEAD:
                return
        yield from accept(self._decode(None, may_fail=True), ordinal)

    def unchecked_from(self, first: int) -> av.VideoCodecContext:
        """The decoder itself, ready for the packets from that random access point. Nothing checks its frames."""
        self._start(first)
        decoder: av.VideoCodecContext = self._decoder
        return decoder

    def close(self) -> None:
        self.reader.close()
        if self._demuxer is not None:
            self._demuxer.close()

    def _start(self, first: int) -> None:
        if first and not self._has_started and self.codec in _NEEDS_FIRST_PACKET:
            with self._headers_only():
                for packet in self.reader.read(0, 0):
                    self._decode(packet, may_fail=True)
        self._has_started = True
        self._reset()

    @contextmanager
    def _headers_only(self) -> Iterator[None]:
        """Within this block, the decoder reads packets' headers but decodes no picture."""
        self._decoder.skip_frame = "ALL"
        yield
        self._decoder.skip_frame = "DEFAULT"

    def _reset(self) -> None:
        self._decoder.flush_buffers()
        self._set_reorder_depth()

    def _set_reorder_depth(self) -> None:
        decoder = self._decoder
        # If the H.264 decoder has to guess the depth, it drops the frame that proves its guess too low.
        if self.codec == "h264" and decoder.reorder_depth < self._reorder_depth:
            decoder.reorder_depth = self._reorder_depth

    def _decode(self, packet: Packet | None, *, may_fail: bool = False) -> list[av.VideoFrame]:
        self._beat()
        try:
            frames: list[av.VideoFrame] = self._decoder.decode(packet)
        except av.FFmpegError as error:
            if may_fail and self._threads == 1:  # With threads, the error may be an earlier packet's.
                return []
            raise IndexUnreliable(f"a packet won't decode ({error.strerror})") from error
        return frames
