"""Gathers the files that a folder's scans have met into families: a video, and every copy of it.

Each member is compared with its family's leader, so a chain of likenesses joins nothing. All stored rows take part, so
that a scan and any report of it agree on which files need tracks.
"""

from __future__ import annotations

import array
import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from sureframe.audit.copies import likeness, neighbours
from sureframe.audit.copies.thumbnails import SIGNATURE, TRACK, is_current, stored_bytes
from sureframe.audit.scan.duplicate_candidates import Heads
from sureframe.audit.scan.row import ScanRow
from sureframe.media.picture.convert import Pixels
from sureframe.sampling.timeline import Bools, Ints

_AT_ONCE = 4096
_SIGNATURE_BYTES = SIGNATURE.times * SIGNATURE.cells

T = TypeVar("T", bound=np.generic)
Family = list[str]
"""The keys of its files. The leader is first."""


@dataclass
class Copies:
    families: list[Family] = field(default_factory=list)
    """Those with several files. No file is in two."""
    bridges: list[Family] = field(default_factory=list)
    """Copies of each other that are in different families, since one is no copy of the other's leader."""
    shortened: set[str] = field(default_factory=set)
    """The files that are shorter than the longest of their family, so that their times may be shifted."""
    need_tracks: set[str] = field(default_factory=set)
    """The files that must have a track before every doubtful pair is settled."""
    in_doubt: set[str] = field(default_factory=set)
    """The files that may have a copy which only those tracks, or a hash of the whole stream, can show."""


def find_copies(rows: Iterable[ScanRow]) -> Copies:
    """``rows`` has one for each file."""
    with tempfile.TemporaryFile() as signatures, tempfile.TemporaryFile() as tracks:
        videos = _Videos(rows, signatures, tracks)
        leaders = _leaders_of_same(videos)
        copies = _with_trimmed(videos, leaders)
    copies.in_doubt |= videos.heads.suspects()
    return copies


class _Videos:
    """Files by number. Their thumbnails are kept on disk."""

    def __init__(self, rows: Iterable[ScanRow], signatures: BinaryIO, tracks: BinaryIO) -> None:
        self.sources: list[str] = []
        self.track_places: dict[int, tuple[int, int]] = {}
        """The offset and size of each track that there is."""
        self.heads = Heads()
        self._tracks = tracks
        durations = array.array("d")
        streams = array.array("Q")
        is_signed = bytearray()
        for file in rows:
            if file.video is None:
                continue
            number = len(self.sources)
            self.heads.add(file)
            self.heads.compare(file)
            self.sources.append(file.source)
            durations.append(file.video.duration)
            streams.append(int((file.stream_digest or "0")[:16], 16))
            signature = stored_bytes(file.signature)[:_SIGNATURE_BYTES]
            is_signed.append(len(signature) == _SIGNATURE_BYTES)
            signatures.write(signature.ljust(_SIGNATURE_BYTES, b"\0"))
            if is_current(file.track):
                self.track_places[number] = tracks.tell(), tracks.write(stored_bytes(file.track))
        signatures.write(bytes(_SIGNATURE_BYTES))  # An empty file can't be mapped.
        signatures.flush()
        self.signatures = np.memmap(signatures, np.uint8, "r").reshape(-1, SIGNATURE.times, SIGNATURE.cells)
        self.durations = np.array(durations)
        self.streams = np.array(streams, np.uint64)
        """0 where a stream was not hashed, since no other starts as it does."""
        self.is_signed = np.array(is_signed, np.bool_)
        self.ranks = np.argsort(np.argsort(-self.durations, kind="stable"))
        """The longest has the lowest, and leads."""

    def track(self, number: int) -> Pixels | None:
        """None if the file had too few good frames."""
        offset, size = self.track_places[number]
        if size != TRACK.times * TRACK.cells:
            return None
        self._tracks.seek(offset)
        return np.frombuffer(self._tracks.read(size), np.uint8).reshape(TRACK.times, TRACK.cells)

    def may_be_trimmed(self, ones: Ints, others: Ints) -> Bools:
        return likeness.may_be_trimmed(self.durations[ones], self.durations[others])

    def are_same(self, ones: Ints, others: Ints) -> Bools:
        return likeness.are_same(self.signatures[ones], self.signatures[others])

    def are_doubtful(self, ones: Ints, others: Ints) -> Bools:
        is_trim_possible = self.may_be_trimmed(ones, others)
        return likeness.are_doubtful(self.signatures[ones], self.signatures[others], is_trim_possible)


class _Leaders(NamedTuple):
    of_each: Ints
    """For each file, the one that stands for it and for all that show the same from start to end."""
    doubtful: Ints
    """Pairs of those."""


