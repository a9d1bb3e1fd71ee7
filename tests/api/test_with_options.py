"""A decoder from with_options equals one that was made with those options, and shares the original's workers."""

import pickle

import pytest
import torch

import sureframe
from sureframe.api.decoder import reader_of

from truth import BROKEN, GOOD, numbers

H264 = GOOD / "h264.mp4"
FIRST = {"size": 64, "crop": 48, "backends": ["pyav"], "workers": 1}


@pytest.fixture
def original():
    with sureframe.Decoder(**FIRST) as decoder:
        yield decoder


def processes(decoder):
    pools = reader_of(decoder).engine.runtime.scheduler._pools.values()
    return [worker._connection.process for pool in pools for worker in pool.workers]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop": 32},
        {"size": None, "crop": None},
        {"size": (30, 50), "crop": None, "fit": "pad", "layout": "CTHW"},
        {"dtype": torch.float32, "mean": 0.5, "audio": 8000},
    ],
    ids=str,
)
def test_it_gives_what_a_new_decoder_gives_and_leaves_the_original_alone(original, options):
    before = original.sample(H264, 4).frames
    expected = sureframe.Decoder(**FIRST | options, isolate=False).sample(H264, 4)
    derived = original.with_options(**options)
    for _ in range(3):  # The later reads use the kept file.
        assert torch.equal(derived.sample(H264, 4).frames, expected.frames)
        assert torch.equal(derived.sample_batch([H264], 4).frames[0], expected.frames)
        assert torch.equal(original.sample_batch([H264], 4).frames[0], before)
    assert (derived.sample(H264, 4).audio is None) == (expected.audio is None)
    assert len(processes(original)) == 1


def test_options_add_up_over_several_calls(original):
    derived = original.with_options(dtype=torch.float16).with_options(layout="THWC").with_options(std=2)
    frames = derived.sample(H264, 2).frames
    assert (frames.shape, frames.dtype) == ((2, 48, 48, 3), torch.float16) and 0.4 < frames.max() <= 0.5


def test_the_ledger_and_the_statistics_are_shared(original):
    derived = original.with_options(crop=32)
    bad = next(BROKEN.iterdir())
    with pytest.raises(sureframe.VideoError):
        derived.sample(bad, 2)
    with pytest.raises(sureframe.VideoError) as raised:
        original.sample(bad, 2)
    assert raised.value.quarantined_at is not None
    assert original.stats == derived.stats and original.stats.failures.total() == 2


def test_a_tighter_limit_holds_for_a_kept_file_and_blames_nothing(original):
    for _ in range(3):
        original.sample(H264, [0])
    with pytest.raises(sureframe.VideoError, match="too_large"):
        original.with_options(max_frames=5).sample(H264, [0])
    assert original.sample(H264, [0]).mask.all()


def test_only_the_original_ends_the_workers(original):
    with original.with_options(size=None, crop=None) as derived:
        derived.sample(H264, 2)
    (process,) = processes(original)
    assert process.alive
    with pickle.loads(pickle.dumps(derived)) as copy:
        assert numbers(copy.sample(H264, [3]).frames) == [3]
        (own,) = processes(copy)
    assert process.alive and not own.alive
    original.close()
    assert not process.alive


@pytest.mark.parametrize(
    "name", ["workers", "isolate", "timeout", "backends", "quarantine", "storage_options"]
)
def test_what_is_shared_is_refused_by_name(original, name):
    with pytest.raises(TypeError, match=f"can't change {name}="):
        original.with_options(**{name: None})


def test_new_options_are_checked_together_with_the_kept_ones(original, tmp_path):
    with pytest.raises(ValueError, match="size=64 is not allowed"):
        original.with_options(crop=sureframe.RandomResizedCrop(32))
    cached = original.with_options(frame_cache=tmp_path)
    with pytest.raises(ValueError, match="frame_cache is not allowed"):
        cached.with_options(crop=sureframe.RandomCrop(32))
    assert cached.with_options(crop=sureframe.RandomCrop(32), frame_cache=None).sample(H264, 2).box
