"""One audio track of a container that FFmpeg has opened."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import av
from av.stream import Discard, Disposition

from sureframe.media.container.demuxer import open_for_audio
from sureframe.media.container.formats import programs
from sureframe.media.decode.video import Video
from sureframe.media.index.describe import SPLICED

_MOST_ERRORS_IN_A_ROW = 64


def tracks_in(container: Any, ids: tuple[int, ...] = ()) -> list[Any]:
    """``ids`` are the streams of the video's own program, if the file may hold others."""
    return [track for track in container.streams.audio if not ids or track.id in ids]


def choose_track(container: Any, ids: tuple[int, ...] = (), number: int | None = None) -> Any:
    """The track with that number, or else the default one, or else the first. None unless it can be decoded."""
    tracks = tracks_in(container, ids)
    if number is not None:
        tracks = tracks[number : number + 1]
    decodable = [track for track in tracks if track.codec_context is not None]
    flagged = [track for track in decodable if track.disposition & Disposition.default]
    return next(iter(flagged or decodable), None)


class Track:
    """The audio of one part of a file. ``stream`` is None if there is none to decode. The caller must close it."""

    def __init__(self, video: Video, part: programs.Part, number: int | None) -> None:
        self.format = video.index.info.container
        self.part = part
        self._content = video.content
        known_format = self.format if self.format in SPLICED else None
        self.container: Any = open_for_audio(programs.content_of(video.content, part), known_format)
        self.stream = choose_track(self.container, part.ids, number)
        self.channels = 0
        """How many the first decoded frame had. Headers may be wrong, as for HE-AAC."""
        self.demux_errors = 0
        if self.stream is not None:
            self.stream.codec_context.thread_count = 1

    def packets(self) -> Iterator[Any]:
        """The track's packets from the current position on, skipping data that the demuxer rejects."""
        if self.format in ("mov", "matroska", "mpegts"):
            for other in self.container.streams:
                if other is not self.stream:
                    other.discard = Discard.all
        failures = 0
        while failures < _MOST_ERRORS_IN_A_ROW:
            try:
                for packet in self.container.demux(self.stream):
                    if packet.size:
                        failures = 0
                        self._content.heartbeat.beat()
                        yield packet
                break
            except IndexError:  # PyAV can't flush a stream that appeared after the file was opened.
                break
            except av.FFmpegError:
                self.demux_errors += 1
                failures += 1
        self._content.check()

    def position_of(self, packet: Any) -> int:
        """The packet's offset in the whole file, or -1."""
        if packet.pos is None:
            return -1
        return self.part.start + int(packet.pos)

    def decode(self, packet: Any) -> list[av.AudioFrame] | None:
        """The packet's frames, or None if it is damaged. For no packet, those that the decoder still holds."""
        # In a broadcast stream, the flag also marks the whole packet before a join.
        if packet is not None and packet.is_corrupt and self.format not in SPLICED:
            return None
        try:
            frames: list[av.AudioFrame] = self.stream.codec_context.decode(packet)
        except av.FFmpegError:
            return None
        if not all(frame.sample_rate > 0 for frame in frames):
            return None
        if frames and not self.channels:
            self.channels = frames[0].layout.nb_channels
        return frames

    def seek(self, timestamp: int, stream: Any) -> bool:
        stream.discard = Discard.default
        try:
            self.container.seek(timestamp, stream=stream)
        except (av.FFmpegError, OverflowError):
            return False
        return True

    def seek_to_byte(self, position: int) -> bool:
        try:
            self.container.seek(max(0, position - self.part.start), unsupported_byte_offset=True)
        except av.FFmpegError:
            return False
        return True

    def close(self) -> None:
        self.container.close()
