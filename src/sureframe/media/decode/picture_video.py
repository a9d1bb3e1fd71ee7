"""Videos that are made of whole pictures: a still, and a folder of frames. Only the wanted pictures are read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import av
import av.filter
import numpy as np

from sureframe.errors import Reason, VideoError
from sureframe.info import VideoInfo
from sureframe.media.bitstream.base import RANDOM_ACCESS, IndexUnreliable
from sureframe.media.container.demuxer import NoSuchStream, StreamLimits
from sureframe.media.container.packets import Packets
from sureframe.media.decode import byte_spans
from sureframe.media.decode.packet_decoder import Frames
from sureframe.media.decode.plan import Run
from sureframe.media.decode.video import Video
from sureframe.media.index.describe import orientation
from sureframe.media.index.frame_index import INTACT, LOST, FrameIndex
from sureframe.media.picture import stills
from sureframe.media.picture.colour import FULL_RANGE, HLG, MATRICES, PQ, TRANSFERS
from sureframe.media.picture.geometry import displayed
from sureframe.sampling.timeline import Timeline
from sureframe.storage.block_cache import BlockCache
from sureframe.storage.frame_folder import Table, read_table

_FOLDER = "frames"
"""A folder's ``info.container``."""
_PICTURES = "each frame is a picture by itself"
_STILL_FPS = Fraction(25)
"""FFmpeg gives a picture this rate."""
_LARGEST_STILL = 256 << 20
"""A larger file that starts as a picture is most likely a stream of them, so it is not read whole to find out."""
_PICTURES_AT_ONCE = 16


def open_video(content: BlockCache, limits: StreamLimits, index: FrameIndex | None, key: str) -> Video:
    """Open the source that has this key, whatever its kind. It is indexed, unless its ``index`` is given."""
    if index is None:
        video = _indexed(content, limits, may_be_folder=key.startswith("frames://"))
    elif index.count_reason == _PICTURES:
        video = PictureVideo(content, limits, index)
    else:
        video = Video(content, limits, index)
    info = video.index.info
    if info.num_frames == 1 and info.container.endswith("_pipe"):
        _require_images(limits, info.container.removesuffix("_pipe"))
    return video


def _indexed(content: BlockCache, limits: StreamLimits, *, may_be_folder: bool) -> Video:
    if may_be_folder:
        table = read_table(content.read_once, content.size)
        if table is not None:
            return _from_folder(content, limits, table)
    if content.plans_reads:
        byte_spans.fetch_header(content, is_indexed=False)
    head = content.read(0, stills.HEAD_BYTES)
    stills.refuse_tiles(head)
    format_name = stills.format_of(head)
    if format_name is not None and content.size <= _LARGEST_STILL:
        content.expect([(0, content.size)])
        data = content.read(0, content.size)
        if stills.is_one_picture(format_name, data):
            _require_images(limits, format_name)
            table = Table(_STILL_FPS, 1, [0], [0, content.size])
            return _with_first(
                content, limits, table, f"{format_name}_pipe", 0, _decoded(data, content, limits)
            )
    return Video(content, limits)


def _require_images(limits: StreamLimits, format_name: str) -> None:
    if not limits.images:
        message = f"{stills.STILL_IMAGE} ({format_name}), which is read only with images=True"
        raise VideoError(Reason.NOT_VIDEO, message)


class _Decoded(NamedTuple):
    frame: av.VideoFrame
    codec: str


def _decoded(data: bytes, content: BlockCache, limits: StreamLimits) -> _Decoded:
    """Raises VideoError if the picture is broken."""
    content.heartbeat.beat()
    format_name = stills.format_of(data)
    if format_name is not None:
        frame = stills.decode(format_name, data, limits.decoder_options, limits.allow_size)
        return _Decoded(frame, stills.codec_of(format_name))
    # The rarer formats have a container, or are left to FFmpeg to recognise.
    stills.refuse_tiles(data[: stills.HEAD_BYTES])
    inner = BlockCache(lambda at, count: data[at : at + count], len(data), content.heartbeat, remote=False)
    with closing(Video(inner, replace(limits, images=True, stream=None))) as video:
        video.audit()
        if video.index.damage:
            raise VideoError(Reason.DAMAGED, video.index.damage)
        [(_, frame)] = video.frames([Run(0, 0, (0,))])
        return _Decoded(frame, video.index.info.codec)


