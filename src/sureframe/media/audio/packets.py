"""Lists a track's packets, with the samples that a sequential decode gives for each.

Timestamps are rounded, and often wobble, so only a count of samples says exactly where a packet's audio belongs.
Most codecs state a packet's length in its first bytes, so few packets need decoding.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import Any, Final

import numpy as np

from sureframe.errors import Reason, VideoError
from sureframe.media.audio.track import Track
from sureframe.media.container.column import Column
from sureframe.media.container.formats import mp4
from sureframe.media.container.packets import UNSET, rises
from sureframe.sampling.timeline import Ints
from sureframe.storage.block_cache import BlockCache

MOST_PACKETS: Final = 20_000_000
"""AAC at 48 kHz has this many in 118 hours."""

# A packet's flags.
SUSPECT: Final = 1
"""It is damaged, or follows data that the demuxer rejected."""
NEW_SETUP: Final = 2
"""It changes the decoder's set-up, so a seek must not skip it."""
DRAIN: Final = 4
"""It is no packet, but stands for what the decoder holds at the end."""

SHORTEST_LOSS: Final = 0.015
"""In seconds. Beside damage, or in a broadcast stream, such a step in the timestamps is a packet that was lost."""

_DECODED_AT_START = 16
_LONGEST_SEARCH = 8 << 20
_LATEST = 1 << 62
"""A time in nanoseconds that 64 bits still hold."""
_MOST_KEYS = 1024
_FIXED_LENGTH = frozenset({"aac", "ac3", "eac3", "mp2", "mp3"})


def _mpeg_key(data: memoryview) -> Hashable:
    return data[0], data[1], data[2] & 0x0C


def _opus_key(data: memoryview) -> Hashable:
    states_count = data[0] & 3 == 3
    if states_count:
        return data[0], data[1]
    return data[0], 0


def _aac_key(data: memoryview) -> Hashable:
    is_adts = data[0] == 0xFF and data[1] >> 4 == 15
    if is_adts:
        return data[2], data[6] & 3
    return any(data[:4])


_LENGTH_KEYS: dict[str, Callable[[memoryview], Hashable]] = {
    "aac": _aac_key,
    "ac3": lambda data: (data[0], data[1], data[4] >> 6),
    "eac3": lambda data: (data[0], data[1], data[4] >> 4, len(data)),
    "mp2": _mpeg_key,
    "mp3": _mpeg_key,
    "opus": _opus_key,
}
"""For each codec, the bits of a packet that decide how many samples it holds, and their rate."""


@dataclass(frozen=True, eq=False)
class AudioPackets:
    """One row for each packet, in the file's order."""

    position: Ints
    size: Ints
    pts: Ints
    """In the stream's own time base. With the position and the size, it identifies a packet after a seek."""
    nanoseconds: Ints
    """The time that the container gives the packet's first sample, or UNSET."""
    samples: Ints
    rate: Ints
    flags: Ints

    def __len__(self) -> int:
        return len(self.size)

    @property
    def columns(self) -> list[Ints]:
        return [getattr(self, field.name) for field in fields(self)]


def joined(tables: list[AudioPackets]) -> AudioPackets:
    none = np.zeros(0, np.int64)
    columns = ([getattr(table, field.name) for table in tables] for field in fields(AudioPackets))
    return AudioPackets(*(np.concatenate([none, *parts]) for parts in columns))


def list_packets(track: Track, content: BlockCache, *, decodes_all: bool) -> AudioPackets:
    """Read a newly opened track. ``decodes_all`` is the slow and sure way."""
    log = _PacketLog(track, decodes_all=decodes_all)
    packets = track.packets()
    for packet in itertools.islice(packets, _DECODED_AT_START):
        log.add(packet)
    if not decodes_all and _has_sample_table(track, content):
        # Packets that an edit list hides come first, and tell nothing of the others' length.
        while not log.knows_a_length and log.add(next(packets, None)):
            pass
        table = _from_sample_table(track, log.table(), content.size)
        if table is not None:
            return table
    content.expect([(track.part.start, track.part.end)])
    for packet in packets:
        log.add(packet)
    log.drain()
    table = log.table()
    if track.format == "mpegts":
        _mark_skipped_data(table, content, track.stream.id)
    return table


def _mark_skipped_data(table: AudioPackets, content: BlockCache, pid: int) -> None:
    """A transport stream may have a true gap. But if PES packets of the track start within it, they were lost."""
    placed = np.flatnonzero((table.position >= 0) & (table.nanoseconds != UNSET))
    counted = np.append(0, np.cumsum(1e9 * table.samples / np.maximum(1, table.rate)))
    steps = np.diff(table.nanoseconds[placed] - counted[placed])
    for place in np.flatnonzero(steps > 1e9 * SHORTEST_LOSS).tolist():
        start, end = table.position[placed[place : place + 2]].tolist()
        between = content.read(start, min(_LONGEST_SEARCH, end - start))
        if between.count(b"\x47" + (0x4000 | pid).to_bytes(2)) > 1:
            table.flags[placed[place + 1]] |= SUSPECT


