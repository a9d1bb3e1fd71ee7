"""Tone mapping, more than 8 bits, and transparent pixels."""

import colorsys
import io

import av
import numpy as np
import pytest
import torch
from PIL import Image

import sureframe

import numbered
from truth import GOOD, REAL, difference, needs_real_files, numbers, rgb, sequential

PQ, HLG = 16, 18
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
LUMINANCE = [0.2627, 0.678, 0.0593]
ORANGE, SKIN, SKY, LEAF = (1, 0.25, 0.02), (1, 0.55, 0.4), (0.3, 0.55, 1), (0.3, 1, 0.1)
each_transfer = pytest.mark.parametrize("transfer", [PQ, HLG], ids=["pq", "hlg"])


def frame_of(source, **options):
    return sureframe.sample(source, 1, layout="THWC", isolate=False, **options).frames[0].numpy()


def lossless(planes, layout, **tags):
    """One frame with exactly these samples."""
    height, width = planes[0].shape
    frame = av.VideoFrame(width, height, layout)
    dtype = "<u2" if frame.format.components[0].bits > 8 else np.uint8
    for plane, values in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width] = values
    return stored(frame, "matroska", "ffv1", **tags)


def stored(frame, container, codec, **tags):
    with numbered.Output(container, None) as target:
        stream = target.container.add_stream(
            codec, 25, width=frame.width, height=frame.height, pix_fmt=frame.format.name
        )
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        target.container.mux([*stream.encode(frame), *stream.encode(None)])
    return target.data


