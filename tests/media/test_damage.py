"""Damaged files: use what decodes, and mark the rest."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sureframe

import kinds
import numbered
from truth import DEGRADED, GOOD, numbers, rgb, sequential, shown, with_false_keyframe, write


def masked(clip):
    return (~clip.mask).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    "name",
    [
        "h264_fragmented.mp4",
        "h264_gop_2.mkv",
        "h264.flv",
        "hevc.ts",
        "mpeg4.avi",
        "mpeg2.mpg",
        "vp9.webm",
        "wmv2.wmv",
    ],
)
def test_a_cut_off_file_is_sampled_over_the_frames_that_exist(decoder, name):
    whole = (GOOD / name).read_bytes()
    data = whole[: len(whole) * 3 // 4 + 101]
    expected = numbers([rgb(frame) for frame in sequential(data)])
    clip = decoder.sample(data, lambda info: info.num_frames)
    assert (clip.info.truncated, clip.info.num_frames, "cut off" in clip.warnings[0]) == (
        True,
        len(expected),
        True,
    )
    assert numbers(clip.frames[clip.mask]) == [expected[index] for index in clip.indices[clip.mask].tolist()]
    assert len(masked(clip)) <= 4


def test_an_index_past_the_cut_is_padding_not_a_mistake(decoder):
    clip = decoder.sample(DEGRADED / "cut_off_h264.mp4", [3, 39])
    assert (numbers(clip.frames), clip.indices.tolist(), clip.mask.tolist()) == (
        [3, 24],
        [3, 24],
        [True, False],
    )


def test_a_damaged_frame_and_those_that_depend_on_it_are_masked(decoder):
    clip = decoder.sample(DEGRADED / "damaged_frame.mp4", 40)
    assert masked(clip) == list(range(20, 30))
    assert numbers(clip.frames[clip.mask]) == [*range(20), *range(30, 40)]


def test_a_frame_that_wont_decode_keeps_its_number_and_gets_a_substitute(decoder):
    clip = decoder.sample(DEGRADED / "lost_frame.mp4", [13, 14, 20, 39])
    assert (clip.info.num_frames, masked(clip)) == (40, [1])
    assert clip.indices.tolist() == numbers(clip.frames) == [13, 13, 20, 39]
    assert clip.timestamps[1] == 13 / 25


@pytest.mark.parametrize(
    "name", ["h264.mp4", "hevc.mp4", "h264_gop_2.mkv", "vp9.webm", "av1.mp4", "h264_b_frames.avi"]
)
@pytest.mark.parametrize("packet", [0, 10, 11, 13, 39])
def test_one_unreadable_packet_shifts_no_other_frame(decoder, name, packet):
    data = kinds.damaged((GOOD / name).read_bytes(), packet, header=True)
    clip = decoder.sample(data, 40)
    assert clip.info.num_frames == 40
    # AVI's timestamps don't place a lost frame, and a packet there may start with bytes that don't matter.
    assert len(masked(clip)) in (range(21) if name.endswith(".avi") else range(1, 11))
    assert numbers(clip.frames[clip.mask]) == [n for n in range(40) if n not in masked(clip)]


@pytest.mark.parametrize(
    ("name", "offset", "start"),
    [
        ("h264.mp4", 4, b"\x12"),  # A reserved type.
        ("h264.mp4", 4, b"\x06\x05"),  # A message that never ends.
        ("h264.mp4", 4, b"\x0a\x11\x3c"),  # The end of a sequence, with more after it.
        ("hevc.mp4", 5, b"\x99"),  # Another layer.
        ("hevc.mp4", 6, b"\x36"),  # Not a picture's first slice.
        (
            "hevc.mp4",
            4,
            b"\x28\x01\xd6",
        ),  # A keyframe that drops earlier pictures, of an unknown parameter set.
        ("av1.mp4", 0, b"\x10\x13"),  # A delimiter with a body.
        ("av1.mp4", 0, b"\x48"),  # A reserved type.
    ],
)
def test_junk_in_a_pictures_header_shifts_no_other_frame(decoder, name, offset, start):
    """The packet's lengths still add up, so it can pass for one that holds no picture."""
    whole, rng = (GOOD / name).read_bytes(), np.random.default_rng(0)
    for at, size in numbered.packet_spans(whole)[1:30]:
        junk = start + rng.bytes(size)
        clip = decoder.sample(numbered.overwrite(whole, at + offset, junk[: size - offset]), 40)
        assert (clip.info.num_frames, numbers(clip.frames[30:])) == (40, list(range(30, 40)))
        assert clip.warnings


