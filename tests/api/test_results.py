"""What a Clip and a Batch offer besides their tensors."""

import pytest
import torch

import sureframe

from truth import GOOD

H264 = GOOD / "h264.mp4"


@pytest.fixture(scope="module")
def plain():
    return sureframe.Decoder(backends=["pyav"], isolate=False)


def test_a_batch_has_each_rows_crop(plain):
    decoder = plain.with_options(crop=sureframe.RandomResizedCrop(32, flip=0.5))
    samplers = [sureframe.Window(2, seed=seed) for seed in range(6)]
    batch = decoder.sample_batch([H264] * 6 + [b"<html>"], [*samplers, samplers[0]])
    clips = [decoder.sample(H264, sampler) for sampler in samplers]
    assert batch.boxes.tolist() == [*(list(clip.box) for clip in clips), [-1] * 4]
    assert batch.flipped.tolist() == [*(clip.flipped for clip in clips), False] and batch.flipped.any()
    assert batch.to("meta").boxes.is_meta
    windows = next(decoder.windows(H264, 2, batch_size=3))
    assert (
        windows.boxes.shape == (3, 4)
        and (windows.boxes == windows.boxes[0]).all()
        and windows.boxes.min() >= 0
    )


def test_a_batch_is_indexed_by_name(plain):
    batch = plain.sample_batch([H264], 2)
    batch.columns["caption"] = ["a cat"]
    assert batch["frames"] is batch.frames and batch["caption"] == ["a cat"]
    assert "mask" in batch and "to" not in batch
    assert torch.equal(batch["boxes"], torch.full((1, 4), -1))
    with pytest.raises(KeyError, match="it has frames"):
        batch["video"]
    with pytest.raises(TypeError, match="can't be unpacked"):
        _frames, _labels = batch
