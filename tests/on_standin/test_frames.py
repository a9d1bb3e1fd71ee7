"""The real nvdec backend gives the right frames, and reuses its decoders without mixing files up."""

import io
import weakref
from unittest import mock

import av
import numpy as np
import pytest
import torch
from av.bitstream import BitStreamFilterContext

import sureframe
from sureframe.backends import nvdec, testclip
from sureframe.media.bitstream import h264, header_parser_for
from sureframe.media.bitstream.nal import unescaped

import kinds
import numbered
from truth import GOOD, difference, numbers, rgb, sequential, shown

# What NVDEC or the index can't do exactly.
LEFT_TO_THE_CPU = {
    *(
        "animation.gif",
        "mjpeg.avi",
        "sorenson.flv",
        "wmv2.wmv",
        "vp8.ogv",
        "vp9_odd_size.webm",
        "hevc_raw.hevc",
    ),
    *("h264_10_bit.mkv", "h264_444.mp4", "h264_b_frames.avi", "h264_clock_reset.ts", "h264_mid_gop.ts"),
    *("h264_raw.h264", "h264_repeated_times.mkv", "h264_size_change.ts", "h264_zero_times.mkv"),
    "h264_times_in_decode_order.mp4",
    *(name for name in kinds.GOOD if name.startswith(("vp8", "mpeg"))),
}
CODECS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9"}


def cropped(codec, **crop):
    data = numbered.encode(codec=CODECS[codec], frames=12, size=(192, 320))
    with av.open(io.BytesIO(data)) as source, numbered.Output("mp4", None) as target:
        stream = target.container.add_stream_from_template(source.streams.video[0], opaque=True)
        options = ":".join(f"crop_{side}={length}" for side, length in crop.items())
        cropper = BitStreamFilterContext(f"{codec}_metadata={options}", source.streams.video[0], stream)
        for packet in (new for old in source.demux() if old.size for new in cropper.filter(old)):
            packet.stream = stream
            target.container.mux(packet)
    return target.data


