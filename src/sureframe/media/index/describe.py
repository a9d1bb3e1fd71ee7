"""Gathers what the container, the first frame and the timeline say into a VideoInfo."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np

from sureframe.errors import VideoError
from sureframe.info import Numbering, VideoInfo
from sureframe.media.bitstream.base import EDIT_LIST_DISCARD
from sureframe.media.container.demuxer import Demuxer, open_for_audio, ratio
from sureframe.media.container.formats import dolby_vision, joins, mp4, programs
from sureframe.media.container.packets import DEEPEST_REORDER, UNSET, Packets, rises
from sureframe.media.index import timestamps
from sureframe.media.picture.colour import FULL_RANGE, HLG, MATRICES, PQ, TRANSFERS
from sureframe.media.picture.cropping import Cropping
from sureframe.media.picture.geometry import displayed
from sureframe.sampling.timeline import Ints, Timeline

SPLICED = frozenset({"mpegts", "mpeg"})
"""Containers whose files may be concatenated, so that timestamps jump between the parts."""


def nominal_rate(demuxer: Demuxer) -> Fraction:
    rates = map(ratio, (demuxer.stream.guessed_rate, demuxer.decoder.framerate, demuxer.stream.average_rate))
    return next((rate for rate in rates if rate and rate <= 1000), Fraction(25))


def orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Degrees counter-clockwise, then whether to mirror. ``frame.rotation`` alone hides mirroring."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return 0, False
    a, b, _, c, d = np.frombuffer(bytes(data), np.int32)[:5].tolist()
    mirrored = a * d < b * c
    if mirrored:
        a = -a
    return round(math.degrees(math.atan2(-b, a)) / 90) % 4 * 90, mirrored


def describe(
    demuxer: Demuxer,
    first: av.VideoFrame,
    timeline: Timeline,
    packets: Packets,
    pts: Ints,
    packets_needed: Ints,
    numbering: Numbering,
) -> tuple[VideoInfo, Timeline, Cropping | None]:
    """The VideoInfo for no damage and one frame size, the timeline with its final duration, and any cropping.

    ``pts`` has the frames' timestamps. ``packets_needed`` is how many packets must be read to reach each frame.
    """
    stream = demuxer.stream
    decoder = demuxer.decoder
    demuxer.limits.allow_size(first.width, first.height)
    aspect = ratio(stream.sample_aspect_ratio) or ratio(decoder.sample_aspect_ratio) or Fraction(1)
    if not Fraction(1, 8) <= aspect <= 8:
        aspect = Fraction(1)
    rotation, mirrored = orientation(first)
    cropping = demuxer.cropping()
    if cropping and not cropping.applies_to(first):
        cropping = None
    shown = cropping or first
    height, width = displayed((shown.height, shown.width), float(aspect), rotation)
    if demuxer.format == "mov" and stream.duration:
        edited = mp4.edited_duration(demuxer.content, stream.index)
        timeline = _ended_by(timeline, edited or stream.duration * demuxer.time_base)
    header_rate = ratio(stream.average_rate)
    rate = timestamps.constant_rate(timeline, (header_rate, ratio(decoder.framerate)))
    if (
        rate is not None
        and timeline.time_of(len(timeline) - 1)
        < len(timeline) / rate
        > timeline.duration - Fraction(1, 2) / rate
    ):
        timeline = replace(timeline, duration=len(timeline) / rate)
    if stream.duration:
        header_duration = float(stream.duration * demuxer.time_base)
    else:
        header_duration = (demuxer.container.duration or 0) / av.time_base
    header_fps = None
    if header_rate:
        header_fps = float(header_rate)
    color_matrix = MATRICES.get(first.colorspace)
    if first.colorspace not in MATRICES and first.colorspace not in (2, 3):  # Unspecified, and reserved.
        color_matrix = "other"
    info = VideoInfo(
        num_frames=len(timeline),
        fps=float(rate or len(timeline) / timeline.duration),
        duration=float(timeline.duration),
        width=width,
        height=height,
        codec=demuxer.codec,
        profile=decoder.profile,
        pixel_format=first.format.name,
        container=demuxer.format,
        stream=stream.index,
        rotation=rotation,
        mirrored=mirrored,
        pixel_aspect=float(aspect),
        color_matrix=color_matrix,
        full_range=first.color_range == FULL_RANGE,
        hdr=first.color_trc in (PQ, HLG),
        variable_rate=rate is None,
        variable_size=False,
        longest_gop=int(packets_needed.max()),
        has_audio=_has_audio(demuxer, numbering),
        truncated=False,
        damaged_frames=0,
        numbering=numbering,
        header_num_frames=stream.frames or None,
        header_fps=header_fps,
        header_duration=header_duration or None,
        transfer=TRANSFERS.get(first.color_trc),
        bit_depth=max(component.bits for component in first.format.components),
        interlaced=first.interlaced_frame,
        start_time=float(_first_tick(demuxer, packets, pts) * demuxer.time_base),
        dolby_vision=dolby_vision.profile(demuxer),
    )
    return info, timeline, cropping


def _has_audio(demuxer: Demuxer, numbering: Numbering) -> bool:
    if demuxer.container.streams.audio:
        return True
    # Of joined recordings, which are always counted, FFmpeg has looked at only the first and the last.
    if demuxer.format not in SPLICED or numbering != "count":
        return False
    video_ids = joins.video_ids(demuxer.joins, demuxer.stream.id)
    for part in programs.parts(demuxer.content, demuxer.format, video_ids)[1:]:
        content = programs.content_of(demuxer.content, part)
        with suppress(VideoError), open_for_audio(content, demuxer.format) as container:
            if container.streams.audio:
                return True
    return False


def last_duration(demuxer: Demuxer, packets: Packets, durations: Ints, last_shown: int) -> int:
    """The ticks that the container gives the last frame, whose packet is ``last_shown``, or 0."""
    # An MP4's durations are steps in decode order, so only its last one is a frame's time on screen.
    if demuxer.format == "mov" and not packets.flags[-1] & EDIT_LIST_DISCARD:
        return int(durations[-1])
    return int(durations[last_shown])


def _first_tick(demuxer: Demuxer, packets: Packets, pts: Ints) -> int:
    """The first frame's time on the container's clock."""
    first = _earliest(pts)
    if demuxer.format == "avi":
        # An AVI stores no times. FFmpeg counts the packets, and adds a frame if the decoder may reorder them.
        return first - max(0, _earliest(packets.pts) - _earliest(packets.dts))
    if demuxer.format == "asf" and rises(packets.dts[:DEEPEST_REORDER]) and packets.dts[0] != UNSET:
        # An ASF stores decode times, and FFmpeg guesses the rest. A frame is shown when the decoder gives it out.
        return int(packets.dts[min(demuxer.decoder.reorder_depth, len(packets) - 1)])
    return first


def _earliest(ticks: Ints) -> int:
    return int(min(set(ticks[:DEEPEST_REORDER].tolist()) - {UNSET}, default=0))


def _ended_by(timeline: Timeline, end: Fraction) -> Timeline:
    """Cut the last frame short where the edit list ends. Edit lists are rounded, so less than a frame doesn't count."""
    if end >= timeline.duration:
        return timeline
    last = timeline.time_of(len(timeline) - 1)
    if last:
        usual = last / (len(timeline) - 1)
    else:
        usual = end
    if max(end, last) + usual >= timeline.duration:
        return timeline
    if end > last:
        return replace(timeline, duration=end)
    # That end is wrong too, so the last frame's own duration holds, unless it is unlike every other's.
    longest = int(np.diff(timeline.ticks).max(initial=0)) * timeline.time_base
    if timeline.duration - last <= longest:
        return timeline
    return replace(timeline, duration=last + usual)
