"""Independent views: each has its own frames, crop, flip and sound, from one decode."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as vision

import sureframe
from sureframe import AtFps, RandomResizedCrop, Uniform, Views, Window
from sureframe.options.settings import make_settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine
from sureframe.sampling.request import SampleRequest, checked, independent_views

import sounds
from truth import GOOD, difference, numbers

VIDEO = GOOD / "h264.mp4"
CROP = RandomResizedCrop(48, scale=(0.3, 1), flip=0.5)


def sample(sampler, source=VIDEO, **options):
    return sureframe.sample(source, sampler, isolate=False, **options)


def read(request, source=VIDEO, **options):
    engine = Engine(make_settings(isolate=False, **options))
    with engine.open(source, CallOptions()) as video:
        return engine.run(video.sample(SampleRequest(request, entropy=3)))


def test_each_view_shows_its_own_frames_in_its_own_box():
    clip = sample(Views(Window(3, 2, seed=1), 6, independent=True), crop=CROP)
    whole = sample(40).frames
    assert len(set(clip.box)) == 6
    assert set(clip.flipped) == {False, True}
    assert len(set(clip.indices[:, 0].tolist())) > 3
    for frames, indices, box, flipped in zip(clip.frames, clip.indices, clip.box, clip.flipped, strict=True):
        expected = vision.resized_crop(whole[indices], *box, [48, 48])
        assert difference(frames, expected.flip(-1) if flipped else expected).mean() < 2


def test_views_within_views_cannot_both_be_independent():
    with pytest.raises(ValueError, match="multiply their k"):
        Views(Views(Window(2), 2, independent=True), 2, independent=True)


def test_the_first_view_is_the_plain_read():
    plain = sample(Window(3, seed=5), crop=CROP)
    views = sample(Views(Window(3, seed=5), 2, independent=True), crop=CROP)
    assert views.frames[0].equal(plain.frames)
    assert (views.box[0], views.flipped[0]) == (plain.box, plain.flipped)


def test_views_that_overlap_decode_no_picture_twice(pictures_decoded):
    sureframe.probe(VIDEO, isolate=False)
    pictures_decoded.clear()
    clip = sample(Views(Window(20, seed=0), 4, independent=True), workers=1)
    assert [numbers(view) for view in clip.frames] == clip.indices.tolist()
    assert len(pictures_decoded) == len(set(pictures_decoded))


@pytest.mark.parametrize(
    "sampler", [Uniform(3), Window(3, at="center"), AtFps(2), Views(Window(2), 3)], ids=repr
)
def test_a_fixed_sampler_keeps_its_frames_and_only_the_crops_differ(sampler):
    clip = sample(Views(sampler, 2, independent=True), crop=CROP)
    assert clip.indices.tolist() == [sample(sampler).indices.tolist()] * 2
    assert not clip.frames[0].equal(clip.frames[1]) or clip.box[0] == clip.box[1]


def test_each_view_has_the_sound_under_its_own_frames():
    video = sounds.with_sound("mp4", "aac", noise=0.2)
    found = read(Views(Window(5), 3, independent=True), video, audio=8000)
    assert found.audio_length == (1600, 1600, 1600)
    for number in range(3):
        view = found.view(number)
        alone = sample(view.indices.tolist(), video, audio=8000)
        assert np.array_equal(view.audio, alone.audio)
        assert numbers(view.pixels) == view.indices.tolist()


def test_a_batch_has_a_box_a_flip_and_a_length_of_sound_for_each_view():
    sources = [b"", sounds.with_sound("mp4", "aac")]
    with sureframe.Decoder(crop=CROP, audio=8000, isolate=False, dtype=torch.float32) as decoder:
        views = Views(Window(5, seed=2), 3, independent=True)
        batch = decoder.sample_batch(sources, views)
        clip = decoder.sample(sources[1], views)
    assert batch.boxes.tolist() == [[[-1] * 4] * 3, [list(box) for box in clip.box]]
    assert batch.flipped.tolist() == [[False] * 3, list(clip.flipped)]
    assert batch.audio_lengths.tolist() == [[0] * 3, [1600] * 3]
    assert batch.audio[1].equal(clip.audio)
    assert batch.frames[1].equal(clip.frames)


def test_a_function_is_called_for_each_view_with_draws_of_its_own():
    def any_frames(info, row, rng):
        return rng.integers(info.num_frames, size=3)

    found = read(independent_views(checked(any_frames), 4))
    assert len({tuple(view) for view in found.indices.tolist()}) == 4
    assert found.indices[0].tolist() == read(checked(any_frames)).indices.tolist()

    lengths = iter([2, 3])
    with pytest.raises(ValueError, match="same number of slots"):
        read(independent_views(checked(lambda info: next(lengths)), 2))


def test_all_views_together_are_held_to_the_limit_on_bytes():
    with pytest.raises(sureframe.SureframeError, match="max_output_bytes"):
        sample(Views(AtFps(25), 3, independent=True), crop=8, max_output_bytes=100 * 3 * 8 * 8)
