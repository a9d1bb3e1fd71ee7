"""Frames that no wanted frame depends on are left out, and that changes no bit."""

import functools
import io
import random

import av
import numpy as np
import pytest

import sureframe
from sureframe.media.bitstream import references_for
from sureframe.media.container import sample_table
from sureframe.media.decode import pruning

import numbered
from truth import numbers, rgb, sequential

FRAMES = 70


def as_a_phone_marks_it(params, bframes=3):
    """HEVC in which every picture claims to be a reference."""
    params += ":rc-lookahead=10"
    data = bytearray(numbered.encode("mp4", "libx265", FRAMES, gop=50, bframes=bframes, params=params))
    for at, _ in numbered.packet_spans(bytes(data)):
        if data[at + 4] >> 1 < 10:
            data[at + 4] |= 2
    return bytes(data)


def av1(params, container="mp4"):
    return numbered.encode(container, "libsvtav1", FRAMES, gop=50, options={"svtav1-params": params})


STREAMS = {
    "av1": lambda: av1("tune=1"),
    "av1 with three levels": lambda: av1("hierarchical-levels=2", "matroska"),
    "av1 with film grain": lambda: av1("film-grain=20", "ivf"),
    "av1 for screens": lambda: av1("scm=1:preset=8"),
    "av1 of low delay": lambda: av1("pred-struct=1"),
    "av1 with open GOPs": lambda: av1("irefresh-type=1"),
    "hevc": lambda: as_a_phone_marks_it("open-gop=0"),
    "hevc with open GOPs": lambda: as_a_phone_marks_it("open-gop=1:repeat-headers=1"),
    "hevc with one reference": lambda: as_a_phone_marks_it("ref=1:b-pyramid=0", 7),
    "hevc whose order count wraps": lambda: as_a_phone_marks_it("log2-max-poc-lsb=4:b-pyramid=0", 5),
    "hevc with temporal layers": lambda: as_a_phone_marks_it("temporal-layers=3"),
}


@functools.cache
def stream(name):
    data = STREAMS[name]()
    return data, np.array([rgb(frame) for frame in sequential(data)])


@pytest.fixture
def inline():
    with sureframe.Decoder(isolate=False, index_cache=False, backends="pyav", layout="THWC") as decoder:
        yield decoder


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize(("batch", "numbering"), [(512, "scan"), (5, "scan"), (512, "table")])
def test_leaving_frames_out_changes_no_bit(monkeypatch, inline, name, batch, numbering):
    data, expected = stream(name)
    monkeypatch.setattr(pruning, "_BATCH_PACKETS", batch)
    monkeypatch.setattr(sample_table, "is_worthwhile", lambda demuxer: numbering == "table")
    rng = random.Random(name)
    for request in [rng.sample(range(FRAMES), rng.randint(1, 6)) for _ in range(12)]:
        clip = inline.sample(data, request)
        assert numbers(clip.frames) == request
        assert np.array_equal(clip.frames, expected[request])
        assert clip.info.numbering != "count", "the decoder missed something that was left out"


@pytest.mark.parametrize("name", ["av1", "av1 with three levels", "hevc", "hevc with one reference"])
def test_a_late_frame_needs_under_two_thirds_of_the_pictures_before_it(pictures_decoded, inline, name):
    assert numbers(inline.sample(stream(name)[0], [45]).frames) == [45]
    assert len(pictures_decoded) < 30


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_h264_with_b_frames_is_described_from_its_first_picture_alone(pictures_decoded, inline, container):
    assert numbers(inline.sample(numbered.encode(container, bframes=3), [0, 10]).frames) == [0, 10]
    assert pictures_decoded == [0, 10]


