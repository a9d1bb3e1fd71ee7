"""Reads an MP4's sample table, so that a long file can be indexed without reading its media."""

from __future__ import annotations

import itertools

import numpy as np

from sureframe.media.bitstream import header_parser_for
from sureframe.media.bitstream.base import EDIT_LIST_DISCARD, HIDDEN, RANDOM_ACCESS, IndexUnreliable
from sureframe.media.container.demuxer import Demuxer
from sureframe.media.container.formats.mp4 import ENCRYPTED_ENTRIES, children, find
from sureframe.media.container.packets import Packets, rises
from sureframe.sampling.timeline import Ints
from sureframe.storage.block_cache import BlockCache

# An MP4 sample of these codecs is one picture to show, by the rules of their MP4 bindings.
_CODECS = frozenset({"h264", "hevc", "av1", "vp9"})
_CHECKED_PACKETS = 24
_LARGEST_TABLE = 128 << 20
_Span = tuple[int, int]


def is_worthwhile(demuxer: Demuxer) -> bool:
    """Whether to index from the sample table. A packet scan reads every header, so it is preferred if cheap."""
    if demuxer.format != "mov" or demuxer.codec not in _CODECS:
        return False
    large_size = 32 << 20
    if demuxer.content.remote:
        large_size = 1 << 20
    return demuxer.content.size >= large_size or len(demuxer.stream.index_entries) >= 3000


def read_table(demuxer: Demuxer) -> tuple[Packets, Ints]:
    """The packets that FFmpeg will deliver, and their durations. Raises IndexUnreliable unless the two agree."""
    try:
        table, durations = _apply_edit_list(demuxer, *_samples(demuxer))
    except (LookupError, ValueError) as error:
        raise IndexUnreliable("the sample table can't be read") from error
    parser = header_parser_for(demuxer.codec, demuxer.extradata)
    if parser is None:
        raise IndexUnreliable("the stream's set-up can't be read")
    orders = []
    shift = 0
    for ordinal, packet in enumerate(itertools.islice(demuxer.read(), _CHECKED_PACKETS)):
        flags, order = parser.read(bytes(packet))
        orders.append(order)
        if not ordinal:
            shift = (packet.pts or 0) - int(table.pts[0])
        table_flags = flags & (RANDOM_ACCESS | HIDDEN)
        if packet.is_discard:
            table_flags |= EDIT_LIST_DISCARD
        found = (packet.pos, packet.size, packet.pts, table_flags)
        if found != (
            table.position[ordinal],
            table.size[ordinal],
            table.pts[ordinal] + shift,
            table.flags[ordinal],
        ):
            raise IndexUnreliable("the sample table disagrees with the packets")
    if parser.inherits_tags or parser.needs_counting:
        raise IndexUnreliable("every packet's headers are needed")
    if parser.parameter_sets_changed or not agrees(table.pts[: len(orders)], orders):
        raise IndexUnreliable("the sample table disagrees with the headers")
    return Packets(table.position, table.size, table.pts + shift, table.dts + shift, table.flags), durations


def agrees(pts: Ints, orders: list[int] | Ints) -> bool:
    """Whether timestamps and the codec's own headers put the pictures in one strict order."""
    by_time = pts.argsort(kind="stable")
    return rises(pts[by_time]) and rises(np.asarray(orders)[by_time])


def _children(content: BlockCache, span: _Span) -> dict[bytes, _Span]:
    return {kind: (start, end) for kind, start, end in children(content, span)}


def _read_rows(content: BlockCache, span: _Span, skip: int, columns: int, kind: str = ">u4") -> Ints:
    """Read a table of integers from a box. Its entry count is ``skip`` bytes in, and its rows follow."""
    if span[1] - span[0] > _LARGEST_TABLE:
        raise IndexUnreliable("a part of the sample table is too large to read at once")
    data = content.read(span[0] + skip, span[1] - span[0] - skip)
    return (
        np.frombuffer(data, kind, int.from_bytes(data[:4]) * columns, 4).astype(np.int64).reshape(-1, columns)
    )


