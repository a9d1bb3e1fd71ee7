"""What a clip says of itself: its sound's rate, its metadata for transformers, and its picture in a notebook."""

import base64
import dataclasses
import io
import re

import av
import pytest
import torch
from transformers import Qwen3VLVideoProcessor

import sureframe

import kinds
import numbered
from sounds import recording
from truth import GOOD, write

OWN = sureframe.Audio(channels=None)
MONO = recording("matroska", "flac", 22050, 1)
STEREO = recording("matroska", "flac", 8000, 1, levels=(1, 0.5))


def test_a_tracks_own_rate_is_reported_even_from_the_frame_cache(decoder, tmp_path):
    path = write(tmp_path / "a.mkv", STEREO)
    caching = decoder.with_options(audio=OWN, frame_cache=tmp_path / "cache")
    for _ in range(2):
        clip = caching.sample(path, 2)
        assert (clip.audio.shape, clip.audio_rate) == ((2, 8000), 8000)
    assert caching.sample(GOOD / "h264.mp4", 2).audio_rate is None


def test_a_batch_has_each_rows_rate(decoder):
    hearing = decoder.with_options(audio=sureframe.Audio(channels=2), size=(8, 8))
    batch = hearing.sample_batch([b"", MONO, STEREO, GOOD / "h264.mp4"], 2)
    assert batch.audio.shape == (4, 2, 22050)
    assert batch.audio_rates.tolist() == batch.audio_lengths.tolist() == [0, 22050, 8000, 0]


@pytest.mark.parametrize("times", [None, kinds.VARIABLE_TIMES])
def test_transformers_gets_the_true_times(decoder, times):
    video = numbered.encode(frames=len(kinds.VARIABLE_TIMES), times=times)
    frames = [1, 8, 15, 22]
    clip = decoder.sample(video, frames)
    inputs = Qwen3VLVideoProcessor()(
        videos=[clip.frames],
        video_metadata=[clip.video_metadata()],
        do_sample_frames=False,
        return_metadata=True,
    )
    (metadata,) = inputs["video_metadata"]
    assert metadata.timestamps == [times[frame] / 1000 if times else frame / 25 for frame in frames]
    assert metadata.sampled_fps == pytest.approx(4 / clip.info.duration, rel=1e-3)
    batch = decoder.sample_batch([video, b""], frames)
    assert batch.video_metadata(0) == clip.video_metadata()
    with pytest.raises(ValueError, match="row 1"):
        batch.video_metadata(1)


def test_a_slot_of_zeros_takes_its_neighbours_time_and_views_are_refused(decoder):
    clip = decoder.with_options(short="zeros").sample(
        GOOD / "h264.mp4", sureframe.Timestamps([-1, 0.2, 1, 9])
    )
    assert clip.video_metadata()["frames_indices"] == [5, 5, 25, 25]
    with pytest.raises(ValueError, match="Views"):
        decoder.sample(GOOD / "h264.mp4", sureframe.Views(sureframe.Window(2), 2)).video_metadata()


def figures(clip):
    """The number drawn in each picture of the filmstrip, and whether it is marked as masked."""
    found = []
    for image, caption in re.findall(r'base64,([^"]*)".*?<figcaption>(.*?)</figcaption>', clip._repr_html_()):
        with av.open(io.BytesIO(base64.b64decode(image))) as container:
            picture = next(container.decode()).to_ndarray(format="rgb24")
        found.append((numbered.read(picture)[0], "masked" in caption))
    return found


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "THWC", "dtype": torch.uint16},
        {"layout": "CTHW", "dtype": torch.float16, "mean": 2, "std": 9},
    ],
)
def test_a_notebook_shows_the_frames_and_marks_the_masked_ones(decoder, options):
    clip = decoder.with_options(**options).sample(GOOD / "h264.mp4", sureframe.Timestamps([0, 1, 9]))
    assert figures(clip) == [(0, False), (25, False), (39, True)]


def test_a_long_filmstrip_is_thinned_and_text_stays_text(decoder):
    clip = decoder.sample(GOOD / "h264.mp4", sureframe.Views(sureframe.Window(30), 4))
    assert len(figures(clip)) == 48
    assert "<script>" not in dataclasses.replace(clip, warnings=("<script>",))._repr_html_()
    assert dataclasses.replace(clip, frames=clip.frames.flatten())._repr_html_() is None
