"""One decoder working forward through runs of packets, checking every frame that comes out."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import av

from sureframe.bitstream import header_parser_for, references_for
from sureframe.bitstream.base import EDIT_LIST_DISCARD, HIDDEN, RANDOM_ACCESS, HeaderParser, IndexUnreliable
from sureframe.container.demuxer import Demuxer, repacked, tag_of
from sureframe.container.packet_reader import PacketReader
from sureframe.container.packets import DEEPEST_REORDER, Packet
from sureframe.container.sample_table import agrees
from sureframe.decode.frame_order import FrameOrderChecker
from sureframe.decode.plan import Run
from sureframe.decode.pruning import Pruner
from sureframe.index.frame_index import CONCEALED, FrameIndex
from sureframe.picture.convert import checksum

Frames = Iterator[tuple[int, av.VideoFrame]]

_LOOK_AHEAD = 2
_LONGEST_HEAD = 64
_PACKED_DELAY = 4
# These decoders learn from the first packet which encoder's bugs to work around.
_PRIMED = frozenset({"h264", "mpeg4"})
# H.264's end of sequence, after a start code or a four-byte length. FFmpeg answers it with a frame that it
# was holding back, and keeps its references, as it would not if drained.
_HURRY = b"\0\0\0\1\x0a"


class PacketDecoder:
    """Runs must rise: a decoder that has seen later parameter sets can't be trusted with earlier packets.

    Methods raise IndexUnreliable when anything differs from what the index says.
    """

    def __init__(self, demuxer: Demuxer, reader: PacketReader, reorder_depth: int, threads: int = 1) -> None:
        self.demuxer, self.reader = demuxer, reader
        self._reorder_depth = reorder_depth
        self._threads = max(1, min(threads, DEEPEST_REORDER - reorder_depth))
        if self._threads > 1:
            demuxer.decoder.thread_type, demuxer.decoder.thread_count = "FRAME", self._threads
            # H.264 loses a frame's mark of damage if its turn comes while a thread is still decoding it.
            # Holding back one more frame for each thread rules that out.
            self._reorder_depth += self._threads
            self._deepen()
        # The packets that ``peek`` fed, and the frames that the last of them gave.
        self._head: list[Packet] = []
        self._head_frames: list[av.VideoFrame] = []
        self._primed = False

    def peek(self, packets: int) -> av.VideoFrame:
        """The first picture of a stream of that many packets. A first run from the start carries on from here."""
        self._reset()
        self._primed = True
        for packet in self.reader.read(0, min(packets, _LONGEST_HEAD) - 1):
            self._head.append(packet)
            self._head_frames = self._decode(packet)
            if not self._head_frames and len(self._head) == 1 and self.demuxer.codec == "h264":
                self._head_frames = self._decode(repacked(_HURRY, packet), may_fail=True)
            if self._head_frames:
                return self._head_frames[0]
        self._head = []
        for frame in self._decode(None):
            return frame
        raise IndexUnreliable("the first packets give no picture")

    def packets(self, index: FrameIndex, run: Run, skip: int = 0) -> Iterator[tuple[int, Packet, int]]:
        """Each packet's ordinal, itself and its flags. Those that only a table vouches for are inspected now."""
        first = run.first + skip
        if index.info.numbering == "table":
            return self._inspected(index, first, run)
        flags = index.packets.flags[first : run.last + 1].tolist()
        return zip(range(first, run.last + 1), self.reader.read(first, run.last), flags, strict=True)

    def _inspected(self, index: FrameIndex, first: int, run: Run) -> Iterator[tuple[int, Packet, int]]:
        flags = index.packets.flags
        parser = header_parser_for(self.demuxer.codec, self.demuxer.extradata) or HeaderParser(b"")
        # B-frames that follow the run would show that its last picture is not where the table says.
        last, orders = min(run.last + _LOOK_AHEAD, len(flags) - 1), []
        for ordinal, packet in enumerate(self.reader.read(first, last), first):
            found, order = parser.read(bytes(packet))
            orders.append(order)
            if found & HIDDEN or (ordinal == run.first and not found & RANDOM_ACCESS):
                raise IndexUnreliable("the sample table disagrees with the headers")
            if parser.setup_changed or len(parser.sizes) > 1:
                raise IndexUnreliable("the stream's set-up changes midway")
            recent = orders[-_LOOK_AHEAD - 1 :]
            pts = index.packets.pts[ordinal + 1 - len(recent) : ordinal + 1].tolist()
            if any(
                (pts[-1] > stamp) != (order > other) for stamp, other in zip(pts, recent[:-1], strict=False)
            ):
                raise IndexUnreliable("timestamps are not in display order")
            if ordinal <= run.last:
                yield ordinal, packet, found | int(flags[ordinal]) & EDIT_LIST_DISCARD
        if not agrees(index.packets.pts[first : last + 1], orders):
            raise IndexUnreliable("timestamps are not in display order")

    def decode(self, index: FrameIndex, run: Run) -> Frames:
        """The run's frames in order, leaving out what none of them depends on."""
        wanted = dict(zip(index.packet_of[list(run.frames)].tolist(), run.frames, strict=True))
        head, replay = (self._head, self._head_frames) if run.first == 0 else ([], [])
        self._head, self._head_frames = [], []
        if not head:
            self._start(run.first)
        order_checker = FrameOrderChecker(index, run.first, max(run.last + 1, len(head)), wanted)
        for ordinal in range(len(head)):
            if not index.packets.flags[ordinal] & HIDDEN:
                order_checker.expect(ordinal)
        yield from order_checker.accept(replay)
        may_leave_out = run.last + 1 - run.first > len(wanted)
        references = references_for(self.demuxer.codec, self.demuxer.extradata) if may_leave_out else None
        packets = self.packets(index, run, min(len(head), run.last + 1))
        for batch in Pruner(wanted, references, head).batches(packets):
            for ordinal, packet, shows in batch:
                is_leading = shows and not order_checker.expect(ordinal)
                if frames := self._decode(packet, may_fail=is_leading):
                    yield from order_checker.accept(frames)
        if self._threads > 1 and self.demuxer.codec == "h264":
            # Draining gives out every frame at once, so each thread must first have finished its own.
            with self._skipping():
                idle = [frame for _ in range(self._threads) for frame in self._decode(packet)]
            yield from order_checker.accept(idle)
        yield from order_checker.accept(self._decode(None))
        order_checker.finish()

    def recognise(self, index: FrameIndex, frames: deque[int], first: int, last: int) -> Frames:
        """Of a counted video: take from ``frames`` each whose pixels equal those of the sequential decode."""
        from_start = first == 0 and not self._primed
        if not from_start:
            self._start(first)
        self._primed = True
        wanted: dict[int, list[int]] = {}
        for number in frames:
            wanted.setdefault(int(index.packet_of[number]), []).append(number)
        found: dict[int, av.VideoFrame] = {}

        def accept(decoded: list[av.VideoFrame], ordinal: int) -> Frames:
            for frame in decoded:
                numbers = wanted.get(tag_of(frame, ordinal), [])
                value = checksum(frame) if numbers else None
                for number in numbers:
                    # Concealment may draw on memory that the decoder never wrote.
                    if value == index.checksums[number] or (from_start and index.state[number] == CONCEALED):
                        numbers.remove(number)
                        found[number] = frame
                        break
            while frames and frames[0] in found:
                yield frames[0], found.pop(frames.popleft())

        ordinal = first
        # Going a little past the last wanted packet gives frames that come out late as the count saw them.
        last = min(last + _PACKED_DELAY, len(index.packets) - 1)
        for ordinal, packet in enumerate(self.reader.read(first, last), first):
            yield from accept(self._decode(packet, may_fail=True), ordinal)
            if not frames or len(found) > _LONGEST_HEAD:
                return
        yield from accept(self._decode(None, may_fail=True), ordinal)

    def close(self) -> None:
        self.reader.close()

    def _start(self, first: int) -> None:
        if first and not self._primed and self.demuxer.codec in _PRIMED:
            with self._skipping():
                for packet in self.reader.read(0, 0):
                    self._decode(packet, may_fail=True)
        self._primed = True
        self._reset()

    @contextmanager
    def _skipping(self) -> Iterator[None]:
        """The decoder reads the packets' headers, and makes no picture of them."""
        self.demuxer.decoder.skip_frame = "ALL"
        yield
        self.demuxer.decoder.skip_frame = "DEFAULT"

    def _reset(self) -> None:
        self.demuxer.decoder.flush_buffers()
        self._deepen()

    def _deepen(self) -> None:
        decoder = self.demuxer.decoder
        # Left to guess the depth, the H.264 decoder drops the frame that proves its guess too low.
        if self.demuxer.codec == "h264" and decoder.reorder_depth < self._reorder_depth:
            decoder.reorder_depth = self._reorder_depth

    def _decode(self, packet: Packet | None, *, may_fail: bool = False) -> list[av.VideoFrame]:
        self.demuxer.content.heartbeat.beat()
        try:
            return self.demuxer.decoder.decode(packet)
        except av.FFmpegError as error:
            if may_fail and self._threads == 1:  # With threads, the error may be an earlier packet's.
                return []
            raise IndexUnreliable(f"a packet won't decode ({error.strerror})") from error
