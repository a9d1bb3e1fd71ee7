"""VideoLoader in one process."""

import itertools
import json
import os
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import sureframe
from sureframe import VideoDataset, VideoLoader
from sureframe.datasets.epochs.budget import Budget, FailureCount

from truth import class_folders, eventually, shown

BAD = {1, 2, 7, 12}
WHOLE = {"size": (48, 64), "backends": "pyav"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 14, BAD)


@pytest.fixture(scope="module")
def dataset(folder):
    with VideoDataset(folder, sureframe.Window(2), seed=0, **WHOLE) as shared:
        yield shared


def digest(batches):
    return [(batch.ids.tolist(), batch.indices.tolist(), int(batch.frames.sum())) for batch in batches]


def test_evaluation_counts_each_good_video_once_and_nothing_else(dataset):
    loader = VideoLoader(dataset, 4)
    batches = list(loader)
    assert [len(batch) for batch in batches] == [4, 4, 4, 4, 2]
    assert len(loader) == 5
    good = [row for batch in batches for row in batch.ids[batch.ok].tolist()]
    assert good == [row for row in range(18) if row not in BAD]
    assert not any(batch.frames[~batch.ok].any() for batch in batches)
    assert len(list(VideoLoader(dataset, 4, drop_last=True))) == 4


def test_a_replacement_has_its_own_label_and_is_visible(dataset):
    replaced = []
    for batch in VideoLoader(dataset, 4, shuffle=True):
        assert batch.ok.all()
        for place, row in enumerate(batch.ids.tolist()):
            assert shown(batch.frames[place]) == [(index, row) for index in batch.indices[place].tolist()]
            assert (batch.labels[place], batch.sources[place][-7:]) == (row >= 9, f"{row:03}.mp4")
            assert (batch.errors[place] is not None) == (batch.replaced[place] >= 0)
        replaced += batch.replaced[batch.replaced >= 0].tolist()
    assert sorted(replaced) == sorted(BAD)


def test_on_error_is_the_loaders_or_else_the_datasets_or_else_follows_the_order(folder, dataset):
    with pytest.raises(sureframe.VideoError, match=r"001\.mp4"):
        list(VideoLoader(dataset, 4, on_error="raise"))
    raising, masking = (
        VideoDataset(folder, 1, on_error=one, isolate=False, **WHOLE) for one in ("raise", "mask")
    )
    with pytest.raises(sureframe.VideoError, match=r"001\.mp4"):
        list(VideoLoader(raising, 4))
    loaders = [VideoLoader(raising, 18, on_error="replace"), VideoLoader(masking, 18, shuffle=True)]
    assert [next(iter(loader)).ok.sum() for loader in loaders] == [18, 14]


def test_batches_depend_on_seed_and_epoch_alone(folder, tmp_path):
    def epoch(seed=3, number=0, prefetch=None, **options):
        options |= {
            "transform": lambda frames: frames + torch.randint(9, ()),
            "quarantine": tmp_path,
            **WHOLE,
        }
        with VideoLoader(
            VideoDataset(folder, sureframe.Window(2), **options), 4, True, seed, prefetch=prefetch
        ) as loader:
            loader.set_epoch(number)
            return digest(loader)

    with_empty_ledger = epoch(workers=1, isolate=False)
    assert with_empty_ledger == epoch(workers=3, prefetch=4) == epoch(workers=2, isolate=False)
    assert epoch(seed=4, isolate=False) != with_empty_ledger != epoch(number=1, isolate=False)


def test_resuming_mid_epoch_gives_the_rest(dataset):
    loader = VideoLoader(dataset, 4, shuffle=True, seed=5)
    loader.set_epoch(2)
    whole = digest(loader)
    loader.set_epoch(2)
    done = digest(itertools.islice(loader, 2))
    state = json.loads(json.dumps(loader.state_dict()))
    resumed = VideoLoader(dataset, 4, shuffle=True)
    resumed.load_state_dict(state)
    resumed.set_epoch(2)
    assert done + digest(resumed) == whole
    resumed.set_epoch(3)
    assert len(list(resumed)) == 5
    with pytest.raises(ValueError, match="shuffle=True, and this loader False"):
        VideoLoader(dataset, 4).load_state_dict(state)


def test_prefetching_runs_ahead_by_a_bounded_amount(folder):
    with VideoDataset(list(folder.glob("dog/00*")) * 100, 1, **WHOLE) as dataset:
        batches = iter(VideoLoader(dataset, 4, prefetch=2))
        next(batches)
        eventually(lambda: dataset.decoder.stats.samples["pyav"] >= 12)
        batches.close()
        assert dataset.decoder.stats.samples["pyav"] == 12


def test_a_transform_may_return_two_pathways(folder):
    with VideoDataset(folder, 8, transform=lambda frames: [frames[::4], frames], **WHOLE) as dataset:
        for batch in VideoLoader(dataset, 1, max_failures=1):
            slow, fast = batch.to(torch.float32).frames
            assert (slow.shape[:2], fast.shape[:2], bool(fast.any())) == ((1, 2), (1, 8), bool(batch.ok))


