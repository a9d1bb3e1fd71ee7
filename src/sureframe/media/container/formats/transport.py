"""Finds where an MPEG transport stream lost packets, by their sync bytes and continuity counters (H.222.0, 2.4.3)."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sureframe.storage.block_cache import BlockCache

_SYNC = 0x47
_PACKET = 188
_STRIDES = (188, 192, 204)
_FIRST_CHUNK = 4096
_CHUNK = 1 << 20
_IN_STEP = re.compile(b"|".join(b"G(?=(.{%d})G.{%d}G)" % (n - 1, n - 1) for n in _STRIDES), re.DOTALL)
_LONGEST_TAIL = 64 * 1024


class Break(NamedTuple):
    offset: int
    may_be_splice: bool = False
    """The counter jumps between two whole PES packets, as it does where two files were joined."""
    restarts: bool = False
    """The counter is back at its first value."""


def breaks(content: BlockCache, pid: int) -> list[Break]:
    found: list[Break] = []
    expected = 0
    previous = np.zeros((0, 6), np.uint8)
    for at, stride, packets in runs(content, 0):
        headers = packets[:, :6]
        # A recording may start inside a packet.
        slack = 0 if expected else 2 * _PACKET
        if at - expected > slack:
            found.append(Break(max(0, expected - 1)))
        expected = at + stride * len(headers)
        ours = np.flatnonzero(_carries(headers, pid))
        rows = np.concatenate((previous, headers[ours]))
        steps = (rows[1:, 3] - rows[:-1, 3]) & 15
        for row in np.flatnonzero(steps > 1).tolist():  # A packet may be sent twice.
            before = rows[row]
            after = rows[row + 1]
            is_announced = after[3] & 32 and after[4] and after[5] & 128  # discontinuity_indicator
            is_between = after[1] & 64 and (_is_stuffed(before) or not after[3] & 14)
            if not is_announced:
                offset = at + stride * int(ours[row + 1 - len(previous)]) - 1
                found.append(Break(offset, may_be_splice=bool(is_between), restarts=not after[3] & 15))
        previous = rows[-1:]
    if content.size - expected >= _PACKET:
        found.append(Break(expected - 1))
    return found


def ends_whole(content: BlockCache, pid: int) -> bool:
    """Whether the stream's last packet is stuffed, which shows that a PES packet ended in it."""
    tail = runs(content, max(0, content.size - _LONGEST_TAIL))
    last = [row for _, _, headers in tail for row in headers[_carries(headers, pid)][-1:]]
    return bool(last) and _is_stuffed(last[-1])


def is_scrambled(content: BlockCache, pid: int) -> bool:
    """Whether transport_scrambling_control is set in most of the stream's first packets."""
    count = 0
    scrambled = 0
    for at, _, packets in runs(content, 0):
        if at > _CHUNK:
            break
        controls = packets[_carries(packets, pid), 3]
        count += len(controls)
        scrambled += int(np.count_nonzero(controls & 128))
    return 2 * scrambled > count


def _carries(headers: np.ndarray, pid: int) -> np.ndarray:
    """Whether each packet is the stream's, and has a payload."""
    ours: np.ndarray = (
        (headers[:, 1] & 31 == pid >> 8) & (headers[:, 2] == pid & 255) & (headers[:, 3] & 16 > 0)
    )
    return ours


def _is_stuffed(header: np.ndarray) -> bool:
    return bool(header[3] & 32 and (not header[4] or not header[5] & 16 or header[4] > 7))


def runs(content: BlockCache, at: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """Runs of packets that follow one another: the offset, the stride, and a row for each packet."""
    stride = 0
    chunk = _FIRST_CHUNK
    while True:
        data = content.read(at, chunk)
        if len(data) < _PACKET:
            return
        is_last = len(data) < chunk
        chunk = min(_CHUNK, 2 * chunk)
        if not stride or data[0] != _SYNC:
            match = _IN_STEP.search(data)
            if match:
                at = at + match.start()
                stride = _STRIDES[(match.lastindex or 1) - 1]
                chunk = _FIRST_CHUNK
            elif is_last:
                at += len(data)
            else:
                at += len(data) - 2 * max(_STRIDES)  # The pattern may span two chunks.
            continue
        count = (len(data) - _PACKET) // stride + 1
        packets = np.ndarray((count, _PACKET), np.uint8, data, 0, (stride, 1))
        lost = np.flatnonzero(packets[:, 0] != _SYNC)
        if len(lost):
            packets = packets[: lost[0]]
            chunk = _FIRST_CHUNK  # A file that keeps losing step must not cost a large read each time.
        yield at, stride, packets
        at += stride * len(packets)