def as_hdr(nits, transfer, layout="yuv420p10le", alpha=None):
    """BT.709 light, as BT.2100 encodes it in BT.2020."""
    light = nits @ TO_BT2020.T
    if transfer == PQ:
        power = (light / 10000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = light / 1000 * np.maximum(light @ LUMINANCE / 1000, 1e-9)[..., None] ** (-0.2 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    tags = {"color_primaries": 9, "color_trc": transfer}
    depth = av.VideoFormat(layout).components[0].bits
    if layout.startswith("gbrp"):
        planes = np.rint(signal.transpose(2, 0, 1)[[1, 2, 0]] * (2**depth - 1))
        return lossless(planes, layout, colorspace=0, color_range=2, **tags)
    luma = signal @ LUMINANCE
    chroma = 128 + 224 * (signal[..., 2] - luma) / 1.8814, 128 + 224 * (signal[..., 0] - luma) / 1.4746
    down = 2 if "420" in layout else 1
    across = 1 if "444" in layout else 2
    planes = [16 + 219 * luma, *(plane[::down, ::across] for plane in chroma)]
    planes = [np.rint(plane * 2 ** (depth - 8)) for plane in planes]
    if alpha is not None:
        planes.append(alpha * (2**depth - 1))
    return lossless(planes, layout, colorspace=9, color_range=1, **tags)


def stripes(colours):
    """Each colour fills 32 x 32 pixels."""
    return np.array(colours, float)[None].repeat(32, 0).repeat(32, 1)


def centres(frame, count):
    height, width = frame.shape[:2]
    return frame[height // 2, [(2 * stripe + 1) * width // (2 * count) for stripe in range(count)]]


@pytest.mark.parametrize(("transfer", "peak"), [(PQ, 4000), (HLG, 1000)])
def test_greys_stay_apart_from_black_to_the_peak(transfer, peak):
    nits = [0, 1, 26, 100, 203, 300, 450, 650, peak]
    levels = centres(frame_of(as_hdr(stripes([[one] * 3 for one in nits]), transfer)), len(nits)).astype(int)
    assert np.ptp(levels, axis=1).max() <= 1
    assert np.diff(levels[:, 1]).min() >= 8
    assert levels[0, 1] == 0
    assert abs(levels[4, 1] - 255 * 0.5 ** (1 / 2.4)) <= 2
    assert 240 <= levels[-1, 1] < 254


@pytest.mark.parametrize(("transfer", "gamma"), [(PQ, 2.4), (HLG, 2)], ids=["pq", "hlg"])
def test_a_colour_keeps_its_hue_and_saturation_however_bright(transfer, gamma):
    colours = [np.multiply(colour, nits) for colour in (ORANGE, SKIN, SKY, LEAF) for nits in (60, 250, 700)]
    found = centres(frame_of(as_hdr(stripes(colours), transfer)), len(colours))
    for light, levels in zip(colours, found, strict=True):
        hue, saturation, _ = colorsys.rgb_to_hsv(*light ** (1 / gamma))
        found_hue, found_saturation, _ = colorsys.rgb_to_hsv(*levels / 255)
        assert abs(found_hue - hue) * 360 < 3
        assert abs(found_saturation - saturation) < 0.04


@each_transfer
def test_every_layout_size_and_depth_gives_the_same_tones(transfer):
    light = stripes([np.multiply(colour, 300) for colour in (ORANGE, SKIN, SKY, LEAF, (1, 1, 1))])
    expected = centres(frame_of(as_hdr(light, transfer, "yuv444p12le")), 5)
    for layout in ("yuv420p10le", "yuv422p10le", "yuv420p12le", "yuv420p16le", "gbrp10le", "yuv420p"):
        for picture in (light, light[:-1, :-1]):
            found = centres(frame_of(as_hdr(picture, transfer, layout)), 5)
            assert difference(found, expected).max() <= (12 if layout == "yuv420p" else 4), layout
    source = as_hdr(light, transfer)
    for options in (
        {"size": 8},
        {"size": 24},
        {"size": 64, "interpolation": "bicubic"},
        {"size": 8, "antialias": False},
        {"crop": sureframe.RandomCrop((32, 160))},
    ):
        assert difference(centres(frame_of(source, **options), 5), expected).max() <= 4, options
        wide = frame_of(source, dtype=torch.uint16, **options)
        assert difference(centres(wide, 5) / 257, expected).max() <= 3, options


@each_transfer
def test_detail_finer_than_the_chroma_is_kept(transfer):
    nits = np.random.default_rng(0).uniform(0, 30, (301, 501, 1)).repeat(3, 2) ** 2
    source = as_hdr(nits, transfer)
    exact = frame_of(source, dtype=torch.float32)
    assert difference(frame_of(source), 255 * exact).max() < 3
    assert len(np.unique(exact[..., 1])) > 512


def test_monochrome_hdr_stays_grey():
    source = lossless([stripes([100, 400, 700])], "gray10le", color_trc=PQ, color_range=2)
    assert not np.ptp(frame_of(source), axis=2).any()


def test_hdr_is_kept_on_request_without_a_warning_and_sdr_is_never_mapped(events):
    source = as_hdr(stripes([SKY]) * 100, PQ)
    assert np.array_equal(frame_of(source, hdr="keep"), rgb(next(sequential(source))))
    assert difference(frame_of(source), frame_of(source, hdr="keep")).mean() > 10
    assert np.array_equal(frame_of(GOOD / "h264.mp4"), frame_of(GOOD / "h264.mp4", hdr="keep"))
    assert not events("hdr_kept")


def test_a_recording_that_turns_to_hdr_is_mapped_from_there_on():
    def recording(transfer):
        def configure(stream):
            stream.codec_context.color_trc = transfer

        return numbered.encode("mpegts", frames=3, colorspace=1, configure=configure)

    sdr = recording(1)
    hdr = recording(PQ)
    joined = sureframe.sample(sdr + hdr, [0, 3], layout="THWC", isolate=False)
    assert joined.info.hdr
    assert np.array_equal(joined.frames[0], frame_of(sdr))
    assert np.array_equal(joined.frames[1], frame_of(hdr))
    assert not np.array_equal(joined.frames[1], frame_of(hdr, hdr="keep"))


# The mean red, green and blue of the first frame after FFmpeg 5.1's chain in benchmarks/tone_mapping.py.
@needs_real_files
@pytest.mark.parametrize(
    ("name", "means"),
    [
        ("exo_dolbyVision-hdr.MOV", (155, 171, 171)),
        ("exo_hlg10-color-test.mp4", (145, 137, 127)),
        ("exo_hdr10-av1.mp4", (138, 134, 141)),
    ],
)
def test_real_hdr_keeps_its_highlights_and_is_as_bright_as_ffmpeg_makes_it(name, means):
    for size in (None, 128):
        frame = frame_of(REAL / name, size=size)
        assert (frame.max(2) >= 250).mean() < 0.01
        assert np.abs(frame.mean((0, 1)) - means).max() < 6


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


def half_hidden():
    """Opaque blue, then red at half, then green that is transparent."""
    return stripes([(0, 0, 200, 255), (200, 0, 0, 128), (0, 255, 0, 0)]).astype(np.uint8)


@pytest.mark.parametrize(
    ("container", "codec", "layout"),
    [
        ("mov", "png", "rgba"),
        ("mov", "png", "rgba64be"),
        ("mov", "png", "ya8"),
        ("mov", "png", "ya16be"),
        ("mov", "qtrle", "argb"),
        ("mov", "prores_ks", "yuva444p10le"),
        ("avi", "rawvideo", "bgra"),
        ("avi", "utvideo", "gbrap"),
        ("matroska", "ffv1", "yuva420p"),
        ("matroska", "ffv1", "yuva422p16le"),
        ("matroska", "ffv1", "gbrap12le"),
    ],
)
def test_transparent_pixels_are_laid_over_black_before_scaling(container, codec, layout):
    frame = av.VideoFrame.from_ndarray(half_hidden(), "rgba").reformat(format=layout)
    source = stored(frame, container, codec)
    expected = centres(rgb(next(sequential(source))), 3) * np.array([1, 0.5, 0])[:, None]
    assert expected[:2].max(1).min() > 20
    for options in (
        {},
        {"size": 7},
        {"size": 40, "antialias": False},
        {"crop": sureframe.RandomCrop((32, 96))},
    ):
        for dtype, scale in ((torch.uint8, 1), (torch.float32, 255)):
            frame = frame_of(source, dtype=dtype, **options) * scale
            assert difference(centres(frame, 3), expected).max() <= 3
            if not layout.startswith(("ya", "yuva42", "gbrap12")):  # Making those spread green over the edge.
                assert frame[..., 1].max() <= 3


def test_a_palettes_transparent_entry_is_black():
    palette = np.zeros((256, 4), np.uint8)
    palette[:3] = (255, 0, 0, 200), (128, 200, 0, 0), (0, 0, 255, 0)  # Alpha comes first.
    frame = av.VideoFrame.from_ndarray((stripes([0, 1, 2]).astype(np.uint8), palette), "pal8")
    assert centres(frame_of(stored(frame, "mov", "png")), 3).tolist() == [[0, 0, 200], [100, 0, 0], [0, 0, 0]]


def test_a_gifs_transparent_pixels_are_black():
    frames = [Image.fromarray(stripes(entries).astype(np.uint8), "P") for entries in ([0, 1], [1, 0], [1, 1])]
    for frame in frames:
        frame.putpalette([0, 0, 200, 0, 255, 0])
    file = io.BytesIO()
    frames[0].save(
        file, "GIF", save_all=True, append_images=frames[1:], transparency=1, disposal=2, duration=40
    )
    clip = sureframe.sample(file.getvalue(), [0, 1, 2], layout="THWC", isolate=False)
    assert [centres(frame, 2).sum(1).tolist() for frame in clip.frames] == [[200, 0], [0, 200], [0, 0]]


def test_the_unused_fourth_byte_of_an_avi_hides_nothing():
    picture = np.dstack([numbered.draw(7), np.zeros((144, 256), np.uint8)])
    frame = av.VideoFrame.from_ndarray(picture, "rgba")
    assert np.array_equal(
        frame_of(stored(frame.reformat(format="bgra"), "avi", "rawvideo")), picture[..., :3]
    )
    assert not frame_of(stored(frame, "mov", "png")).any()


def test_transparent_hdr_is_mapped_and_then_laid_over_black():
    light = stripes([SKIN] * 3) * 300
    source = as_hdr(light, PQ, "yuva444p10le", alpha=stripes([1, 0.5, 0]))
    expected = centres(frame_of(as_hdr(light, PQ)), 3) * np.array([1, 0.5, 0])[:, None]
    for size in (None, 8):
        assert difference(centres(frame_of(source, size=size), 3), expected).max() <= 3


@pytest.mark.parametrize("codec", ["vp8", "vp9"])
def test_webm_keeps_its_alpha_beside_the_picture(codec):
    with numbered.Output("webm", None) as target:
        encoder = {"vp8": "libvpx", "vp9": "libvpx-vp9"}[codec]
        options = {"auto-alt-ref": "0", "g": "10"}
        stream = target.container.add_stream(encoder, 25, options, width=256, height=144, pix_fmt="yuva420p")
        for number in range(30):
            picture = np.dstack([numbered.draw(number), np.full((144, 256), 255, np.uint8)])
            picture[-32:] = 0, 255, 0, 255 * (number % 2)
            target.container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgba")))
        target.container.mux(stream.encode(None))
    clip = sureframe.sample(target.data, [0, 14, 15, 28], layout="THWC", isolate=False)
    assert (numbers(clip.frames), clip.warnings) == ([0, 14, 15, 28], ())
    assert (clip.frames[:, -8, 100, 1] > 20).tolist() == [False, False, True, False]