class _PacketLog:
    """Collects rows. A length is taken on trust once two packets with the same key have decoded to it."""

    def __init__(self, track: Track, *, decodes_all: bool) -> None:
        self._track = track
        self._key_of = None
        if not decodes_all:
            self._key_of = _length_key_for(track.stream.codec_context.codec.canonical_name)
        self._seen_once: dict[Hashable, tuple[int, int]] = {}
        self._lengths: dict[Hashable, tuple[int, int]] = {}
        self._cells = Column()
        self._count = 0
        self._demux_errors = 0
        time_base = track.stream.time_base
        self._nanoseconds_per_tick: float = 1e9 * time_base.numerator / time_base.denominator

    @property
    def knows_a_length(self) -> bool:
        return bool(self._lengths)

    def add(self, packet: Any) -> bool:
        """Returns whether there was a packet."""
        if packet is None:
            return False
        self._count += 1
        _allow(self._count)
        flags = 0
        if packet.is_corrupt or self._track.demux_errors > self._demux_errors:
            self._demux_errors = self._track.demux_errors
            flags |= SUSPECT
        if packet.has_sidedata("new_extradata"):
            self._lengths.clear()
            flags |= NEW_SETUP
        key = self._key(packet, flags)
        pts = packet.pts
        first_sample = pts
        if key in self._lengths:
            samples, rate = self._lengths[key]
        else:
            frames = self._track.decode(packet)
            if frames is None:
                flags |= SUSPECT
            # A decoder that drops its first samples moves the frame's time to match.
            if frames and frames[0].pts is not None:
                first_sample = frames[0].pts
            samples, rate = _length_of(frames)
            self._learn(key, (samples, rate))
        position = self._track.position_of(packet)
        pts = UNSET if pts is None else pts
        self._cells.extend((position, packet.size, pts, self._time(first_sample), samples, rate, flags))
        return True

    def drain(self) -> None:
        samples, rate = _length_of(self._track.decode(None))
        if samples:
            self._cells.extend((-1, 0, UNSET, UNSET, samples, rate, DRAIN))

    def table(self) -> AudioPackets:
        return AudioPackets(*self._cells.values().reshape(-1, len(fields(AudioPackets))).T)

    def _key(self, packet: Any, flags: int) -> Hashable:
        """None for a packet that must be decoded."""
        if self._key_of is None or flags or packet.is_discard or packet.has_sidedata("skip_samples"):
            return None
        try:
            return self._key_of(memoryview(packet))
        except IndexError:
            return None

    def _learn(self, key: Hashable, length: tuple[int, int]) -> None:
        if key is None or not length[0] or len(self._seen_once) > _MOST_KEYS:
            return
        if self._seen_once.get(key) == length:
            self._lengths[key] = length
        self._seen_once[key] = length

    def _time(self, ticks: int | None) -> int:
        if ticks is None or abs(ticks) * self._nanoseconds_per_tick > _LATEST:
            return UNSET
        return round(ticks * self._nanoseconds_per_tick)


def _length_key_for(codec: str) -> Callable[[memoryview], Hashable] | None:
    if _is_plain_pcm(codec):
        return len
    return _LENGTH_KEYS.get(codec)


def _is_plain_pcm(codec: str) -> bool:
    """Whether a packet's size alone gives its length. Discs put a header before the samples."""
    return codec.startswith("pcm_") and codec not in ("pcm_dvd", "pcm_bluray")


def _length_of(frames: list[Any] | None) -> tuple[int, int]:
    """The samples in a packet's frames, and their rate."""
    if not frames:
        return 0, 0
    return sum(frame.samples for frame in frames), frames[0].sample_rate


def _allow(count: int) -> None:
    if count > MOST_PACKETS:
        raise VideoError(Reason.TOO_LARGE, f"the track has more than {MOST_PACKETS} packets")


def _has_sample_table(track: Track, content: BlockCache) -> bool:
    """Whether an MP4's header lists every packet, and the packets' sizes give their lengths."""
    codec = track.stream.codec_context.codec.canonical_name
    if track.format != "mov" or not (codec in _FIXED_LENGTH or _is_plain_pcm(codec)):
        return False
    return mp4.find(content, (0, content.size), b"moov", b"mvex") is None


def _from_sample_table(track: Track, head: AudioPackets, file_size: int) -> AudioPackets | None:
    """``head`` and the packets after it, as the MP4's header lists them. None if they must be read to be known."""
    entries = track.stream.index_entries
    _allow(len(entries))
    rows = ((entry.pos, entry.size, entry.timestamp, entry.is_discard) for entry in entries)
    cells = np.fromiter(itertools.chain.from_iterable(rows), np.int64, 4 * len(entries))
    position, size, pts, is_hidden = cells.reshape(-1, 4).T
    known = len(head)
    if not 0 < known < len(position) or not head.samples[-1]:
        return None
    agrees = all(map(np.array_equal, (position[:known], size[:known], pts[:known]), head.columns))
    # An edit list of several parts repeats packets, or hides some in the middle.
    is_one_edit = rises(position) and (np.diff(is_hidden[known:]) >= 0).all()
    if not agrees or not is_one_edit or size.min() <= 0 or position[-1] + size[-1] > file_size:
        return None
    rest = slice(known, len(position) - int(is_hidden[known:].sum()))
    count = rest.stop - rest.start
    samples = np.full(count, head.samples[-1])
    if _is_plain_pcm(track.stream.codec_context.codec.canonical_name):
        samples = size[rest] * head.samples[-1] // head.size[-1]
    time_base = track.stream.time_base
    nanoseconds = np.clip(pts[rest] * (1e9 * time_base.numerator / time_base.denominator), -_LATEST, _LATEST)
    tail = AudioPackets(
        position[rest],
        size[rest],
        pts[rest],
        nanoseconds.round().astype(np.int64),
        samples,
        np.full(count, head.rate[-1]),
        np.zeros(count, np.int64),
    )
    return joined([head, tail])
