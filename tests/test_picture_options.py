"""HDR, more than 8 bits, deinterlacing, bicubic scaling and non-square pixels."""

import io

import av
import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as vision

import sureframe

import numbered
from truth import GOOD, difference, numbers, rgb, sequential

TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def lossless(planes, layout, **tags):
    """One frame with exactly these samples."""
    with numbered.Output("matroska", None) as target:
        height, width = planes[0].shape
        stream = target.container.add_stream("ffv1", 25, width=width, height=height, pix_fmt=layout)
        frame = av.VideoFrame(width, height, layout)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        for plane, values in zip(frame.planes, planes, strict=True):
            np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width] = values
        target.container.mux([*stream.encode(frame), *stream.encode(None)])
    return target.data


def as_hdr(nits, transfer):
    """BT.709 light, as BT.2100 encodes it in 10-bit narrow-range BT.2020."""
    light = nits @ TO_BT2020.T
    if transfer == "smpte2084":
        power = (light / 10000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = (
            light / 1000 * np.maximum(light @ [0.2627, 0.678, 0.0593] / 1000, 1e-9)[..., None] ** (-0.2 / 1.2)
        )
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    y = signal @ [0.2627, 0.678, 0.0593]
    planes = (
        64 + 876 * y,
        512 + 896 * (signal[..., 2] - y) / 1.8814,
        512 + 896 * (signal[..., 0] - y) / 1.4746,
    )
    tags = {
        "colorspace": 9,
        "color_primaries": 9,
        "color_range": 1,
        "color_trc": 16 if transfer == "smpte2084" else 18,
    }
    return lossless(np.rint(planes), "yuv444p10le", **tags)


@pytest.mark.parametrize("options", [{}, {"size": 72}, {"crop": sureframe.RandomCrop((144, 256))}], ids=str)
@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_sdr_that_was_put_into_hdr_comes_back(transfer, options):
    picture = numbered.draw(1234, 1)
    picture[-30:] = np.linspace(0, 255, 256)[:, None]
    clip = sureframe.sample(as_hdr(203 * (picture / 255) ** 2.4, transfer), 1, hdr="tonemap", **options)
    expected = vision.resize(torch.from_numpy(picture).permute(2, 0, 1), list(clip.frames.shape[2:]))
    assert (clip.info.transfer, clip.info.bit_depth) == (transfer, 10)
    assert difference(clip.frames[0], expected).mean() < 2


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_highlights_keep_their_order(transfer):
    nits = np.array([203, 300, 500, 950]).repeat(8)[None, :, None] * np.ones((8, 1, 3))
    levels = sureframe.sample(as_hdr(nits, transfer), 1, hdr="tonemap").frames[0, 1, 4, 4::8].tolist()
    assert (levels == sorted(set(levels)), levels[0] > 235) == (True, True)


def test_hdr_that_is_kept_is_warned_of_once_and_sdr_is_never_mapped(events):
    with (
        sureframe.Decoder(isolate=False) as plain,
        sureframe.Decoder(hdr="tonemap", isolate=False) as mapping,
    ):
        assert plain.sample(GOOD / "h264.mp4", 2).frames.equal(mapping.sample(GOOD / "h264.mp4", 2).frames)
        for decoder in (mapping, plain, plain):
            decoder.sample(as_hdr(np.ones((8, 8, 3)), "smpte2084"), 1)
    assert len(events("hdr_kept")) == 1


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32, torch.float16])
@pytest.mark.parametrize("layout", ["yuv420p10le", "gbrp10le", "gray10le"])
def test_a_ramp_of_ten_bits_keeps_its_levels_at_full_scale(layout, dtype):
    ramp = np.tile(np.arange(1024), (8, 1))
    planes = {"yuv": [ramp, *[np.full((4, 512), 512)] * 2], "gbr": [ramp] * 3, "gra": [ramp]}[layout[:3]]
    frames = sureframe.sample(lossless(planes, layout, color_range=2), 1, dtype=dtype, isolate=False).frames
    values = frames[0, :, 0].double() / (65535 if dtype == torch.uint16 else 1)
    assert (frames.dtype, len(values[1].unique())) == (dtype, 1024)
    assert (values - torch.arange(1024) / 1023).abs().max() < 3e-4


