"""Public files that trip other decoders. They are read from beside the checkout, when they are there."""

import csv
import random

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as vision

import sureframe

from truth import REAL, difference, needs_dali, needs_real_files, rgb, sequential

pytestmark = needs_real_files
ROWS = (
    list(csv.DictReader((REAL / "INDEX.tsv").read_text().splitlines(), delimiter="\t"))
    if REAL.is_dir()
    else []
)


@pytest.fixture(scope="module")
def decoder(backends):
    with sureframe.Decoder(layout="THWC", backends=backends, index_cache=False, hdr="keep") as shared:
        yield shared


def over_black(frame):
    """The one file with alpha is a GIF, whose pixels are opaque or transparent."""
    if frame.format.name != "bgra":
        return rgb(frame)
    return rgb(frame) * (frame.to_ndarray()[..., 3:] > 0)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["file"])
def test_real_file_gives_the_frames_of_a_sequential_decode(decoder, row):
    path, count = REAL / row["file"], int(row["frames"])
    if not count:
        with pytest.raises(sureframe.VideoError):
            decoder.probe(path)
        return
    request = [0, count - 1, *random.Random(0).choices(range(count), k=4)]
    request = list(range(count)) if int(row["corrupt_frames"]) else request
    clip = decoder.sample(path, request)
    info = clip.info
    if int(row["corrupt_frames"]):
        # A frame that won't decode keeps its number, so there may be one more than a plain decode shows.
        assert info.num_frames - count in (0, 1)
        assert clip.warnings
        assert not clip.mask.all()
    else:
        assert (info.num_frames, clip.warnings) == (count, ())
        assert clip.mask.all()
    frames = {n: over_black(frame) for n, frame in enumerate(sequential(path, info.stream)) if n in request}
    for number, found in zip(clip.indices[clip.mask].tolist(), clip.frames[clip.mask], strict=True):
        expected = np.rot90(frames[number], info.rotation // 90)[:, :: -1 if info.mirrored else 1]
        if expected.shape == found.shape and clip.backend == "pyav":
            assert np.array_equal(found, expected)
        elif expected.shape == found.shape or not info.variable_size:
            planes = torch.from_numpy(expected.copy()).permute(2, 0, 1)[None].float()
            scaled = torch.nn.functional.interpolate(planes, found.shape[:2], mode="bilinear", antialias=True)
            assert difference(found, scaled[0].permute(1, 2, 0)).mean() < 3


@pytest.mark.parametrize(
    "name", [row["file"] for row in ROWS if row["file"].startswith(("tv_", "mma_", "mde_"))]
)
def test_default_resize_is_close_to_torchvisions_on_real_footage(name):
    full, small = (
        sureframe.sample(REAL / name, 3, size=size, backends="pyav").frames for size in (None, 200)
    )
    assert difference(small, vision.resize(full, 200)).mean() < 1.5


@needs_dali
@pytest.mark.parametrize("name", ["exo_bear-vp9-odd-dimensions.webm", "mde_100_0306.AVI"])
@pytest.mark.parametrize("size", [None, 100])
def test_dali_agrees_with_pyav_on_real_footage(name, size):
    dali, pyav = (
        sureframe.sample(REAL / name, 8, size=size, backends=backend) for backend in ("dali-cpu", "pyav")
    )
    assert dali.backend == "dali-cpu"
    assert difference(dali.frames, pyav.frames).mean() < 2