def test_each_epoch_ends_with_one_event(dataset, events):
    list(VideoLoader(dataset, 4, shuffle=True))
    (event,) = events("epoch_end")
    assert (event["samples"], event["failures"]) == ({"pyav": 18}, {"not_video": 4})
    assert (event["quarantined"], event["replaced"], event["degraded"], event["wait_seconds"] > 0) == (
        4,
        4,
        0,
        True,
    )


def test_with_a_seed_each_shuffled_pass_is_the_next_epoch_unless_one_is_chosen(folder):
    dataset = VideoDataset(folder, sureframe.Window(2), seed=0, isolate=False, **WHOLE)
    loader = VideoLoader(dataset, 3, shuffle=True)

    def first_batch():
        return digest(itertools.islice(loader, 1))

    passes = [digest(loader)[:1], first_batch(), first_batch()]
    assert (passes[0] != passes[1] != passes[2] != passes[0], loader.epoch) == (True, 2)
    for chooser in (loader, dataset):
        for epoch in (2, 0, 0):
            chooser.set_epoch(epoch)
            assert first_batch() == passes[epoch]
        assert first_batch() == passes[1]
    dataset.set_epoch(0)
    loader.set_epoch(2)
    assert first_batch() == passes[2]


def test_with_a_seed_a_pass_in_a_fixed_order_repeats(dataset):
    loader = VideoLoader(dataset, 9)
    assert digest(loader) == digest(loader)


def test_a_state_from_after_a_pass_starts_the_next_unless_its_epoch_is_set_again(dataset):
    loader = VideoLoader(dataset, 9, shuffle=True)
    list(loader)
    state = loader.state_dict()
    following = digest(loader)
    loader.load_state_dict(state)
    assert digest(loader) == following
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert (digest(loader), digest(loader)) == ([], following)


def test_a_forked_child_cant_go_on_with_its_parents_pass(dataset):
    batches = iter(VideoLoader(dataset, 2))
    next(batches)
    child = os.fork()
    if not child:
        try:
            next(batches)
        except RuntimeError as error:
            os._exit(0 if "parent process" in str(error) else 1)
        finally:
            os._exit(1)
    assert (os.waitpid(child, 0)[1], len(list(batches))) == (0, 8)


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_wrong_root_stops_at_once(tmp_path, shuffle):
    steps = 0
    with VideoDataset(
        [f"{row}.mp4" for row in range(10_000)], 1, root=tmp_path, isolate=False, **WHOLE
    ) as dataset:
        with pytest.raises(sureframe.FailureBudgetExceeded, match=rf"missing \(24\).*{tmp_path}"):
            for _ in VideoLoader(dataset, 8, shuffle):
                steps += 1
        assert steps == 2
        assert len(list(itertools.islice(VideoLoader(dataset, 8, max_failures=1.0), 40))) == 40


def test_a_dataset_with_nothing_good_stops_however_small():
    with pytest.raises(sureframe.FailureBudgetExceeded, match="empty"):
        list(VideoLoader(VideoDataset([b""] * 3, 1, isolate=False, **WHOLE), 2, shuffle=True))


@pytest.mark.parametrize(("share", "stops"), [(0.08, False), (0.13, True)])
def test_the_budget_is_not_tripped_by_chance(share, stops):
    for seed in range(30):
        budget = Budget(0.1, 2000, shuffled=True)
        tally = FailureCount()
        verdicts = []
        for batch in np.random.default_rng(seed).permutation(np.arange(2000) < 2000 * share).reshape(-1, 8):
            tally.add(8, +Counter(damaged=int(batch.sum())))
            verdicts.append(budget.is_exceeded(tally))
        assert any(verdicts) == stops


def test_a_mount_that_dies_late_in_an_epoch_stops_it():
    tally = FailureCount()
    tally.add(500_000, {})
    tally.add(64, {"unreachable": 50}, excused=14)
    assert Budget(0.1, 10**6, shuffled=True).is_exceeded(tally)


def test_a_bad_row_that_a_sampler_draws_again_and_again_counts_once(folder):
    rows = VideoDataset([folder / "cat" / "000.mp4", folder / "absent.mp4"], 1, isolate=False, **WHOLE)
    assert all(batch.ok.all() for batch in VideoLoader(rows, 8, sampler=[1, 0] * 12))


def test_rows_that_failed_at_listing_are_replaced_and_dont_count_against_the_budget(folder):
    good = (folder / "cat" / "000.mp4").read_bytes()
    dataset = VideoDataset([{"video": None}] * 300 + [{"video": good}], 1, isolate=False, **WHOLE)
    loader = VideoLoader(Subset(dataset, range(270, 301)), 8, shuffle=True)
    assert [row for batch in loader for row in batch.ids[batch.ok].tolist()] == [300] * 31
    assert loader.summary["replaced"] == 30