def _from_folder(content: BlockCache, limits: StreamLimits, table: Table) -> Video:
    """The first picture that decodes describes the video."""
    limits.allow_frames(table.num_frames)
    first_error = None
    for number, (start, end) in enumerate(itertools.pairwise(table.starts)):
        try:
            first = _decoded(content.read_once(start, end - start), content, limits)
        except VideoError as error:
            first_error = first_error or error
        else:
            return _with_first(content, limits, table, _FOLDER, number, first)
    assert first_error is not None
    raise VideoError(first_error.reason, f"no picture in the folder decodes: {first_error.message}")


def _with_first(
    content: BlockCache, limits: StreamLimits, table: Table, container: str, number: int, first: _Decoded
) -> Video:
    """``first`` is the table's picture of that number. Those before it are broken."""
    if limits.stream:
        raise NoSuchStream(f"stream={limits.stream} is not allowed: the video streams are [0]")
    count = table.num_frames
    frames = np.arange(count)
    position = np.zeros(count, np.int64)
    position[table.frames] = table.starts[:-1]
    size = np.zeros(count, np.int64)
    size[table.frames] = np.diff(table.starts)
    state = np.where((size > 0) & (frames >= table.frames[number]), INTACT, LOST)
    index = FrameIndex(
        _info(first, container, count, table.fps, int(np.count_nonzero(state))),
        Timeline(frames, 1 / table.fps, count / table.fps),
        (first.frame.height, first.frame.width),
        Packets(position, size, frames, frames, np.full(count, RANDOM_ACCESS)),
        packet_of=frames,
        entry_of=frames,
        state=state,
        checksums=frames[:0],
        audited=count == 1,
        count_reason=_PICTURES,
    )
    return PictureVideo(content, limits, index, {table.frames[number]: first.frame})


def _info(first: _Decoded, container: str, count: int, fps: Fraction, damaged: int) -> VideoInfo:
    frame = first.frame
    rotation, mirrored = orientation(frame)
    height, width = displayed((frame.height, frame.width), 1, rotation)
    return VideoInfo(
        num_frames=count,
        fps=float(fps),
        duration=float(count / fps),
        width=width,
        height=height,
        codec=first.codec,
        profile=None,
        pixel_format=frame.format.name,
        container=container,
        stream=0,
        rotation=rotation,
        mirrored=mirrored,
        pixel_aspect=1.0,  # Viewers of pictures pass over a stated density.
        color_matrix=MATRICES.get(frame.colorspace),
        full_range=frame.color_range == FULL_RANGE,
        hdr=frame.color_trc in (PQ, HLG),
        variable_rate=False,
        variable_size=False,
        longest_gop=1,
        has_audio=False,
        truncated=False,
        damaged_frames=damaged,
        numbering="count",
        header_num_frames=None,
        header_fps=None,
        header_duration=None,
        transfer=TRANSFERS.get(frame.color_trc),
        bit_depth=max(component.bits for component in frame.format.components),
    )


class _Broken(IndexUnreliable):
    """A picture that the index took for intact doesn't decode."""

    def __init__(self, frames: Sequence[int]) -> None:
        super().__init__("a picture is broken")
        self.frames = frames
        """That frame, and any others that the read wants."""


