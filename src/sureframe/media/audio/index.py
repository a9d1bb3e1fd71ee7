"""The audio index: every packet of the track, and where its audio belongs. A long track's is cached."""

from __future__ import annotations

import json
import weakref
from contextlib import closing
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cached_property

import numpy as np

from sureframe.errors import VideoError
from sureframe.media.audio.packets import AudioPackets, joined, list_packets
from sureframe.media.audio.placement import Stretch, place
from sureframe.media.audio.track import Track, tracks_in
from sureframe.media.container.demuxer import open_for_audio, ratio
from sureframe.media.container.formats import joins, programs
from sureframe.media.container.formats.programs import Part
from sureframe.media.decode.picture_video import PictureVideo
from sureframe.media.decode.video import Video
from sureframe.media.index.describe import SPLICED
from sureframe.media.index.frame_index import FrameIndex
from sureframe.sampling.timeline import Ints

FORMAT_VERSION = 2
"""Raise it when the stored form or the rules of placement change: other entries are then rebuilt."""
_FEWEST_CACHED = 1000
"""Fewer packets are listed again in about the time that it takes to load them."""


@dataclass(frozen=True, eq=False)
class AudioIndex:
    packets: AudioPackets
    parts: list[Part]
    part_starts: list[int]
    """The first packet of each part."""
    runs: list[Stretch]
    is_counted: bool
    """Every packet was decoded, so no length is taken on trust."""
    video_time_base: Fraction
    track: int | None
    """The number that it was asked for by."""
    track_count: int
    """How many audio tracks there are to choose from."""
    channels: int
    """Those of its first sound, or 0 if nothing decodes."""

    @cached_property
    def samples_before(self) -> Ints:
        """For each packet, and for the end, the samples in all packets before."""
        return np.append(0, np.cumsum(self.packets.samples))


_of_open_videos: weakref.WeakKeyDictionary[Video, tuple[FrameIndex, AudioIndex]] = weakref.WeakKeyDictionary()


def index_of(video: Video, number: int | None) -> AudioIndex:
    frame_index, index = _of_open_videos.get(video, (None, None))
    if index is None or frame_index is not video.index or index.track != number:
        index = _load(video, number) or build(video, number, decodes_all=False)
        _of_open_videos[video] = video.index, index
    return index


def build(video: Video, number: int | None, *, decodes_all: bool) -> AudioIndex:
    """Index the audio afresh, and remember the result."""
    parts = _parts(video)
    tables = []
    video_time_base = Fraction(1, 90_000)
    track_count = 0
    channels = 0
    for part in parts:
        try:
            track = Track(video, part, number)
        except VideoError:
            if len(parts) == 1:
                raise
            tables.append(joined([]))
            continue
        with closing(track):
            if track.format not in SPLICED and video.index.info.stream < len(track.container.streams):
                stated = track.container.streams[video.index.info.stream].time_base
                video_time_base = ratio(stated) or video_time_base
            if track.stream is None:
                tables.append(joined([]))
            else:
                tables.append(list_packets(track, video.content, decodes_all=decodes_all))
            track_count = max(track_count, len(tracks_in(track.container, part.ids)))
            channels = channels or track.channels
    packets = joined(tables)
    part_starts = np.cumsum([0, *map(len, tables[:-1])]).tolist()
    runs = place(packets, part_starts, video.index, video_time_base)
    index = AudioIndex(
        packets, parts, part_starts, runs, decodes_all, video_time_base, number, track_count, channels
    )
    _of_open_videos[video] = video.index, index
    if video.audio_entry is not None and (decodes_all or len(packets) > _FEWEST_CACHED):
        video.audio_entry.store(number, _serialise(index, video.index))
    return index


def _parts(video: Video) -> list[Part]:
    if isinstance(video, PictureVideo):
        return []
    info = video.index.info
    video_id = 0
    if info.container in SPLICED:
        video.content.expect([(0, video.content.size)])
    if info.container == "mpegts":
        with open_for_audio(video.content, info.container) as container:
            video_id = next((one.id for one in container.streams if one.index == info.stream), 0)
    return programs.parts(video.content, info.container, joins.video_ids(video.index.joins, video_id))


def _validity(frame_index: FrameIndex) -> list[object]:
    """Audio is placed by the frames, which a surer method may number otherwise."""
    info = frame_index.info
    return [FORMAT_VERSION, info.numbering, info.num_frames, info.start_time, info.duration]


def _serialise(index: AudioIndex, frame_index: FrameIndex) -> bytes:
    header = {
        "validity": _validity(frame_index),
        "parts": index.parts,
        "part_starts": index.part_starts,
        "runs": index.runs,
        "is_counted": index.is_counted,
        "video_time_base": str(index.video_time_base),
        "track_count": index.track_count,
        "channels": index.channels,
    }
    # Differences are small and repeat, so they compress well. They wrap, and so does the sum that undoes them.
    steps = np.diff(np.stack(index.packets.columns), prepend=0)
    return json.dumps(header).encode() + b"\n" + steps.astype("<i8").tobytes()


def _load(video: Video, number: int | None) -> AudioIndex | None:
    data = None
    if video.audio_entry is not None:
        data = video.audio_entry.load(number)
    if data is None:
        return None
    body = data.index(b"\n") + 1
    header = json.loads(data[:body])
    if header["validity"] != _validity(video.index):
        return None
    steps = np.frombuffer(data, "<i8", offset=body).reshape(len(fields(AudioPackets)), -1)
    return AudioIndex(
        AudioPackets(*np.cumsum(steps, axis=1)),
        [Part(start, end, tuple(ids)) for start, end, ids in header["parts"]],
        header["part_starts"],
        [Stretch(*run) for run in header["runs"]],
        header["is_counted"],
        Fraction(header["video_time_base"]),
        number,
        header["track_count"],
        header["channels"],
    )
