"""One channel, and scaling by the nearest pixel."""

import functools
import io

import av
import numpy as np
import pytest
import torch
from commands import command
from PIL import Image
from torch.nn import functional

import sureframe

import numbered
from truth import GOOD, rgb, sequential

DEPTHS = np.random.default_rng(0).integers(0, 4096, (6, 48, 64), np.uint16)
DEPTH = {"channels": "gray", "dtype": torch.uint16}
read = functools.partial(sureframe.sample, isolate=False)


@functools.cache
def depth_video(codec="libx265", layout="gray12le"):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        options = {"x265-params": "lossless=1:log-level=none:pools=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 25, options, width=64, height=48, pix_fmt=layout)
        for depths in DEPTHS:
            frame = av.VideoFrame(64, 48, layout)
            frame.planes[0].update(depths.tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def nearest(planes, size):
    planes = torch.as_tensor(np.asarray(planes).astype(np.float32))
    return functional.interpolate(planes, size, mode="nearest-exact").numpy()


@pytest.mark.parametrize("kind", [("libx265", "gray12le"), ("ffv1", "gray16le")])
def test_a_depth_video_keeps_its_values_through_every_door(tmp_path, kind):
    path = tmp_path / "depth.mkv"
    path.write_bytes(depth_video(*kind))
    truth = DEPTHS[:, None]
    with sureframe.Decoder(**DEPTH) as decoder:
        assert np.array_equal(decoder.sample(path, 6).frames, truth)
        assert np.array_equal(decoder.sample_batch([path, path], 6).frames, [truth, truth])
        assert np.array_equal(
            [one.frames for one in decoder.windows(path, 3, step=3)], [truth[:3], truth[3:]]
        )
        assert np.array_equal(decoder.with_options(layout="THWC").sample(path, 6).frames, DEPTHS[..., None])
    small = nearest(truth, (20, 30))
    options = {"size": (20, 30), "fit": "stretch", "interpolation": "nearest", **DEPTH}
    with sureframe.VideoDataset([path, tmp_path / "missing.mp4"], 6, **options) as dataset:
        assert np.array_equal(dataset[0]["frames"], small)
        [batch] = sureframe.VideoLoader(dataset, 2, on_error="mask")
        assert np.array_equal(batch.frames, [small, 0 * small])
    command("sample", path, "-n", 6, "--channels", "gray", "--dtype", "uint16", "--out", tmp_path / "out")
    assert np.array_equal(np.load(tmp_path / "out/depth.npz")["frames"].squeeze(), DEPTHS)


def test_so_does_a_folder_of_depth_maps(tmp_path):
    for number, depths in enumerate(DEPTHS):
        Image.fromarray(depths * 16 + 3).save(tmp_path / f"{number}.png")
    assert np.array_equal(read(sureframe.FrameFolder(tmp_path), 6, **DEPTH).frames[:, 0], DEPTHS * 16 + 3)


def test_a_random_crop_of_depths_invents_no_value():
    crop = sureframe.RandomResizedCrop(24, flip=1)
    clip = read(depth_video(), 6, crop=crop, interpolation="nearest", **DEPTH)
    top, left, height, width = clip.box
    region = DEPTHS[:, None, top : top + height, left : left + width]
    assert np.array_equal(clip.frames, nearest(region, (24, 24))[..., ::-1])


def test_other_types_span_the_depths_range():
    shares = DEPTHS[:, None] / 4095
    assert np.array_equal(read(depth_video(), 6, channels="gray").frames, np.round(255 * shares))
    with sureframe.Decoder(channels="gray", dtype=torch.float32, mean=0.5, std=0.25) as decoder:
        for frames in (
            decoder.sample(depth_video(), 6).frames,
            decoder.sample_batch([depth_video()], 6).frames[0],
        ):
            assert np.abs(frames.numpy() - (shares - 0.5) / 0.25).max() < 1e-4
    with pytest.raises(ValueError, match="give one number"):
        read(depth_video(), 6, channels="gray", dtype=torch.float32, mean=[0.1, 0.2, 0.3])


@pytest.mark.parametrize("layout", ["yuv420p", "yuv420p10le", "yuyv422", "rgb24"])
def test_a_colour_video_gives_its_luma(layout):
    rows, columns = np.mgrid[:48, :64]
    picture = np.stack([4 * columns, 5 * rows, 2 * (rows + columns)], -1).astype(np.uint8)
    data = numbered.encode("nut", "rawvideo", 1, size=(48, 64), pix_fmt=layout, picture=lambda _: picture)
    luma = np.asarray(Image.fromarray(picture).convert("L"), int)
    assert np.abs(read(data, 1, channels="gray").frames[0, 0].numpy() - luma).max() <= 2


def test_nearest_is_torchs_nearest_exact():
    first = rgb(next(iter(sequential(GOOD / "h264.mp4")))).transpose(2, 0, 1)[None]
    clip = read(GOOD / "h264.mp4", [0], size=(50, 300), fit="stretch", interpolation="nearest")
    assert np.array_equal(clip.frames, nearest(first, (50, 300)))


def test_the_frame_cache_keeps_each_kind_of_picture_apart(tmp_path):
    kinds = [
        {},
        {"channels": "gray"},
        DEPTH,
        {"interpolation": "nearest"},
        {"channels": "gray", "dtype": torch.float32},
    ]
    for _ in ("filling", "hitting"):
        for options in kinds:
            cached = read(depth_video(), 2, size=20, frame_cache=tmp_path, **options)
            assert np.array_equal(cached.frames, read(depth_video(), 2, size=20, **options).frames)
    assert len(
        [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 1000]
    ) == len(kinds)