def _leaders_of_same(videos: _Videos) -> _Leaders:
    leaders = np.arange(len(videos.sources))
    # One file stands for each stream. A stored scan may have left some of its files unsigned.
    hashed = np.flatnonzero(videos.streams)
    hashed = hashed[np.argsort(~videos.is_signed[hashed], kind="stable")]
    _, firsts, stream_of = np.unique(videos.streams[hashed], return_index=True, return_inverse=True)
    leaders[hashed] = hashed[firsts][stream_of]
    moving = np.unique(leaders)
    moving = moving[_in_blocks(lambda part: likeness.are_distinctive(videos.signatures[part]), moving)]

    def pairs_among(files: Ints, search: neighbours.Search) -> Ints:
        def is_allowed(ones: Ints, others: Ints) -> Bools:
            if search.is_for_trims:
                return videos.may_be_trimmed(files[ones], files[others])
            return np.ones(len(ones), np.bool_)

        sketches = _in_blocks(lambda part: search.sketch(videos.signatures[part]), files)
        return files[neighbours.near_pairs(sketches, search.orders, is_allowed)]

    in_step = pairs_among(moving, neighbours.IN_STEP)
    same = in_step[_in_blocks(videos.are_same, *in_step.T)]
    same_as = np.arange(len(leaders))
    for heads, members in _stars(same, videos.ranks, lambda *pair: _in_blocks(videos.are_same, *pair)):
        same_as[members] = heads
    moving = moving[same_as[moving] == moving]

    found = [same_as[in_step], *(pairs_among(moving, search) for search in neighbours.FOR_THE_REST)]
    pairs = neighbours.distinct_pairs(np.concatenate(found))
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    is_reversed = videos.ranks[pairs[:, 0]] > videos.ranks[pairs[:, 1]]
    pairs[is_reversed] = pairs[is_reversed, ::-1]
    return _Leaders(same_as[leaders], pairs[_in_blocks(videos.are_doubtful, *pairs.T)])


def _with_trimmed(videos: _Videos, leaders: _Leaders) -> Copies:
    """Settle the doubtful pairs by their tracks."""
    followers: defaultdict[int, list[int]] = defaultdict(list)
    for number in np.flatnonzero(leaders.of_each != np.arange(len(leaders.of_each))).tolist():
        followers[int(leaders.of_each[number])].append(number)
    # Any file's track serves for all that show the same.
    tracked = {int(leaders.of_each[number]): number for number in videos.track_places}

    def members_of(*numbers: int) -> list[int]:
        return [one for leader in numbers for one in (leader, *followers.get(leader, ()))]

    def with_followers(*numbers: int) -> Family:
        return [videos.sources[one] for one in members_of(*numbers)]

    @functools.cache
    def is_copy(whole: int, part: int) -> bool:
        whole_track = videos.track(tracked[whole])
        part_track = videos.track(tracked[part])
        if whole_track is None or part_track is None:
            return False
        return likeness.is_copy(whole_track, part_track, videos.durations[part] / videos.durations[whole])

    def are_copies(wholes: Ints, parts: Ints) -> Bools:
        return np.array(list(map(is_copy, wholes.tolist(), parts.tolist())), np.bool_)

    copies = Copies()
    is_tracked = np.isin(leaders.doubtful, list(tracked))
    copies.need_tracks = {videos.sources[number] for number in leaders.doubtful[~is_tracked].tolist()}
    copies.in_doubt = set(with_followers(*np.unique(leaders.doubtful[~is_tracked.all(1)]).tolist()))
    pairs = leaders.doubtful[is_tracked.all(1)]
    pairs = pairs[are_copies(*pairs.T)]

    families = {leader: [leader] for leader in followers}
    head_of: dict[int, int] = {}
    for heads, members in _stars(pairs, videos.ranks, are_copies):
        for head, member in zip(heads.tolist(), members.tolist(), strict=True):
            head_of[member] = head
            families.pop(member, None)
            families.setdefault(head, [head]).append(member)
    for family in families.values():
        copies.families.append(with_followers(*family))
        durations = {videos.sources[one]: videos.durations[one] for one in members_of(*family)}
        least = max(durations.values()) - likeness.SAME_LENGTH
        copies.shortened.update(source for source, duration in durations.items() if duration < least)
    for whole, part in pairs.tolist():
        if head_of.get(whole, whole) != head_of.get(part, part):
            copies.bridges.append(with_followers(whole, part))
    return copies


def _stars(
    pairs: Ints, ranks: Ints, are_copies: Callable[[Ints, Ints], Bools]
) -> Iterator[tuple[Ints, Ints]]:
    """Yield leaders, each beside a member. In each set that the pairs connect, the first in rank takes its own copies.

    What is left is then shared out in the same way.
    """
    while len(pairs):
        files, links = np.unique(pairs, return_inverse=True)
        by_rank = np.argsort(ranks[files])
        files = files[by_rank]
        heads = files[_components(np.argsort(by_rank)[links].reshape(-1, 2), len(files))]
        members = files[heads != files]
        heads = heads[heads != files]
        is_copy = are_copies(heads, members)
        yield heads[is_copy], members[is_copy]
        pairs = pairs[np.isin(pairs, members[~is_copy]).all(1)]


def _components(links: Ints, count: int) -> Ints:
    """For each number, the lowest that the links connect it to."""
    lowest = np.arange(count)
    while True:
        ends = lowest[links]
        if (ends[:, 0] == ends[:, 1]).all():
            return lowest
        np.minimum.at(lowest, ends.max(1), ends.min(1))
        while (lowest != lowest[lowest]).any():
            lowest = lowest[lowest]


def _in_blocks(function: Callable[..., NDArray[T]], *numbers: Ints) -> NDArray[T]:
    """The function's results for all of the numbers, worked out a few at a time so that little memory is needed."""
    starts = range(0, max(1, len(numbers[0])), _AT_ONCE)
    return np.concatenate([function(*(one[start : start + _AT_ONCE] for one in numbers)) for start in starts])