def test_a_picture_that_the_decoder_drops_without_a_word_is_masked(decoder):
    """The header is sound as far as a scan reads it."""
    whole, masks = (GOOD / "hevc.mp4").read_bytes(), []
    at, size = numbered.packet_spans(whole)[3]
    for seed in range(20):
        clip = decoder.sample(
            numbered.overwrite(whole, at + 8, np.random.default_rng(seed).bytes(size - 8)), 40
        )
        assert numbers(clip.frames[10:]) == list(range(10, 40))
        masks.append(masked(clip))
    assert [1] in masks


def unit(body):
    return len(body).to_bytes(4) + body


MESSAGE = b"\x05\x11" + b"sixteen-byte-uid!" + b"\x80"


@pytest.mark.parametrize(
    ("codec", "filler"),
    [
        ("libx264", unit(b"\x0c\xff\x80")),
        ("libx264", unit(b"\x06" + MESSAGE)),
        ("libx264", unit(b"\x69\xf0")),
        ("libx264", unit(b"\x7eprivate")),
        ("libx265", unit(b"\x4c\x01\xff\x80")),
        ("libx265", unit(b"\x4e\x01" + MESSAGE)),
        ("libx265", unit(b"\x70\x01private")),
        ("libsvtav1", b"\x2a\x06\x01\x03\xe8\x01\x90\x80"),
    ],
)
@pytest.mark.parametrize("places", [[14], [9, 19, 29], [40]])
def test_packets_of_filler_are_neither_frames_nor_damage(decoder, codec, filler, places):
    """Each takes up a frame's time, as it does when a recorder stamps packets by counting them."""
    plain = numbered.encode("mp4", codec, bframes=0, params="open-gop=0")
    with av.open(io.BytesIO(plain)) as source, numbered.Output("mp4", None) as target:
        stream = target.container.add_stream_from_template(source.streams.video[0], opaque=True)
        packets = [packet for packet in source.demux() if packet.size]
        for place in places:
            packets.insert(place, av.Packet(filler))
        for number, packet in enumerate(packets):
            packet.stream, packet.time_base = stream, Fraction(1, 25)
            packet.pts, packet.dts, packet.duration = number, number, 1
            target.container.mux(packet)
    clip = decoder.sample(target.data, lambda info: info.num_frames)
    assert (numbers(clip.frames), clip.warnings) == (list(range(40)), ())


def test_a_lost_transport_packet_is_noticed_though_hevc_says_nothing(decoder):
    data = numbered.encode("mpegts", "libx265", bframes=0, params="qp=4:open-gop=0")
    starts = [at for at in range(0, len(data), 188) if data[at + 1 : at + 3] == b"\x41\x00"]
    clip = decoder.sample(data[: starts[10] + 376] + data[starts[10] + 564 :], 40)
    assert set(range(10, 20)) <= set(masked(clip)) <= set(range(9, 20))


def test_a_stretch_that_the_matroska_demuxer_skips_is_noticed(decoder):
    data = numbered.encode("webm", "libvpx-vp9", 60, gop=30, muxing={"cluster_time_limit": "300"})
    clip = decoder.sample(
        numbered.overwrite(data, numbered.packet_spans(data)[12][0] - 7, bytes(7)), lambda i: i.num_frames
    )
    assert clip.info.num_frames < 60
    assert numbers(clip.frames[clip.mask]) == [*range(12), *range(30, 60)]


def test_a_request_gives_the_same_result_before_and_after_the_damage_is_met(tmp_path):
    data = kinds.damaged(numbered.encode(frames=60, bframes=3), 30)
    requests = ([5, 55], sureframe.AtFps(3), [29, 31], [35])
    cold = [sureframe.sample(data, request, index_cache=False) for request in requests]
    assert not cold[0].warnings
    assert sureframe.sample(data, 60, index_cache=tmp_path).warnings
    for request, before in zip(requests, cold, strict=True):
        after = sureframe.sample(data, request, index_cache=tmp_path)
        assert all(
            getattr(after, field).equal(getattr(before, field)) for field in ("frames", "indices", "mask")
        )