@pytest.mark.parametrize("width", [2, 4])
def test_h264_decodes_on_exactly_from_the_picture_that_described_it(inline, width):
    """``width`` is the size of a unit's length field."""

    def narrowed(data):
        while data:
            length = int.from_bytes(data[:4])
            yield length.to_bytes(width) + data[4 : 4 + length]
            data = data[4 + length :]

    buffer = io.BytesIO()
    with av.open(io.BytesIO(numbered.encode(bframes=3))) as source, av.open(buffer, "w", "mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        record = stream.codec_context.extradata
        stream.codec_context.extradata = record[:4] + bytes([0xFC | width - 1]) + record[5:]
        for packet in filter(lambda packet: packet.size, source.demux()):
            copy = av.Packet(b"".join(narrowed(bytes(packet))))
            copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, packet.duration
            copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
            output.mux(copy)
    clip = inline.sample(buffer.getvalue(), 40)
    assert (clip.info.numbering, numbers(clip.frames)) == ("scan", list(range(40)))
    assert np.array_equal(clip.frames, [rgb(frame) for frame in sequential(buffer.getvalue())])


def test_an_hevc_picture_that_carries_the_order_count_across_a_wrap_is_kept():
    """By H.265 8.3.1, a count's high bits come from the last anchor decoded, even one that nothing refers to."""

    def golomb(value):
        return f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1)

    def picture(count):
        """A P picture that refers to picture 0 alone."""
        bits = f"1{golomb(0)}{golomb(1)}{count % 256:08b}0{golomb(1)}{golomb(0)}{golomb(count - 1)}1".ljust(
            64, "1"
        )
        return av.Packet(b"\0\0\0\x0a\x02\x01" + int(bits, 2).to_bytes(8))

    def kept(counts):
        with av.open(io.BytesIO(stream("hevc")[0])) as container:
            references = references_for("hevc", container.streams.video[0].codec_context.extradata)
            packets = [next(container.demux()), *map(picture, counts)]
        pruner = pruning.Pruner({len(counts)}, references, [])
        (batch,) = pruner.batches((ordinal, packet, 0) for ordinal, packet in enumerate(packets))
        return [[0, *counts][ordinal] for ordinal, _, _ in batch]

    assert kept([50, 100, 120]) == [0, 120]
    assert kept([50, 100, 200]) == [0, 100, 200]


@pytest.mark.parametrize("packet", [0, 1])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_damage_to_an_av1_frame_is_noticed_though_no_later_frame_is_decoded(inline, packet, share):
    """The second packet starts with a hidden frame, which is shown much later."""
    data, expected = stream("av1")
    at, size = numbered.packet_spans(data)[packet]
    data = numbered.overwrite(
        data, at + int(share * (size // 3 if packet else size)), np.random.default_rng(0).bytes(40)
    )
    clips = [inline.sample(data, [number]) for number in range(40)]
    changed = [
        not np.array_equal(clip.frames[0], frame) for clip, frame in zip(clips, expected, strict=False)
    ]
    assert any(changed)
    assert not any(clip.mask[0] for clip, is_changed in zip(clips, changed, strict=True) if is_changed)


def test_av1_that_only_a_strict_decoder_refuses_is_sound(inline):
    data, expected = stream("av1")

    def with_bytes_after_the_last_tile(packet, ordinal):
        if ordinal == 0:
            raw = bytes(packet)
            frame = 2 + raw[1]  # It follows the sequence header. Without a size, it runs to the packet's end.
            body = next(at for at in range(frame + 1, len(raw)) if raw[at] < 128) + 1
            longer = av.Packet(raw[:frame] + bytes([raw[frame] & ~2]) + raw[body:] + b"\x55" * 8)
            longer.pts, longer.dts, longer.time_base, longer.is_keyframe = (
                packet.pts,
                packet.dts,
                packet.time_base,
                True,
            )
            return longer
        return None

    clip = inline.sample(numbered.remux(data, "ivf", with_bytes_after_the_last_tile), [0, 21, 60])
    assert (clip.info.numbering, clip.warnings, clip.mask.all()) == ("count", (), True)
    assert np.array_equal(clip.frames, expected[[0, 21, 60]])
