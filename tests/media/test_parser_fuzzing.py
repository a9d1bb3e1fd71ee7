"""Whatever bytes they get, our own parsers give a result or a named error, and read a bounded amount.

FUZZ_EXAMPLES=20000 runs each test at length.
"""

import contextlib
import functools
import io
import os
import tracemalloc
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sureframe import VideoError
from sureframe.media.audio.options import Audio
from sureframe.media.audio.reading import read_audio
from sureframe.media.bitstream import header_parser_for, references_for
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.bitstream.zero_runs import zero_check_for
from sureframe.media.container import sample_table, sniff
from sureframe.media.container.demuxer import Demuxer, StreamLimits
from sureframe.media.container.formats import (
    asf,
    chunks,
    joins,
    matroska,
    mp4,
    mxf,
    ogg,
    program_stream,
    programs,
    realmedia,
    transport,
)
from sureframe.media.decode.video import Video
from sureframe.storage.block_cache import BlockCache

import numbered
from sounds import recording

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "40"))
EXTREMES = [
    bytes(8),
    b"\xff" * 8,
    b"\x7f" + b"\xff" * 7,
    b"\x80" + bytes(7),
    b"\0\0\0\1",
    b"\1\xff",
    b"\0\0\0\x08",
]
EDITS = st.lists(
    st.tuples(
        st.sampled_from(["overwrite", "overwrite", "overwrite", "insert", "remove", "repeat", "cut"]),
        st.integers(0, 2**32),
        st.binary(min_size=1, max_size=8) | st.sampled_from(EXTREMES),
    ),
    min_size=1,
    max_size=5,
)


def mutated(data, edits):
    """Half of the edits fall near the start, where the headers are."""
    for kind, seed, junk in edits:
        at = hash((seed, 1)) % max(1, len(data) if seed % 2 else min(len(data), 900))
        data = {
            "overwrite": numbered.overwrite(data, at, junk),
            "insert": data[:at] + junk + data[at:],
            "remove": data[:at] + data[at + junk[0] :],
            "repeat": data[:at] + data[at : at + junk[0]] * 20 + data[at:],
            "cut": data[:at],
        }[kind]
    return data


class Content(BlockCache):
    """Fails if it is read far more often, or more in all, than its size can explain."""

    def __init__(self, data):
        heartbeat = SimpleNamespace(
            beat=lambda: None, beat_without_stopping=lambda: None, set_waiting=lambda _: None
        )
        super().__init__(lambda at, count: data[at : at + count], len(data), heartbeat, remote=False)
        self.reads = self.bytes_read = 0

    def read(self, at, count):
        found = super().read(at, count)
        self.reads += 1
        self.bytes_read += len(found)
        assert self.reads < 1000 + 4 * self.size
        assert self.bytes_read < 2**20 + 300 * self.size
        return found


