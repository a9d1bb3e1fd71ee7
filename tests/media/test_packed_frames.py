"""MPEG-4 with packed B-frames, as in HMDB51."""

import contextlib
import functools
import hashlib
import io
import re
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sureframe
from sureframe.audit.scan.row_store import ScanRows
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.bitstream.packed_mpeg4 import PackedMpeg4
from sureframe.media.index import packet_scan

import numbered
from truth import REAL, needs_real_files, numbers, rgb, sequential, write

OPTIONS = {"layout": "THWC", "isolate": False, "backends": "pyav", "square_pixels": False}
VOP = b"\0\0\1\xb6"
FRAMES = 30
FILLER = b"\x7f"


def is_b_frame(picture):
    return picture[picture.index(VOP) + 4] >> 6 == 2


def placeholder(picture):
    """An N-VOP with that picture's time. At 25 frames a second, its ticks take 5 bits."""
    start = picture.index(VOP) + 4
    bits = f"{int.from_bytes(picture[start : start + 4]):032b}"
    ticks = bits[bits.index("0", 2) + 2 :][:5]
    return VOP + int(f"0101{ticks}10" + "01111", 2).to_bytes(2)


@functools.cache
def packed_packets(bframes, gop):
    """What DivX would write: the first B-frame shares a packet, and a placeholder follows the last."""
    plain = numbered.encode("avi", "mpeg4", FRAMES, size=(48, 64), gop=gop, bframes=bframes)
    with av.open(io.BytesIO(plain)) as source:
        pictures = [bytes(packet) for packet in source.demux() if packet.size]
    groups = []
    for picture in pictures:
        if is_b_frame(picture):
            groups[-1].append(picture)
        else:
            groups.append([re.sub(rb"(?<=\0\0\x01\xb2)Lavc[\d.]+", b"DivX503b1393p", picture)])
    packets = []
    for anchor, *between in groups:
        if between:
            packets += [anchor + between[0], *between[1:], placeholder(anchor)]
        else:
            packets.append(anchor)
    return tuple(packets)


def muxed(packets, container="avi"):
    plain = numbered.encode(container, "mpeg4", 1, size=(48, 64))
    with av.open(io.BytesIO(plain)) as source, numbered.Output(container, None) as target:
        stream = target.container.add_stream_from_template(source.streams.video[0])
        stream.codec_context.extradata = re.split(rb"\0\0\x01[\xb3\xb6]", packets[0])[0]
        for number, data in enumerate(packets):
            packet = av.Packet(data)
            packet.stream = stream
            packet.time_base = Fraction(1, 25)
            packet.pts = packet.dts = number
            packet.is_keyframe = VOP in data and data[data.index(VOP) + 4] >> 6 == 0
            target.container.mux(packet)
    return target.data


def counted(source):
    """The first frame, from an index that was made by decoding them all."""

    def refuse(_):
        raise IndexUnreliable

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packet_scan, "by_scan", refuse)
        return sureframe.sample(source, 8, index_cache=False, **OPTIONS)


def check(path, cache, seed):
    """Holds any frames, read alone or together, to a sequential decode. Returns the video's info."""
    expected = np.stack([rgb(frame) for frame in sequential(path)])
    rng = np.random.default_rng(seed)
    for count in (2, 1, 1, 5, len(expected)):
        wanted = sorted(rng.choice(len(expected), count, replace=False).tolist())
        clip = sureframe.sample(path, wanted, index_cache=cache, **OPTIONS)
        assert clip.info.num_frames == len(expected)
        assert np.array_equal(clip.frames, expected[wanted])
    reference = counted(path)
    assert replace(clip.info, numbering="count", longest_gop=0) == replace(reference.info, longest_gop=0)
    assert clip.timestamps[reference.indices].tolist() == reference.timestamps.tolist()
    return clip.info


@pytest.mark.parametrize(("container", "bframes", "gop"), [("avi", 1, 30), ("avi", 2, 9), ("matroska", 3, 8)])
def test_packed_frames_are_numbered_from_their_headers(tmp_path, container, bframes, gop):
    path = write(tmp_path / "packed", muxed(packed_packets(bframes, gop), container))
    assert check(path, tmp_path, 0).numbering == "scan"
    assert numbers(sureframe.sample(path, FRAMES, index_cache=False, **OPTIONS).frames) == list(range(FRAMES))


@settings(max_examples=15)
@given(
    bframes=st.integers(1, 3),
    edits=st.lists(
        st.tuples(st.sampled_from(["drop", "repeat", "filler", "placeholder", "cut"]), st.integers(1, 99)),
        min_size=1,
        max_size=2,
    ),
)
def test_an_edited_packed_stream_gives_the_frames_of_a_sequential_decode(tmp_path_factory, bframes, edits):
    packets = list(packed_packets(bframes, 9))
    for kind, place in edits:
        at = 8 + place % (len(packets) - 7)
        before = packets[:at]
        added = {"repeat": before[-1], "filler": FILLER, "placeholder": placeholder(packets[0])}
        if kind == "cut":
            packets = before
        elif kind == "drop":
            packets = before + packets[at + 1 :]
        else:
            packets = [*before, added[kind], *packets[at:]]
    folder = tmp_path_factory.mktemp("edited")
    path = write(folder / "edited.avi", muxed(packets))
    # A count also keeps a number for each picture that won't decode, which a sequential decode leaves out.
    if sureframe.probe(path, index_cache=False, isolate=False).numbering == "scan":
        check(path, folder, len(packets))


@settings(max_examples=60)
@given(place=st.integers(0, 20), at=st.integers(0, 60), junk=st.binary(min_size=1, max_size=8))
def test_junk_in_a_packed_stream_is_parsed_or_refused(place, at, junk):
    packets = list(packed_packets(2, 9))
    packets[place] = numbered.overwrite(packets[place], at % len(packets[place]), junk)
    with contextlib.suppress(IndexUnreliable):
        parser = PackedMpeg4(packets[0].partition(VOP)[0])
        for packet in packets:
            parser.read(packet)
        assert all(one.offset + one.size <= len(packets[one.packet]) for one in parser.places)


def test_b_frames_that_are_not_wanted_are_not_decoded(pictures_decoded):
    data = muxed(packed_packets(2, 30))
    clip = sureframe.sample(data, [27], index_cache=False, **OPTIONS)
    assert numbers(clip.frames) == [27]
    assert len(pictures_decoded) == 10


@needs_real_files
@pytest.mark.parametrize("name", ["mma_test", "tv_RATRACE", "tv_hmdb51"])
def test_real_packed_files(tmp_path, name):
    (path,) = REAL.glob(f"{name}*.avi")
    assert check(path, tmp_path, 0).numbering == "scan"


def test_the_stream_digest_is_that_of_the_containers_packets(tmp_path):
    """As in stored scans, and in a copy that had to be counted."""
    packets = packed_packets(2, 9)
    write(tmp_path / "a.avi", muxed(packets))
    sureframe.scan(tmp_path / "a.avi", tmp_path / "scan", depth="index", isolate=False)
    with contextlib.closing(ScanRows(str(tmp_path / "scan"))) as rows:
        (row,) = rows.latest_rows()
    pictures = b"".join(packet[packet.index(VOP) :].rstrip(b"\0") for packet in packets)
    assert row.stream_digest == hashlib.sha256(b"mpeg4 48 64 30 0" + pictures).hexdigest()[:32]
