"""A loader takes several independent draws from each decode, and spreads them over its batches."""

import itertools
from collections import defaultdict

import pytest
import torch

import sureframe
from sureframe import RandomResizedCrop, VideoDataset, VideoLoader, Window

import numbered
from sounds import with_sound
from truth import shown

SIZE = (16, 64)
USUAL = {"isolate": False, "backends": "pyav", "seed": 0}


@pytest.fixture(scope="module")
def videos():
    return [numbered.encode(frames=60, clip=row, size=SIZE, options={"qp": "0"}) for row in range(4)]


def test_each_decode_gives_its_draws_in_different_batches_a_few_steps_apart(videos):
    rows = [(videos[row % 4], row) for row in range(48)]
    with VideoDataset(rows, Window(2), size=SIZE, seed=0, workers=1, backends="pyav") as dataset:
        loader = VideoLoader(dataset, 4, shuffle=True, repeats=3)
        draws = defaultdict(list)
        for step, batch in enumerate(loader):
            for row, label, frames, indices in zip(
                batch.ids, batch.labels, batch.frames, batch.indices, strict=True
            ):
                assert shown(frames) == [(index, label % 4) for index in indices.tolist()]
                draws[int(row)].append((step, int(indices[0])))
        assert (len(loader), step + 1, dataset.decoder.stats.samples) == (36, 36, {"pyav": 48})
    steps = [sorted({step for step, _ in found}) for found in draws.values()]
    assert [len(found) for found in steps] == [3] * 48
    assert max(found[-1] - found[0] for found in steps) <= 16
    assert len({tuple(found) for found in steps}) > 24  # Rows don't stay with their neighbours.
    assert sum(len({first for _, first in found}) == 3 for found in draws.values()) >= 40


def test_each_draw_has_its_own_crop_sound_and_transform():
    def with_chance(frames):
        return {"frames": frames, "chance": torch.rand(())}

    video = with_sound("mp4", "aac", noise=0.3)
    crop = RandomResizedCrop(16, flip=0.5)
    dataset = VideoDataset([video], Window(2), crop=crop, audio=8000, transform=with_chance, **USUAL)
    batches = list(VideoLoader(dataset, repeats=3))
    assert len({tuple(batch.boxes[0].tolist()) for batch in batches}) == 3
    assert len({batch.frames["chance"].item() for batch in batches}) == 3
    assert len({batch.audio.sum().item() for batch in batches}) == 3
    for batch in batches:
        alone = sureframe.sample(video, batch.indices[0].tolist(), audio=8000, isolate=False)
        assert torch.allclose(batch.audio[0], alone.audio, atol=1e-3)


@pytest.mark.parametrize("kind", [VideoDataset, sureframe.VideoStream])
def test_floats_and_masked_rows_are_as_in_any_batch(videos, kind):
    options = {"size": SIZE, "dtype": torch.bfloat16, "mean": 0.4, "std": 0.2, "layout": "CTHW", "workers": 1}
    rows = [videos[0], b"<html>", videos[1]]
    with VideoLoader(
        kind(rows, Window(3), **options), 3, on_error="mask", max_failures=1, repeats=2
    ) as loader:
        batches = list(loader)
        for batch in batches:
            sources = [rows[row] for row in batch.ids]
            wanted = [[max(0, index) for index in indices] for indices in batch.indices.tolist()]
            assert batch.frames.equal(loader.dataset.decoder.sample_batch(sources, wanted).frames)
    assert [sorted(batch.ok.tolist()) for batch in batches] == [[False, True, True]] * 2


@pytest.mark.parametrize("collate", ["stack", "list"])
def test_a_part_of_a_batch_that_is_kept_is_never_overwritten(videos, collate):
    dataset = VideoDataset(videos * 3, Window(8), size=(64, 256), **USUAL)
    loader = VideoLoader(dataset, 2, repeats=2, prefetch=1, collate=collate)
    kept = []
    for step, batch in enumerate(loader):
        if step % 3 == 0:
            kept.append((batch.frames[1][2:].numpy(), batch.frames[1][2:].clone()))
    assert [bool((view == copy.numpy()).all()) for view, copy in kept] == [True] * 4


def test_a_bad_row_counts_once_and_each_of_its_draws_is_replaced(videos):
    dataset = VideoDataset([b"<html>", *videos], Window(2), size=SIZE, **USUAL)
    loader = VideoLoader(dataset, 2, shuffle=True, repeats=2, max_failures=0.25)
    batches = list(loader)
    assert torch.cat([batch.ok for batch in batches]).tolist() == [True] * 10
    assert torch.cat([batch.replaced for batch in batches]).tolist().count(0) == 2
    assert (loader.summary["quarantined"], loader.summary["replaced"]) == (1, 1)


def test_repeats_are_refused_where_they_would_be_copies_or_change_mid_epoch(videos):
    with pytest.raises(ValueError, match="nothing is random"):
        VideoLoader(VideoDataset(videos, 2, size=SIZE, **USUAL), repeats=2)
    dataset = VideoDataset(videos, Window(2), size=SIZE, **USUAL)
    loader = VideoLoader(dataset, repeats=2)
    list(itertools.islice(loader, 1))
    with pytest.raises(ValueError, match="repeats=2, and this loader 3"):
        VideoLoader(dataset, repeats=3).load_state_dict(loader.state_dict())
