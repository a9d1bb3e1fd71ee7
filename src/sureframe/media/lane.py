"""One decoder working forward through runs of packets, checking every frame that comes out."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import av

from sureframe.media.feed import Feed
from sureframe.media.index import CONCEALED, FrameIndex, Packet
from sureframe.media.picture import checksum
from sureframe.media.plan import Run
from sureframe.media.syntax import inspector_for
from sureframe.media.syntax.base import CUT, DISPOSABLE, ENTRY, HIDDEN, Doubt, Inspector
from sureframe.media.table import agrees
from sureframe.media.track import Track, tag_of

Frames = Iterator[tuple[int, av.VideoFrame]]

_LOOK_AHEAD = 2
_LONGEST_HEAD = 64
_PACKED_DELAY = 4
# These decoders learn from the first packet which encoder's bugs to work around.
_PRIMED = frozenset({"h264", "mpeg4"})


class Lane:
    """Runs must rise: a decoder that has seen later parameter sets can't be trusted with earlier packets.

    Methods raise Doubt when anything differs from what the index says.
    """

    def __init__(self, track: Track, feed: Feed, reorder_depth: int) -> None:
        self.track, self.feed = track, feed
        self._reorder_depth = reorder_depth
        self._head: list[av.VideoFrame] = []
        self._head_packets = 0
        self._primed = False

    def peek(self, packets: int) -> av.VideoFrame:
        """The first picture of a stream of that many packets. A first run from the start carries on from here."""
        self._reset()
        self._primed = True
        for _, packet in self.feed.read(0, min(packets, _LONGEST_HEAD) - 1):
            self._head_packets += 1
            self._head = self._decode(packet)
            if self._head:
                return self._head[0]
        self._head_packets = 0
        for frame in self._decode(None):
            return frame
        raise Doubt("the first packets give no picture")

    def packets(self, index: FrameIndex, run: Run, skip: int = 0) -> Iterator[tuple[int, Packet, int]]:
        """Each packet's ordinal, itself and its flags. Those that only a table vouches for are inspected now."""
        flags = index.packets.flags
        if index.info.numbering != "table":
            for ordinal, packet in self.feed.read(run.first + skip, run.last):
                yield ordinal, packet, int(flags[ordinal])
            return
        inspector = inspector_for(self.track.codec, self.track.extradata) or Inspector(b"")
        # B-frames that follow the run would show that its last picture is not where the table says.
        last, orders = min(run.last + _LOOK_AHEAD, len(flags) - 1), []
        for ordinal, packet in self.feed.read(run.first + skip, last):
            found, order = inspector.read(bytes(packet))
            orders.append(order)
            if found & HIDDEN or (ordinal == run.first and not found & ENTRY):
                raise Doubt("the sample table disagrees with the headers")
            if inspector.setup_changed or len(inspector.sizes) > 1:
                raise Doubt("the stream's set-up changes midway")
            recent = orders[-_LOOK_AHEAD - 1 :]
            pts = index.packets.pts[ordinal + 1 - len(recent) : ordinal + 1].tolist()
            if any(
                (pts[-1] > stamp) != (order > other) for stamp, other in zip(pts, recent[:-1], strict=False)
            ):
                raise Doubt("timestamps are not in display order")
            if ordinal <= run.last:
                yield ordinal, packet, found | int(flags[ordinal]) & CUT
        if not agrees(index.packets.pts[run.first + skip : last + 1], orders):
            raise Doubt("timestamps are not in display order")

    def decode(self, index: FrameIndex, run: Run) -> Frames:
        """The run's frames in order, leaving out the packets that none of them depends on."""
        pts = index.packets.pts
        wanted = dict(zip(index.packet_of[list(run.frames)].tolist(), run.frames, strict=True))
        fed, replay = (self._head_packets, self._head) if run.first == 0 else (0, [])
        self._head_packets, self._head = 0, []
        if not fed:
            self._start(run.first)
        # Pictures shown before the entry refer to what was not decoded. They may fail, and nothing needs them.
        shown_from = latest = int(pts[run.first])
        due = {n for n in range(fed) if not index.packets.flags[n] & HIDDEN and pts[n] >= shown_from}
        held: deque[tuple[int, av.VideoFrame]] = deque()

        def accept(frames: list[av.VideoFrame]) -> Frames:
            nonlocal latest
            for frame in frames:
                tag = frame.pts
                if tag is not None and run.first < tag < len(pts) and pts[tag] < shown_from:
                    continue
                if tag is None or tag not in due or pts[tag] < latest or frame.is_corrupt:
                    raise Doubt("a frame came out damaged or out of turn")
                due.remove(tag)
                latest = int(pts[tag])
                if tag in wanted:
                    held.append((tag, frame))
            # A B-frame comes out before a frame that it refers to, and so before that one is known to be sound.
            while held and held[0][0] < min(due, default=len(pts)):
                tag, frame = held.popleft()
                yield wanted.pop(tag), frame

        yield from accept(replay)
        for ordinal, packet, flags in self.packets(index, run, min(fed, run.last + 1)):
            if flags & DISPOSABLE and ordinal not in wanted:
                continue
            leading = not flags & HIDDEN and pts[ordinal] < shown_from
            if not leading and not flags & HIDDEN:
                due.add(ordinal)
            yield from accept(self._decode(packet, may_fail=leading))
        yield from accept(self._decode(None))
        if wanted or due:
            raise Doubt("a packet gave no frame")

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
        for ordinal, packet in self.feed.read(first, min(last + _PACKED_DELAY, len(index.packets) - 1)):
            yield from accept(self._decode(packet, may_fail=True), ordinal)
            if not frames or len(found) > _LONGEST_HEAD:
                return
        yield from accept(self._decode(None, may_fail=True), ordinal)

    def close(self) -> None:
        self.feed.close()

    def _start(self, first: int) -> None:
        decoder = self.track.decoder
        if first and not self._primed and self.track.codec in _PRIMED:
            decoder.skip_frame = "ALL"
            for _, packet in self.feed.read(0, 0):
                self._decode(packet, may_fail=True)
            decoder.skip_frame = "DEFAULT"
        self._primed = True
        self._reset()

    def _reset(self) -> None:
        decoder = self.track.decoder
        decoder.flush_buffers()
        # Left to guess the depth, the H.264 decoder drops the frame that proves its guess too low.
        if self.track.codec == "h264" and decoder.reorder_depth < self._reorder_depth:
            decoder.reorder_depth = self._reorder_depth

    def _decode(self, packet: Packet | None, *, may_fail: bool = False) -> list[av.VideoFrame]:
        self.track.content.pulse.beat()
        try:
            return self.track.decoder.decode(packet)
        except av.FFmpegError as error:
            if may_fail:
                return []
            raise Doubt(f"a packet won't decode ({error.strerror})") from error