@contextlib.contextmanager
def little_memory(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2**24 + 100 * size
    finally:
        tracemalloc.stop()


def parse_mp4(content):
    mp4.edited_duration(content, 0)
    mp4.fragment_breaks(content, 1, np.array([content.size // 2]))
    mp4.skipped_fragments(content)
    if entry := mp4.sample_entry(content, 0):
        mp4.usual_entry_type(content, entry)
        mp4.clean_aperture(content, entry)
    with (
        contextlib.suppress(VideoError, IndexUnreliable),
        contextlib.closing(Demuxer(content, StreamLimits(), quick=True)) as demuxer,
    ):
        sample_table.read_table(demuxer)


def parse_matroska(content):
    matroska.pixel_crop(content, 0)
    matroska.block_addition_setup(content, 0, (b"V_",))
    for block, target in (
        (None, content.size // 2),
        (content.size // 3, None),
        (content.size // 3, content.size),
    ):
        matroska.chains(content, block, target)


def parse_transport_stream(content):
    for parse in (transport.breaks, transport.ends_whole, transport.is_scrambled):
        parse(content, 0x100)
    programs.parts(content, "mpegts", [(0, 0x100)])
    found = joins.find_joins(content, 0x100)
    if found:
        joins.with_one_pid(content, found).read(0, content.size)
    programs.descriptor(content, 0x100, 5)


def parse_program_stream(content):
    list(program_stream.breaks(content, content.size))
    programs.parts(content, "mpeg", [(0, 0)])


CONTAINERS = {
    "mp4": ("libx264", {"movflags": "faststart"}, parse_mp4),
    "ismv": ("libx264", {}, parse_mp4),
    "matroska": ("libx264", {}, parse_matroska),
    "mpegts": ("libx264", {}, parse_transport_stream),
    "vob": ("mpeg2video", {}, parse_program_stream),
    "asf": ("wmv2", {"packet_size": "300"}, lambda content: list(asf.breaks(content, 1))),
    "mxf": ("mpeg2video", {}, lambda content: list(mxf.breaks(content))),
    "ogg": ("libvpx", {"page_duration": "1"}, lambda content: list(ogg.breaks(content, 0))),
    "rm": ("rv20", {}, lambda content: list(realmedia.breaks(content))),
    "avi": ("mpeg4", {}, lambda content: chunks.avi_chains(content, None, None)),
    "flv": ("flv", {}, lambda content: chunks.flv_chains(content, None, None)),
}


@functools.cache
def small(container, codec, **muxing):
    return numbered.encode(container, codec, 8, size=(64, 64), gop=4, muxing=muxing)


def parse_container(container, data):
    content = Content(data)
    with contextlib.suppress(VideoError):
        sniff.refuse_text(content)
    sniff.is_cut_short(content)
    sniff.why_unreadable(content, "")
    CONTAINERS[container][2](content)


@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=EXAMPLES)
@given(edits=EDITS)
def test_a_container_is_parsed_or_refused(container, edits):
    codec, muxing, _ = CONTAINERS[container]
    data = mutated(small(container, codec, **muxing), edits)
    with little_memory(len(data)):
        parse_container(container, data)


def nested_boxes(depth):
    kinds = (b"moov", b"trak", b"mdia", b"minf", b"stbl")
    return b"".join((8 * (depth - level)).to_bytes(4) + kinds[level % 5] for level in range(depth))


@pytest.mark.parametrize(
    ("container", "data"),
    [
        ("mp4", nested_boxes(20_000)),
        (
            "matroska",
            b"\x1aE\xdf\xa3\x80\x18\x53\x80\x67\xffV_" + b"\x16\x54\xae\x6b\xff\xae\xff\xe0\xff" * 5000,
        ),
        ("mpegts", (b"G" + bytes(187)) * 3 + (b"\1" + (b"G" + bytes(187)) * 3) * 1000),
        ("vob", b"\0\0\1\xba" * 10_000),
        ("mxf", mxf.HEADER + b"\x06\x0e\x2b\x34" * 10_000),
        ("rm", b"DATA\x7f\xff\xff\xff" + b"\0\0\1" * 10_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_nesting_and_endless_markers_cost_no_more_than_their_size(container, data):
    parse_container(container, data)


CODECS = {
    "h264": ("mp4", "libx264"),
    "h264 with start codes": ("mpegts", "libx264"),
    "hevc": ("mp4", "libx265"),
    "hevc with start codes": ("mpegts", "libx265"),
    "av1": ("mp4", "libsvtav1"),
    "vp8": ("webm", "libvpx"),
    "vp9": ("webm", "libvpx-vp9"),
    "mpeg2video": ("vob", "mpeg2video"),
    "mpeg4": ("mp4", "mpeg4"),
    "mjpeg": ("avi", "mjpeg"),
}


@functools.cache
def coded(name):
    """The extradata, and then the first packets."""
    pixels = "yuvj420p" if name == "mjpeg" else "yuv420p"
    data = numbered.encode(*CODECS[name], 4, size=(64, 64), pix_fmt=pixels)
    with av.open(io.BytesIO(data)) as container:
        packets = [bytes(packet) for packet in container.demux(video=0) if packet.size]
        return [container.streams.video[0].codec_context.extradata or b"", *packets]


@pytest.mark.parametrize("name", CODECS)
@settings(max_examples=EXAMPLES)
@given(edits=EDITS, target=st.integers(0, 4), reach=st.sampled_from([12, 60, 10_000]))
def test_a_codec_header_is_parsed_or_refused(name, edits, target, reach):
    codec = name.split()[0]
    parts = list(coded(name))
    parts[target] = mutated(parts[target][:reach], edits) + parts[target][reach:]
    extradata, *packets = parts
    with little_memory(0):
        parser = header_parser_for(codec, extradata)
        references = references_for(codec, extradata)
        find_zeros = zero_check_for(codec, extradata)
        for packet in filter(None, packets):
            if find_zeros:
                find_zeros(packet)
            with contextlib.suppress(IndexUnreliable):
                if parser:
                    parser.read(packet)
                    parser.is_one_shown_picture(packet)
            with contextlib.suppress(IndexUnreliable):
                if references:
                    references.coded_frames(packet)


SOUNDS = [
    ("mp4", "aac", 16000),
    ("mov", "pcm_s16le", 8000),
    ("webm", "libopus", 12000),
    ("mpegts", "mp2", 16000),
    ("vob", "ac3", 32000),
    ("asf", "wmav2", 22050),
    ("avi", "libmp3lame", 22050),
    ("flv", "aac", 16000),
]


@settings(max_examples=2 * EXAMPLES)
@given(kind=st.sampled_from(SOUNDS), edits=EDITS)
def test_the_sound_of_any_file_is_read_or_refused(kind, edits):
    content = Content(mutated(recording(*kind, 1), edits))
    with contextlib.suppress(VideoError), contextlib.closing(Video(content, StreamLimits())) as video:
        sound = read_audio(Audio(16000, 2), range(3000, 15000), video)
        assert sound.samples.shape == (2, 12000)
        assert np.isfinite(sound.samples).all()
