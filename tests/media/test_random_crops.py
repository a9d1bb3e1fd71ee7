"""A random crop equals torchvision's crop and resize of the whole frame."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as vision

import sureframe
from sureframe import RandomCrop, RandomResizedCrop, Window

import kinds
import numbered
from truth import GOOD, difference, needs_dali

TURNED = [
    name for name in kinds.GOOD if any(word in name for word in ("rot", "mirror", "anamorphic", "10", "odd"))
]
CROPS = [
    RandomResizedCrop((70, 90), flip=0.5),
    RandomCrop(65, short_side=(80, 160), flip=0.5),
    RandomCrop(61),
]


def check(path, crop, seed, **options):
    sampler = Window(2, seed=seed)
    clip = sureframe.sample(path, sampler, crop=crop, **options)
    whole = sureframe.sample(path, sampler, backends="pyav", isolate=False).frames
    antialias = options.get("antialias", True)
    expected = vision.resized_crop(whole, *clip.box, list(clip.frames.shape[-2:]), antialias=antialias)
    assert difference(clip.frames, expected.flip(-1) if clip.flipped else expected).mean() < 2
    return clip


@pytest.mark.parametrize("name", ["h264.mp4", "mjpeg.avi", *TURNED])
def test_the_crop_is_the_box_of_the_displayed_frame(name):
    for seed, crop in enumerate(CROPS * 2):
        check(GOOD / name, crop, seed, isolate=False, antialias=seed < 5)


@pytest.mark.parametrize("name", ["h264.mp4", "h264_444.mp4", "hevc_hdr.mp4", "mjpeg.avi", *TURNED])
@pytest.mark.parametrize("antialias", [True, False])
def test_a_random_crop_is_as_bright_as_a_centre_crop(name, antialias):
    info = sureframe.probe(GOOD / name, isolate=False)
    shape = info.width / info.height
    whole = RandomResizedCrop(96, scale=(1, 1), ratio=(shape, shape))
    found, expected = (
        sureframe.sample(GOOD / name, 2, isolate=False, antialias=antialias, **options).frames.float()
        for options in ({"crop": whole}, {"size": (96, 96), "fit": "stretch"})
    )
    assert (found - expected).mean((0, 2, 3)).abs().max() < 0.35


@pytest.mark.parametrize("seed", range(4))
def test_the_box_is_where_the_pixels_came_from(seed):
    """Red counts the columns and blue the rows, so a box that is one pixel off shows as three levels."""
    rows, columns = np.mgrid[:64, :64]
    ramps = np.stack([32 + 3 * columns, 128 + 0 * rows, 32 + 3 * rows], -1).astype(np.uint8)
    video = numbered.encode(frames=1, size=(64, 64), picture=lambda _: ramps)
    scaled = sureframe.sample(video, 1, size=128, isolate=False).frames.float()
    clip = sureframe.sample(video, Window(1, seed=seed), crop=RandomResizedCrop(96), isolate=False)
    top, left, height, width = (2 * side for side in clip.box)
    expected = scaled[..., top : top + height, left : left + width]
    assert not any(side % 2 for side in clip.box)
    assert (clip.frames.float().mean((0, 2, 3)) - expected.mean((0, 2, 3))).abs().max() < 1


@needs_dali
@pytest.mark.parametrize("crop", CROPS)
def test_dali_gives_the_same_crop(crop):
    assert check(GOOD / "vp9.webm", crop, 1, backends="dali-cpu").backend == "dali-cpu"


def test_draws_cover_their_ranges_and_repeat_with_the_seed():
    with sureframe.Decoder(
        crop=RandomResizedCrop(8, scale=(0.2, 0.4), ratio=(1, 2), flip=0.5), isolate=False
    ) as decoder:
        clips = [decoder.sample(GOOD / "h264.mp4", Window(1, seed=seed % 40)) for seed in range(41)]
    top, left, height, width = torch.tensor([clip.box for clip in clips]).T
    areas, ratios = height * width / (144 * 256), width / height
    assert 0.195 < areas.min() < 0.25 < 0.35 < areas.max() < 0.405
    assert 0.98 < ratios.min() < 1.2 < 1.7 < ratios.max() < 2.03
    assert (top + height <= 144).all() and (left + width <= 256).all()
    assert (10 < sum(clip.flipped for clip in clips) < 30, clips[0].box) == (True, clips[40].box)


def test_the_size_option_scales_before_a_random_crop_and_a_small_frame_is_scaled_up():
    boxes = [
        sureframe.sample(GOOD / "h264.mp4", 1, **options).box
        for options in ({"size": 72, "crop": RandomCrop(50)}, {"crop": RandomCrop(200)})
    ]
    assert [box[2:] for box in boxes] == [(100, 100), (144, 144)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomCrop(0),
        lambda: RandomCrop(8, short_side=(9, 8)),
        lambda: RandomResizedCrop(8, scale=(0.5, 2)),
        lambda: RandomResizedCrop(8, flip=2),
        lambda: sureframe.Decoder(size=(8, 8), crop=RandomCrop(8)),
    ],
)
def test_a_crop_that_makes_no_sense_is_refused(make):
    with pytest.raises(ValueError, match="not allowed"):
        make()