def test_every_fixture_that_nvdec_takes_shows_the_numbers_asked_for(driver, on_nvdec):
    driver.state.missing_codecs = 0
    decoder = on_nvdec(layout="THWC", hdr="keep")
    for name in sorted(set(kinds.GOOD) - LEFT_TO_THE_CPU):
        count = decoder.probe(driver.learn(GOOD / name)).num_frames
        for request in (list(range(count)), [count - 1, 0, count // 2, 0]):
            clip = decoder.sample(GOOD / name, request)
            assert clip.attempts == (), name
            assert shown(clip.frames) == [
                (kinds.FIRST.get(name, 0) + n, kinds.clip_id(name)) for n in request
            ], name
    assert {decoder.sample(GOOD / name, 2).backend for name in LEFT_TO_THE_CPU} == {"pyav"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 72, "crop": 64, "layout": "CTHW"},
        {"size": (100, 100), "fit": "pad", "layout": "THWC"},
        {"size": 96, "antialias": False},
        {"crop": (200, 100), "short": "zeros"},
    ],
    ids=str,
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_frames_are_placed_as_on_the_cpu(driver, on_nvdec, options, device):
    cpu, gpu = on_nvdec(backends=["pyav"], **options), on_nvdec(device=device, **options)
    for name in (
        "h264_rotated_270_mirrored.mov",
        "h264_anamorphic.mp4",
        "h264_bt709_full_range.mp4",
        "h264_one_frame.mp4",
    ):
        for sampler in (45, sureframe.Views(sureframe.Window(3), 2)):
            clip = gpu.sample(driver.learn(GOOD / name), sampler)
            assert clip.backend == "nvdec"
            assert difference(clip.frames, cpu.sample(GOOD / name, sampler).frames).mean() < 1.2


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize(
    "crop", [{"left": 64, "top": 16}, {"left": 6, "right": 2, "bottom": 12}, {"top": 2}], ids=str
)
def test_cropping_is_that_of_a_plain_decode(driver, on_nvdec, codec, crop):
    video = driver.learn(cropped(codec, **crop))
    clip = on_nvdec(layout="THWC").sample(video, list(range(12)))
    assert clip.backend == "nvdec"
    assert difference(clip.frames, np.array([rgb(frame) for frame in sequential(video)])).max() <= 4


@pytest.mark.parametrize(
    "traits",
    [
        testclip.Traits("hevc", is_deep=True, is_bt709=True, is_unaligned=True),
        testclip.Traits("av1", is_deep=True, has_hidden_pictures=True),
        testclip.Traits("vp9", is_bt709=True, is_unaligned=True, has_hidden_pictures=True),
    ],
    ids=lambda traits: traits.format,
)
def test_ten_bits_and_hidden_pictures(driver, on_nvdec, traits):
    driver.state.missing_codecs = 0
    video = driver.learn(testclip.encoded(traits))
    clip = on_nvdec(layout="THWC").sample(video, [3, 8, 23])
    assert clip.backend == "nvdec"
    assert (
        difference(clip.frames, np.array([rgb(frame) for frame in sequential(video)])[[3, 8, 23]]).mean()
        < 2.5
    )


@pytest.mark.parametrize("codec", CODECS)
def test_one_decoder_serves_files_with_any_tags_and_keeps_nothing_of_them(driver, on_nvdec, codec):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = 2

    variants = [
        {"colorspace": 1, "full_range": True},
        {},
        {"colorspace": 9, "rate": 60},
        {"configure": anamorphic},
    ]
    if codec == "h264":
        variants = [
            {"bframes": 0, "params": "ref=1"},
            *variants,
            {"bframes": 3, "params": "ref=16", "gop": 40},
        ]
    videos = [
        driver.learn(numbered.encode("mp4", CODECS[codec], clip=n, **one)) for n, one in enumerate(variants)
    ]
    decoder, cpu = on_nvdec(gpu_sessions=1), on_nvdec(backends=["pyav"])
    for video in videos * 2:
        clip = decoder.sample(video, [0, 18, 39])
        assert clip.backend == "nvdec"
        assert difference(clip.frames, cpu.sample(video, [0, 18, 39]).frames).mean((2, 3)).max() < 1.5
    assert driver.state.decoders_created == 2, "one for the self-test, and one for the files"


def bits_from_vui(sps):
    """How many of the SPS's bits are left when its parser comes to the VUI."""
    with mock.patch.object(h264, "_parse_vui", lambda bits: bits.left):
        return h264._parse_sps.__wrapped__(unescaped(sps[1:]))[1].vui


def without_vui(data):
    """The same H.264 with an SPS that doesn't say how far frames are reordered, as many cameras write it."""
    with av.open(io.BytesIO(data)) as source, numbered.Output("mp4", None) as target:
        stream = target.container.add_stream_from_template(source.streams.video[0], opaque=True)
        parser = header_parser_for("h264", stream.codec_context.extradata)
        sps, pps = parser.extradata_units
        payload, unread = unescaped(sps), bits_from_vui(sps)
        bits = (
            f"{int.from_bytes(payload):0{8 * len(payload)}b}"[:-unread] + "01"
        )  # No VUI, then the stop bit.
        sps = int(bits.ljust(-(-len(bits) // 8) * 8, "0"), 2).to_bytes(-(-len(bits) // 8))
        stream.codec_context.extradata = b"\1%s\xff\xe1\0%c%s\1\0%c%s" % (
            sps[1:4],
            len(sps),
            sps,
            len(pps),
            pps,
        )
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            target.container.mux(packet)
    return target.data


@pytest.mark.parametrize("level", ["1.2", "5.1"])
def test_b_frames_come_out_whole_when_the_sps_doesnt_declare_them(driver, on_nvdec, level):
    original = numbered.encode(bframes=3, params=f"level={level}")
    decoder, video = on_nvdec(), without_vui(driver.learn(original))
    for request in ([21, 22, 23], [1, 2], [39]):
        clip = decoder.sample(video, request)
        assert clip.attempts == ()
        assert numbers(clip.frames) == request


def test_only_the_packets_that_the_frames_need_reach_the_gpu(driver, on_nvdec):
    video = driver.learn(numbered.encode(frames=60, gop=20, bframes=2, params="b-pyramid=none"))
    decoder = on_nvdec()
    decoder.sample(video, 1)
    before = driver.state.pictures_decoded
    assert numbers(decoder.sample(video, [46]).frames) == [46]
    assert driver.state.pictures_decoded - before == 3, "frames 40, 43 and 46"


def test_sessions_share_one_worker_and_stay_within_gpu_memory(driver, on_nvdec):
    sizes = [(144 + 16 * (n % 7), 256) for n in range(14)]
    videos = [driver.learn(numbered.encode(frames=12, clip=n, size=size)) for n, size in enumerate(sizes)]
    decoder = on_nvdec(isolate=True, gpu_memory=96 << 20, size=(72, 128), fit="stretch")
    for _ in range(3):
        batch = decoder.sample_batch(videos * 3, [2, 11])
        assert batch.backends == ["nvdec"] * 42
        assert [shown(frames) for frames in batch.frames] == [[(2, n), (11, n)] for n in range(14)] * 3
    (worker,) = driver.workers()
    assert 0 < worker.peak_bytes <= 96 << 20
    assert driver.state.decoders_created > 8, "seven sizes don't fit at once, so some were dropped"


def test_a_video_too_large_for_gpu_memory_goes_to_the_cpu_unmarked(driver, on_nvdec):
    decoder = on_nvdec(gpu_memory=40 << 20)
    (attempt,) = decoder.sample(driver.learn(numbered.encode(frames=2, size=(720, 1280))), 2).attempts
    assert "gpu_memory" in attempt.message
    assert decoder.quarantine.entries(None) == []


def test_a_long_sample_is_converted_in_parts(driver, on_nvdec):
    video = driver.learn(numbered.encode(frames=100))
    clip = on_nvdec(gpu_memory=64 << 20).sample(video, list(range(99, -1, -1)))
    assert clip.backend == "nvdec"
    assert numbers(clip.frames) == list(range(99, -1, -1))
    assert clip.frames.dtype == torch.uint8


def test_no_frame_of_ffmpegs_is_held_once_its_decoder_may_go_to_another_session(
    driver, on_nvdec, monkeypatch
):
    arrays = weakref.WeakSet()
    held = []
    make, close = nvdec.DeviceArray, nvdec._FileDecoder.close
    monkeypatch.setattr(nvdec, "DeviceArray", lambda *given: arrays.add(array := make(*given)) or array)
    monkeypatch.setattr(nvdec._FileDecoder, "close", lambda self: held.append(len(arrays)) or close(self))
    clip = on_nvdec().sample(driver.learn(GOOD / "h264.mp4"), 8)
    assert (clip.backend, numbers(clip.frames)) == ("nvdec", clip.indices.tolist())
    assert set(held) == {0}


VIDEO = GOOD / "h264.mp4"
CROP = sureframe.RandomResizedCrop(64, flip=0.5)
WINDOW = sureframe.Window(3, seed=1)


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        (3, {"size": (50, 300), "fit": "stretch", "interpolation": "nearest"}),
        (WINDOW, {"crop": CROP, "interpolation": "nearest"}),
        (WINDOW, {"crop": CROP}),
        (sureframe.Views(WINDOW, 3, independent=True), {"crop": CROP}),
    ],
    ids=str,
)
def test_a_device_scales_and_crops_as_the_cpu_does(driver, on_nvdec, sampler, options):
    clip = on_nvdec(**options).sample(driver.learn(VIDEO), sampler)
    plain = on_nvdec(backends=["pyav"], **options).sample(VIDEO, sampler)
    assert (clip.backend, clip.box) == ("nvdec", plain.box)
    assert difference(clip.frames, plain.frames).mean() < 1.2
    assert abs(clip.frames.float().mean() - plain.frames.float().mean()) < 0.6


def test_gray_is_left_to_the_cpu_and_still_reaches_the_device(driver, on_nvdec):
    options = {"channels": "gray", "size": 50, "dtype": torch.float32, "mean": 0.5}
    clip = on_nvdec(device="cuda", **options).sample(driver.learn(VIDEO), 3)
    assert (clip.backend, clip.attempts[0].reason) == ("pyav", sureframe.Reason.UNSUPPORTED_COLOR)
    assert clip.frames.cpu().equal(on_nvdec(backends=["pyav"], **options).sample(VIDEO, 3).frames)
