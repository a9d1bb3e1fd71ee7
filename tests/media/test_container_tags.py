"""What containers and headers say of a picture: edit lists, cropping, sample entries and colour tags."""

import io
import struct

import av
import numpy as np
import pytest

import sureframe
from sureframe.media.container.formats.checksums import crc32_msb

import numbered
from truth import GOOD, difference, numbers, rgb, sequential, write


def with_box_in_sample_entry(data, box):
    """The moov box must come last, so that no sample moves."""
    at = data.rindex(b"avcC") - 4
    data = data[:at] + box + data[at:]
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.rindex(kind, 0, at) - 4
        data = numbered.overwrite(
            data, start, (int.from_bytes(data[start : start + 4]) + len(box)).to_bytes(4)
        )
    return data


def with_pixel_crop(data, top, bottom, left, right):
    """The elements take the place of FlagInterlaced and the Colour element, and a Void fills the rest."""
    start = data.index(b"\xba\x81\x90") + 3
    video = data.rindex(b"\xe0", 0, start - 7)
    room = video + 2 + (data[video + 1] & 127) - start
    sides = zip(b"\xbb\xaa\xcc\xdd", (top, bottom, left, right), strict=True)
    crop = b"".join(bytes([0x54, kind, 0x81, value]) for kind, value in sides if value)
    return numbered.overwrite(
        data, start, (crop + bytes([0xEC, 0x80 + room - len(crop) - 2])).ljust(room, b"\0")
    )


@pytest.mark.parametrize("container", ["mov", "matroska"])
def test_a_containers_cropping_is_applied(tmp_path, container):
    whole = numbered.encode(container, frames=10, colorspace=1)
    if container == "mov":
        data = with_box_in_sample_entry(
            whole, struct.pack(">I4s8i", 40, b"clap", 240, 1, 120, 1, 8, 1, -12, 1)
        )
    else:
        data = with_pixel_crop(whole, 0, 24, 16, 0)
    expected = np.array([rgb(frame) for frame in sequential(whole)])[[2, 7], :120, 16:]
    for _ in ("cold", "cached"):
        with sureframe.Decoder(layout="THWC", index_cache=tmp_path) as decoder:
            clip = decoder.sample(data, [2, 7])
        assert ((clip.info.height, clip.info.width), np.array_equal(clip.frames, expected)) == (
            (120, 240),
            True,
        )
    sureframe.prepare(write(tmp_path / "in" / "a.mkv", data), tmp_path / "out")
    assert (
        difference(
            sureframe.sample(tmp_path / "out" / "a.mp4", [2, 7], layout="THWC").frames, expected
        ).mean()
        < 3
    )


def test_the_edit_list_ends_a_last_sample_that_claims_more():
    def lengthen(packet, ordinal):
        packet.duration *= 1000 if ordinal == 39 else 1

    data = numbered.remux(numbered.encode(bframes=0), "mp4", lengthen)
    data = numbered.overwrite(data, data.rindex(b"elst") + 12, (1600).to_bytes(4))
    clip = sureframe.sample(data, sureframe.AtFps(1))
    assert (clip.info.duration, numbers(clip.frames)) == (1.6, [0, 25])


@pytest.mark.parametrize(
    "muxing", [{}, {"use_editlist": "0"}, {"movflags": "frag_keyframe+empty_moov"}], ids=str
)
def test_the_last_frame_of_a_reordered_variable_rate_mp4_lasts_as_its_header_says(muxing):
    times = [0, 33, 66, 100, 300, 333, 500, 533, 700, 867]
    data = numbered.encode(frames=10, bframes=2, gop=30, size=(48, 64), times=times, rate=30, muxing=muxing)
    assert sureframe.probe(data, isolate=False).duration == pytest.approx(0.867 + 1 / 30, abs=0.001)


def dolby_vision_record(profile, compatibility):
    """Version 1.0 and level 1, with metadata and a base layer."""
    return bytes([1, 0, profile << 1, 0b1101, compatibility << 4]) + bytes(19)


def with_dolby_vision(record):
    """An MP4 whose index comes last, so that a box can be added without moving the samples."""
    data = numbered.encode("mp4", "libx265", 3, size=(64, 64))
    box = (8 + len(record)).to_bytes(4) + b"dvcC" + record
    moov = data.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"hev1"):
        at = data.index(kind, moov) - 4
        data = numbered.overwrite(data, at, (int.from_bytes(data[at : at + 4]) + len(box)).to_bytes(4))
    at = data.index(b"hvcC", moov) - 4
    return data[:at] + box + data[at:]


def with_dolby_vision_descriptor(record):
    """A transport stream whose program maps have the record."""
    data = bytearray(numbered.encode("mpegts", "libx265", 20, size=(64, 64)))
    for at in [at for at in range(0, len(data), 188) if data[at + 1 : at + 3] == b"\x50\x00"]:
        section = data[at + 5 : at + 5 + data[at + 7] - 1] + b"\xb0\x05" + record[:5]
        section[2] += 7
        section[16] += 7
        data[at + 5 : at + 9 + len(section)] = section + crc32_msb(bytes(section), 0xFFFFFFFF).to_bytes(4)
    return bytes(data)


