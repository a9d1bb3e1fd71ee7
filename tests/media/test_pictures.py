"""Pictures as a player shows them, in the size, layout and dtype asked for."""

import platform

import av
import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as vision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import sureframe
from sureframe.media.picture import colour, swscale, tensors
from sureframe.media.picture.geometry import Placement

import numbered
from truth import GOOD, difference, needs_dali, numbers, rgb, sequential

PATCHES = np.array(
    [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 0, 0), (255,) * 3, (30, 200, 30), (90,) * 3]
)
MATRICES = (6, 1, 9)


def patches(_=None):
    return np.broadcast_to(PATCHES.repeat(32, axis=0), (144, 256, 3)).astype(np.uint8)


def texture(size):
    coarse = torch.rand(1, 3, size[0] // 6, size[1] // 6, generator=torch.Generator().manual_seed(0))
    return (255 * functional.interpolate(coarse, size, mode="bilinear"))[0].permute(1, 2, 0).byte().numpy()


@pytest.mark.parametrize("size", [(240, 320), (360, 640), (400, 240)])
def test_the_slowfast_recipe_is_matched_within_one_level(size):
    video = numbered.encode(frames=20, size=size, picture=lambda number: np.roll(texture(size), number, 1))
    options = {"size": 256, "crop": 224, "antialias": False, "layout": "CTHW", "backends": "pyav"}
    clip = sureframe.sample(video, 8, dtype=torch.float32, mean=0.45, std=0.225, **options)
    frames = np.array([rgb(frame) for frame in sequential(video)])[np.linspace(0, 19, 8, dtype=int)]
    scaled = [int(side / min(size) * 256) for side in size]
    expected = functional.interpolate(
        torch.from_numpy(frames).permute(3, 0, 1, 2) / 255, scaled, mode="bilinear"
    )
    assert (
        difference(clip.frames, (vision.center_crop(expected, 224) - 0.45) / 0.225).max() <= 1 / 255 / 0.225
    )
    assert clip.frames.is_contiguous()


@settings(max_examples=25)
@given(st.integers(8, 300), st.integers(1, 300), st.integers(1, 300))
def test_size_and_crop_round_as_torchvision_does(size, height, width):
    whole = sureframe.sample(GOOD / "vp9_odd_size.webm", [3], size=size).frames
    assert whole.shape[2:] == vision.resize(torch.zeros(1, 143, 255), size).shape[1:]
    cropped = sureframe.sample(GOOD / "vp9_odd_size.webm", [3], size=size, crop=(height, width)).frames
    assert torch.equal(cropped, vision.center_crop(whole, (height, width)))


def test_fit_crops_pads_or_stretches():
    def sample(**options):
        return sureframe.sample(GOOD / "h264.mp4", [9], **options).frames

    assert torch.equal(sample(size=(72, 72)), vision.center_crop(sample(size=72), 72))
    assert torch.equal(sample(size=(128, 128), fit="pad"), functional.pad(sample(size=72), (0, 0, 28, 28)))
    assert numbers(sample(size=(128, 128), fit="stretch")) == [9]


@pytest.mark.parametrize("size", [None, 48])
def test_layouts_and_dtypes_hold_the_same_picture(size):
    def sample(**options):
        return sureframe.sample(
            GOOD / "h264.mp4", sureframe.Views(sureframe.Window(4), 2), size=size, **options
        ).frames

    plain = sample()
    assert plain.shape[:3] == (2, 4, 3)
    assert torch.equal(sample(layout="CTHW"), plain.transpose(1, 2))
    assert torch.equal(sample(layout="THWC"), plain.permute(0, 1, 3, 4, 2))
    assert torch.equal(sample(dtype=torch.bfloat16), (plain / 255).bfloat16())
    mean, std = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.5, 1, 2])
    found = sample(dtype=torch.float32, layout="THWC", mean=mean.tolist(), std=std)
    assert torch.allclose(found, (plain.permute(0, 1, 3, 4, 2) / 255 - mean) / std)


def test_empty_slots_are_zero_after_normalisation():
    clip = sureframe.sample(
        GOOD / "vp9_two_frames.webm", 4, short="zeros", dtype=torch.float32, mean=0.45, std=0.2
    )
    assert (clip.indices.tolist(), clip.timestamps.tolist()) == ([0, 1, -1, -1], [0, 0.04, -1, -1])
    assert not clip.frames[2:].any()


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("h264_rotated_90.mov", {"rotation": 90, "mirrored": False}),
        ("h264_rotated_270_mirrored.mov", {"rotation": 270, "mirrored": True}),
        ("h264_anamorphic.mp4", {"pixel_aspect": 2}),
        ("h264_size_change.ts", {"variable_size": True}),
        ("hevc_hdr.mp4", {"hdr": True, "color_matrix": "bt2020"}),
        ("h264_bt709_full_range.mp4", {"hdr": False, "color_matrix": "bt709", "full_range": True}),
    ],
)
def test_info_describes_the_picture_as_displayed(decoder, name, facts):
    clip = decoder.sample(GOOD / name, 4)
    assert (clip.info.height, clip.info.width) == clip.frames.shape[1:3] == numbered.SIZE
    assert {fact: getattr(clip.info, fact) for fact in facts} == facts