@pytest.mark.parametrize(
    "options", [{"size": (72, 128)}, {"size": (70, 100), "antialias": False}, {"crop": 90}], ids=str
)
def test_a_batch_may_mix_depths(options):
    sources = [GOOD / "h264.mp4", numbered.encode(pix_fmt="yuv420p10le"), GOOD / "vp9.webm"]
    plain, wide, floats = (
        sureframe.Decoder(dtype=dtype, isolate=False, **options).sample_batch(sources, 2).frames
        for dtype in (torch.uint8, torch.uint16, torch.float32)
    )
    assert (wide[::2].int().equal(plain[::2].int() * 257), floats[::2].equal(plain[::2] / 255)) == (
        True,
        True,
    )
    assert (difference(wide[1].int() / 257, plain[1]).mean() < 3, floats[1].equal(wide[1].int() / 65535)) == (
        True,
        True,
    )


def bwdif(data):
    with av.open(io.BytesIO(data)) as container:
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_buffer(template=container.streams.video[0]),
            graph.add("bwdif", "mode=send_frame:deint=interlaced"),
            graph.add("buffersink"),
        ).configure()
    frames = list(sequential(data))
    for number, frame in enumerate(frames):
        frame.pts = number
        graph.push(frame)
    graph.push(None)
    return np.array([rgb(graph.pull()) for _ in frames])


@pytest.mark.parametrize("progressive", [0, 10])
def test_deinterlacing_equals_the_filter_on_the_whole_video(progressive):
    def combed(number):
        picture = numbered.draw(number)
        picture[73::2] = numbered.draw(number + 4)[73::2]
        return picture

    data = numbered.encode("h264", frames=progressive) if progressive else b""
    data += numbered.encode("h264", frames=30, first=progressive, picture=combed, params="interlaced=1:tff=1")
    expected = bwdif(data)
    with sureframe.Decoder(deinterlace=True, layout="THWC", isolate=False) as decoder:
        for wanted in ([0], [-1], [3, 19, 20], [11, 13, 25], list(range(len(expected)))):
            clip = decoder.sample(data, wanted)
            assert (np.array_equal(clip.frames, expected[wanted]), numbers(clip.frames)) == (
                True,
                clip.indices.tolist(),
            )
        assert np.array_equal(torch.cat([window.frames for window in decoder.windows(data, 5, 5)]), expected)
    assert clip.info.interlaced == (not progressive)
    assert not np.array_equal(expected[20], rgb(list(sequential(data))[20]))


@pytest.mark.parametrize(("antialias", "most"), [(True, 1.5), (False, 0.1)])
def test_bicubic_is_torchvisions(antialias, most):
    whole = sureframe.sample(GOOD / "h264.mp4", [37]).frames
    found = {
        mode: sureframe.sample(
            GOOD / "h264.mp4", [37], size=100, interpolation=mode, antialias=antialias
        ).frames
        for mode in ("bicubic", "bilinear")
    }
    expected = (
        vision.resize(whole.float(), 100, vision.InterpolationMode.BICUBIC, antialias=antialias)
        .round()
        .clamp(0, 255)
    )
    assert difference(found["bicubic"], expected).mean() < min(
        most, difference(found["bilinear"], expected).mean()
    )


def test_square_pixels_false_keeps_the_stored_frame():
    path = GOOD / "h264_anamorphic.mp4"
    clip = sureframe.sample(path, [0], square_pixels=False, layout="THWC")
    assert (clip.info.pixel_aspect != 1, np.array_equal(clip.frames[0], rgb(next(sequential(path))))) == (
        True,
        True,
    )


def test_start_time_is_on_the_containers_clock():
    data = numbered.encode("matroska", times=range(7000, 8600, 40))
    assert (sureframe.probe(data).start_time, sureframe.probe(GOOD / "h264.mp4").start_time) == (7, 0)


@pytest.mark.parametrize(
    "option",
    [
        {"hdr": "clip"},
        {"interpolation": "area"},
        {"deinterlace": "yes"},
        {"audio": True},
        {"audio": 16},
        {"square_pixels": None},
    ],
    ids=str,
)
def test_an_option_that_cant_be_honoured_is_named_at_once(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        sureframe.Decoder(**option)