@pytest.mark.parametrize(
    "make",
    [
        with_dolby_vision,
        lambda record: numbered.remux(with_dolby_vision(record), "matroska"),
        with_dolby_vision_descriptor,
    ],
    ids=["mp4", "matroska", "mpegts"],
)
def test_dolby_vision_with_no_ordinary_picture_is_warned_of_each_time(make, events, tmp_path):
    path = write(tmp_path / "five", make(dolby_vision_record(5, 0)))
    with sureframe.Decoder(isolate=False, index_cache=tmp_path) as decoder:
        for _ in range(2):
            clip = decoder.sample(path, [0])
            assert (clip.info.dolby_vision, "Dolby Vision profile 5" in clip.warnings[0]) == ("5", True)
        assert "Dolby Vision profile 5" in events("wrong_colours")[0]["message"]
        clip = decoder.sample(make(dolby_vision_record(8, 4)), [0])
        assert (clip.info.dolby_vision, clip.warnings) == ("8.4", ())


@pytest.mark.parametrize(
    ("name", "entry"), [("av1.mp4", b"av01"), ("hevc.mp4", b"hev1"), ("h264.mp4", b"avc1")]
)
def test_a_sample_entry_of_an_unknown_type_is_read_by_its_record(name, entry):
    data = (GOOD / name).read_bytes()
    at = data.index(b"stsd") + 16
    assert data[at : at + 4] in (entry, b"hvc1")
    assert numbers(sureframe.sample(numbered.overwrite(data, at, b"dav1"), [0, 25]).frames) == [0, 25]


def test_no_colour_tag_makes_a_stream_undecodable():
    for tag in (*range(19), 22, 200):
        tags = (
            f"h264_metadata=matrix_coefficients={tag}:transfer_characteristics={tag}:colour_primaries={tag}"
        )
        rewrite = av.bitstream.BitStreamFilterContext(tags, "h264")
        data = b"".join(map(bytes, rewrite.filter(av.Packet(numbered.encode("h264", frames=1, first=5)))))
        for size in (None, 64):
            assert numbers(sureframe.sample(data, 1, size=size, isolate=False).frames) == [5], tag


def test_ycgco_is_converted_by_its_formula():
    red, green, blue = 200, 80, 40
    planes = ((red + 2 * green + blue) // 4, (2 * green - red - blue) // 4 + 128, (red - blue) // 2 + 128)
    with numbered.Output("matroska", None) as target:
        stream = target.container.add_stream("ffv1", 25, width=32, height=32, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = 8, 2
        frame = av.VideoFrame.from_ndarray(
            np.uint8(planes)[:, None, None].repeat(32, 1).repeat(32, 2), "yuv444p"
        )
        target.container.mux([*stream.encode(frame), *stream.encode(None)])
    assert sureframe.sample(target.data, 1).frames[0, :, 9, 9].tolist() == [red, green, blue]


def joined(*parts):
    """Raw H.264 streams as one MP4, whose timestamps show no join."""
    with av.open(io.BytesIO(b"".join(parts))) as source, numbered.Output("mpegts", None) as target:
        stream = target.container.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.pts, packet.dts = stream, 48000 * number, 48000 * number
            target.container.mux(packet)
    return target.data


@pytest.mark.parametrize("kind", ["soft telecine", "mixed tags", "mixed tags, raw"])
def test_colours_dont_depend_on_where_a_seek_lands(decoder, kind):
    if kind == "soft telecine":
        data = telecined()
    else:
        tags = ({"colorspace": 6}, {"colorspace": 1, "full_range": True}, {})
        parts = [numbered.encode("h264", frames=20, bframes=0, **one) for one in tags]
        data = b"".join(parts) if "raw" in kind else joined(*parts)
    expected = [rgb(frame) for frame in sequential(data)]
    cached = sureframe.Decoder(layout="THWC", isolate=False, backends="pyav")
    for number in (0, 10, 11, 30, 50, 59):
        assert np.array_equal(cached.sample(data, [number]).frames[0], expected[number]), number


def telecined():
    """Every picture's timing message says "top, bottom", but for every fourth, which repeats a field."""
    data = numbered.encode("h264", frames=60, bframes=0, params="pic-struct=1")
    progressive, parts = b"\0\0\1\x06\x01\x01\x04\x80", data.split(b"\0\0\1\x06\x01\x01\x04\x80")
    assert len(parts) == 61
    structures = (b"\x51" if number % 4 == 1 else b"\x32" for number in range(60))
    return joined(
        parts[0],
        *(progressive[:6] + one + b"\x80" + part for one, part in zip(structures, parts[1:], strict=True)),
    )


@pytest.mark.parametrize("resize", ["", ":resize-mode=1:resize-denom=16:resize-kf-denom=8"])
def test_av1_with_switch_frames_is_sized_by_its_frames(resize):
    options = {"svtav1-params": f"sframe-dist=8:sframe-mode=2:pred-struct=1{resize}"}
    clip = sureframe.sample(numbered.encode("mp4", "libsvtav1", 20, gop=100, options=options), [0, 19])
    assert (numbers(clip.frames), clip.info.width, clip.info.variable_size) == ([0, 19], 256, bool(resize))