@pytest.mark.parametrize("first", [None, pytest.param("dali-cpu", marks=needs_dali)])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("colorspace", MATRICES)
@pytest.mark.parametrize("size", [None, 72])
def test_saturated_patches_keep_their_colours(backends, first, colorspace, full_range, size):
    video = numbered.encode(
        "webm", "libvpx-vp9", 2, picture=patches, colorspace=colorspace, full_range=full_range
    )
    clip = sureframe.sample(
        video, [1], size=size, layout="THWC", backends=(first, "pyav") if first else backends
    )
    width = clip.frames.shape[2]
    assert difference(clip.frames[0, 30, width // 16 :: width // 8], PATCHES).max() <= 5
    if first:
        assert [attempt.reason for attempt in clip.attempts] == (
            [] if colorspace == 6 else ["unsupported_color"]
        )


@pytest.mark.parametrize("layout", ["nv12", "p010le"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("colorspace", "name"), [(6, "ITU601"), (1, "ITU709"), (9, "BT2020")])
def test_nvdecs_conversion_agrees_with_swscale(layout, full_range, colorspace, name):
    def converted(picture):
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture))
        frame = frame.reformat(
            format=layout, dst_colorspace=name, dst_color_range="JPEG" if full_range else "MPEG"
        )
        kind, depth = (np.uint8, 8) if layout == "nv12" else (np.int16, 10)
        planes = tuple(
            torch.tensor(np.frombuffer(plane, kind).reshape(plane.height, -1, channels)[:, : plane.width])
            for plane, channels in zip(frame.planes, (1, 2), strict=True)
        )
        picture = tensors.TensorPicture(
            planes, colour.Colours(colour.MATRICES[colorspace], full_range, depth)
        )
        whole = Placement(picture.size, 0, False, *[(slice(None), slice(None))] * 2, False)
        return tensors.to_rgb([picture], whole, True)[0].permute(1, 2, 0), rgb(frame)

    ours, swscale = converted(patches())
    assert difference(ours[70, 16::32], PATCHES).max() <= 2
    assert difference(ours[70, 16::32], swscale[70, 16::32]).max() <= 4
    smooth = functional.interpolate(
        torch.tensor(texture((24, 24))).permute(2, 0, 1)[None], (250, 250), mode="bilinear"
    )
    assert difference(*converted(smooth[0].permute(1, 2, 0).numpy())).mean() < 2.5


@needs_dali
@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (270, True)])
@pytest.mark.parametrize(
    "options", [{"size": 64, "crop": 60}, {"size": (90, 90), "fit": "pad", "antialias": False}]
)
def test_tensors_go_through_the_same_geometry(degrees, mirrored, options):
    video = numbered.encode(
        "mp4", "libvpx-vp9", 3, configure=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    dali, pyav = (sureframe.sample(video, 3, backends=backend, **options) for backend in ("dali-cpu", "pyav"))
    assert difference(dali.frames, pyav.frames).mean() < 2


@pytest.mark.parametrize("width", [250, 322, 456])
def test_the_last_columns_are_right_at_any_width(width):
    video = numbered.encode(frames=1, size=(64, width), picture=lambda _: texture((64, width)))
    clip = sureframe.sample(video, 1, size=64, backends="pyav")
    assert np.array_equal(clip.frames[0].permute(1, 2, 0), rgb(next(sequential(video))))


@settings(max_examples=60)
@given(
    st.tuples(st.integers(8, 24), st.integers(8, 60)),
    st.tuples(st.integers(1, 60), st.integers(1, 130)),
    st.sampled_from(["TCHW", "CTHW", "THWC"]),
    st.sampled_from(MATRICES),
    st.booleans(),
)
def test_converting_only_the_crop_gives_the_bytes_of_a_whole_frame(
    half, crop, layout, colorspace, full_range
):
    size = 2 * half[0], 2 * half[1]
    noise = np.random.default_rng(0).integers(0, 256, (3, *size, 3), np.uint8)
    video = numbered.encode(
        frames=3, size=size, picture=noise.__getitem__, colorspace=colorspace, full_range=full_range
    )
    whole = torch.tensor(np.array([rgb(frame) for frame in sequential(video)])).permute(0, 3, 1, 2)
    for options, expected in (({}, whole), ({"crop": crop}, vision.center_crop(whole, crop))):
        frames = sureframe.sample(video, 3, layout=layout, backends="pyav", isolate=False, **options).frames
        assert torch.equal(frames.permute([layout.index(axis) for axis in "TCHW"]), expected)


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="other CPUs may fail the self-test, which is harmless"
)
@pytest.mark.parametrize("is_loadable", [True, False])
def test_swscale_is_called_directly_if_it_can_be_loaded(monkeypatch, is_loadable):
    def missing():
        raise OSError("no such library")

    used, convert = [], swscale.convert
    monkeypatch.setattr(swscale, "convert", lambda *args: used.append(convert(*args)) or used[-1])
    monkeypatch.setattr(swscale, "_passes_self_test", swscale._passes_self_test.__wrapped__)
    if not is_loadable:
        monkeypatch.setattr(swscale, "_library", missing)
    clip = sureframe.sample(GOOD / "h264.mp4", [0], layout="THWC", backends="pyav", isolate=False)
    assert used == [is_loadable]
    assert np.array_equal(clip.frames[0], rgb(next(sequential(GOOD / "h264.mp4"))))
