"""A track's own rate and channels, among files that differ in both."""

import pytest
import torch
from torch.utils.data import DataLoader

import sureframe
from sureframe import Audio, VideoDataset, VideoLoader, VideoStream, Views, Window

from sounds import recording
from truth import write

USUAL = {"size": (8, 8), "isolate": False, "backends": "pyav"}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    mono = write(folder / "mono.mkv", recording("matroska", "flac", 22050, 1))
    stereo = write(folder / "stereo.mkv", recording("matroska", "flac", 8000, 1, levels=(1, 0.5)))
    return [mono, stereo]


@pytest.mark.parametrize("kind", [VideoDataset, VideoStream])
def test_own_channels_are_listed_and_never_stacked(paths, kind):
    dataset = kind(paths, 2, audio=Audio(channels=None), **USUAL)
    with pytest.raises(ValueError, match="channels=None"):
        VideoLoader(dataset, batch_size=2)
    with pytest.raises(ValueError, match="channels=None"):
        next(iter(DataLoader(dataset)))
    (batch,) = VideoLoader(dataset, batch_size=2, collate="list")
    assert [sound.shape for sound in batch.audio] == [(1, 22050), (2, 8000)]


def test_sample_batch_refuses_own_channels_even_if_they_agree(paths):
    with pytest.raises(ValueError, match="channels=None"):
        sureframe.Decoder(audio=Audio(channels=None), **USUAL).sample_batch(paths[:1] * 2, 2)


@pytest.mark.parametrize("kind", [VideoDataset, VideoStream])
def test_own_rates_are_told_by_either_loader(paths, kind):
    dataset = kind(paths, 2, audio=Audio(), **USUAL)
    (ours,) = VideoLoader(dataset, batch_size=2)
    (plain,) = DataLoader(dataset, batch_size=2)
    assert ours.audio_rates.tolist() == plain["audio_rate"].tolist() == [22050, 8000]
    assert torch.equal(ours.audio, plain["audio"])


def test_a_streams_item_has_the_length_of_each_views_sound(paths):
    sampler = Views(Window(5), 2, independent=True)
    (item,) = VideoStream(paths[1:], sampler, audio=Audio(), **USUAL)
    assert item["audio_length"].tolist() == [item["audio"].shape[-1]] * 2