def _samples(demuxer: Demuxer) -> tuple[Packets, Ints]:
    """Every sample that the track's stbl box lists, before the edit list is applied, and their durations."""
    content = demuxer.content
    parts = list(children(content, find(content, (0, content.size), b"moov") or (0, 0)))
    if any(kind == b"mvex" for kind, _, _ in parts):
        raise IndexUnreliable("the file is fragmented")
    trak = _children(
        content, [(start, end) for kind, start, end in parts if kind == b"trak"][demuxer.stream.index]
    )
    if b"edts" in trak:
        _require_one_edit(content, _children(content, trak[b"edts"])[b"elst"])
    stbl = _children(content, _children(content, _children(content, trak[b"mdia"])[b"minf"])[b"stbl"])
    if content.read(stbl[b"stsd"][0] + 4, 4) != b"\0\0\0\1":
        raise IndexUnreliable("the track has several set-ups")
    if content.read(stbl[b"stsd"][0] + 12, 4) in ENCRYPTED_ENTRIES:
        raise IndexUnreliable("the track is encrypted")
    sizes = _read_rows(content, stbl[b"stsz"], 8, 1)[:, 0]
    demuxer.limits.allow_frames(len(sizes))

    def expanded(rows: Ints) -> Ints:
        if rows[:, 0].min() < 0 or rows[:, 0].sum() != len(sizes):
            raise IndexUnreliable("the sample table's parts differ in length")
        return np.repeat(rows[:, 1], rows[:, 0])

    durations = expanded(_read_rows(content, stbl[b"stts"], 4, 2, ">i4"))
    if durations[:-1].min(initial=1) <= 0:
        raise IndexUnreliable("timestamps repeat")
    dts = np.cumsum(durations) - durations
    if b"ctts" in stbl:
        pts = dts + expanded(_read_rows(content, stbl[b"ctts"], 4, 2, ">i4"))
    else:
        pts = dts
    if b"co64" in stbl:
        chunks = _read_rows(content, stbl[b"co64"], 4, 1, ">u8")[:, 0]
    else:
        chunks = _read_rows(content, stbl[b"stco"], 4, 1, ">u4")[:, 0]
    layout = _read_rows(content, stbl[b"stsc"], 4, 3)
    counts = layout[np.searchsorted(layout[:, 0], np.arange(1, len(chunks) + 1), side="right") - 1, 1]
    chunk_of = expanded(np.stack([counts, np.arange(len(chunks))], axis=1))
    before = np.cumsum(sizes) - sizes
    positions = chunks[chunk_of] + before - before[(np.cumsum(counts) - counts)[chunk_of]]
    if sizes.min() <= 0 or (positions + sizes).max() > content.size:
        raise IndexUnreliable("samples are empty or lie past the end of the file")
    flags = np.zeros(len(sizes), np.int64)
    if b"stss" in stbl:
        flags[_read_rows(content, stbl[b"stss"], 4, 1)[:, 0] - 1] = RANDOM_ACCESS
    else:
        flags[:] = RANDOM_ACCESS  # Without a table of sync samples, every sample is one.
    return Packets(positions, sizes, pts, dts, flags), durations


def _require_one_edit(content: BlockCache, elst: _Span) -> None:
    wide = content.read(elst[0], 1) == b"\1"
    columns = 5 if wide else 3
    edits = _read_rows(content, elst, 4, columns, ">i4")
    if (edits[:, -2] != -1).sum() > 1:
        raise IndexUnreliable("the edit list has several parts")


def _apply_edit_list(demuxer: Demuxer, table: Packets, durations: Ints) -> tuple[Packets, Ints]:
    """Apply the edit list as FFmpeg did: it drops samples at both ends, and marks some next to those discard."""
    entries = demuxer.stream.index_entries
    count = len(entries)
    first = int(np.flatnonzero(table.position == entries[0].pos)[0])
    span = slice(first, first + count)
    kept = Packets(
        table.position[span], table.size[span], table.pts[span], table.dts[span], table.flags[span]
    )
    for ordinals in (range(count), range(count - 1, -1, -1)):
        shown_in_a_row = 0
        for ordinal in ordinals:
            entry = entries[ordinal]
            if (entry.pos, entry.size) != (kept.position[ordinal], kept.size[ordinal]):
                raise IndexUnreliable("the sample table disagrees with the demuxer")
            if entry.is_discard:
                kept.flags[ordinal] |= EDIT_LIST_DISCARD
                shown_in_a_row = 0
            else:
                shown_in_a_row += 1
            if shown_in_a_row > 2 * _CHECKED_PACKETS:
                break
    return kept, durations[span]