class PictureVideo(Video):
    """Each packet is one picture's file. ``decoded`` has the frames that are left from indexing."""

    def __init__(
        self,
        content: BlockCache,
        limits: StreamLimits,
        index: FrameIndex,
        decoded: dict[int, av.VideoFrame] | None = None,
    ) -> None:
        super().__init__(content, limits, index)
        self._decoded = decoded or {}
        self._expected: list[int] = []

    def expect(self, runs: Sequence[Run]) -> None:
        self._expected = [number for run in runs for number in run.frames]

    def frames(self, runs: Sequence[Run]) -> Frames:
        for number, frame in self._pictures([number for run in runs for number in run.frames]):
            if frame is None:
                raise _Broken([number, *self._expected])
            yield number, _turned_like_first(frame, self.index.info)

    def left_from_indexing(self) -> tuple[bytes | None, None]:
        return b"", None

    def reindex(self, error: IndexUnreliable) -> None:
        """Check the wanted pictures, and those that would stand in for them. On a second find, check them all."""
        index = self.index
        has_broken = ((index.state == LOST) & (index.packets.size > 0)).any()
        if has_broken or not isinstance(error, _Broken):
            self.index = replace(index, audited=False)
            self.audit()
            return
        is_intact = {number: frame is not None for number, frame in self._pictures(sorted(set(error.frames)))}
        for broken in [number for number in is_intact if not is_intact[number]]:
            for side in (range(broken - 1, -1, -1), range(broken + 1, len(index.state))):
                for number in side:
                    if number not in is_intact:
                        [(_, frame)] = self._pictures([number])
                        is_intact[number] = frame is not None
                    if is_intact[number]:
                        break
        self._mark_lost(number for number in is_intact if not is_intact[number])

    def audit(self) -> None:
        index = self.index
        if index.audited:
            return
        lost = []
        sizes = set()
        for number, frame in self._pictures(np.flatnonzero(index.state == INTACT).tolist()):
            if frame is None:
                lost.append(number)
            else:
                sizes.add((frame.height, frame.width))
        self.index = replace(index, audited=True, info=replace(index.info, variable_size=len(sizes) > 1))
        self._mark_lost(lost)

    def close(self) -> None:
        self._decoded = {}

    def _mark_lost(self, frames: Iterable[int]) -> None:
        state = self.index.state.copy()
        state[list(frames)] = LOST
        if state.all():
            raise VideoError(Reason.DAMAGED, "no picture decodes")
        info = replace(self.index.info, damaged_frames=int(np.count_nonzero(state)))
        self.index = replace(self.index, state=state, info=info)

    def _pictures(self, numbers: Sequence[int]) -> Iterator[tuple[int, av.VideoFrame | None]]:
        """Each frame with its number, or None for one that is missing or broken."""
        packets = self.index.packets
        decoded = self._decoded
        at_once = _PICTURES_AT_ONCE if self.content.plans_reads else 1
        for start in range(0, len(numbers), at_once):
            some = numbers[start : start + at_once]
            unread = [number for number in some if number not in decoded and packets.size[number]]
            ranges = [(packets.position.item(number), packets.size.item(number)) for number in unread]
            files = dict(zip(unread, self.content.read_each(ranges), strict=True))
            for number in some:
                frame = decoded.get(number)
                if number in files:
                    with suppress(VideoError):
                        frame = _decoded(files[number], self.content, self._limits).frame
                yield number, frame


def _turned_like_first(frame: av.VideoFrame, info: VideoInfo) -> av.VideoFrame:
    """All of a video's frames are turned as its first is, so one with another tag is turned to make up for that."""
    rotation, mirrored = orientation(frame)
    if (rotation, mirrored) == (info.rotation, info.mirrored):
        return frame
    steps = [("transpose", "cclock")] * (rotation // 90)
    if mirrored != info.mirrored:
        steps.append(("hflip", ""))
    steps += [("transpose", "clock")] * (info.rotation // 90)
    graph = av.filter.Graph()
    graph.threads = 1
    settings = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000"
    source = graph.add("buffer", f"{settings}:colorspace={frame.colorspace}:range={frame.color_range}")
    graph.link_nodes(source, *(graph.add(*step) for step in steps), graph.add("buffersink")).configure()
    graph.push(frame)
    turned = graph.pull()
    assert isinstance(turned, av.VideoFrame)
    return turned