@pytest.mark.parametrize("name", kinds.DEGRADED)
def test_salvage_records_degraded_and_reject_quarantines(tmp_path, name):
    path, ledger = DEGRADED / name, sureframe.Quarantine(tmp_path)
    assert shown(sureframe.sample(path, 40, quarantine=tmp_path).frames)[0] == (0, kinds.clip_id(name))
    (entry,) = ledger.entries("degraded")
    assert (entry.reason, path in ledger) == ("truncated" if "cut" in name else "damaged", False)
    with pytest.raises(sureframe.VideoError, match="reject"):
        sureframe.sample(path, [0], quarantine=tmp_path, on_damage="reject", index_cache=False)
    assert path in ledger
    assert sureframe.sample(path, [0], quarantine=tmp_path).mask.all(), "it doesn't bind a run that salvages"


@pytest.mark.parametrize("name", kinds.GOOD)
def test_no_sound_file_is_rejected(name):
    assert sureframe.sample(GOOD / name, 2, on_damage="reject", index_cache=False).warnings == ()


@settings(max_examples=200)
@given(
    st.sampled_from(list(kinds.GOOD)),
    st.sampled_from(["cut", "overwrite", "zero", "splice"]),
    st.integers(0, 2**32),
)
def test_any_mutation_ends_in_t_slots_or_a_typed_error(name, mutation, seed):
    rng, data = np.random.default_rng(seed), (GOOD / name).read_bytes()
    at, length = int(rng.integers(len(data))), int(2 ** rng.uniform(0, 10))
    other = (GOOD / rng.choice(list(kinds.GOOD))).read_bytes()
    mutated = {
        "cut": data[:at],
        "overwrite": numbered.overwrite(data, at, rng.bytes(length)),
        "zero": numbered.overwrite(data, at, bytes(length)),
        "splice": data[:at] + other[int(rng.integers(len(other))) :],
    }[mutation]
    try:
        clip = sureframe.sample(mutated, 6, size=(32, 32), backends="pyav", index_cache=False)
    except sureframe.VideoError as error:
        assert error.reason not in ("crash", "timeout")
    else:
        assert clip.frames.shape == (6, 3, 32, 32)
        assert ((clip.indices >= 0) & (clip.indices < clip.info.num_frames)).all()


def test_a_placeholder_listed_as_a_keyframe_does_not_end_damage(decoder):
    data = with_false_keyframe()
    at, size = numbered.packet_spans(data)[0]
    clip = decoder.sample(numbered.overwrite(data, at + size // 2, bytes(60)), 20)
    assert masked(clip) == list(range(10))
    assert numbers(clip.frames[10:]) == list(range(10, 20))


def test_decoding_never_starts_at_such_a_placeholder(tmp_path, pictures_decoded):
    path = write(tmp_path / "a.avi", with_false_keyframe())
    sureframe.probe(path, index_cache=tmp_path)
    assert numbers(sureframe.sample(path, [5], index_cache=tmp_path, isolate=False).frames) == [5]
    assert pictures_decoded == [0, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("codec", ["h263p", "qtrle"])
def test_keyframes_of_a_codec_with_no_header_reader_are_the_real_ones(decoder, codec):
    """FFmpeg lists every H.263 packet of an AVI as a keyframe, and its QTRLE decoder marks no frame as one."""
    container, pixels = ("avi", "yuv420p") if codec == "h263p" else ("mov", "rgb24")
    assert decoder.probe(numbered.encode(container, codec, 30, gop=10, pix_fmt=pixels)).longest_gop == 10


def test_damage_to_h263_is_masked_up_to_the_next_real_keyframe(decoder):
    data = numbered.encode("avi", "h263p", 30, gop=10)
    at, size = numbered.packet_spans(data)[10]
    assert masked(decoder.sample(numbered.overwrite(data, at + size // 2, bytes(60)), 30)) == list(
        range(10, 20)
    )
