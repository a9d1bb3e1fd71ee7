"""Sampler and size functions: their arguments, and their randomness."""

import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import sureframe
from sureframe import VideoDataset, VideoLoader

import numbered
from truth import eventually, numbers, write

VIDEO = numbered.encode(frames=200, gop=2, size=(16, 64), options={"qp": "0"})
QUICK = {"isolate": False, "backends": "pyav"}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """A file that is read again and again takes another path through the engine than bytes do."""
    path = write(tmp_path_factory.mktemp("data") / "a.mp4", VIDEO)
    return [{"video": source, "side": 4 + row} for row, source in enumerate([path] * 6 + [VIDEO, b""])]


def global_draws(limit=200):
    return [random.randrange(limit), np.random.randint(limit), int(torch.randint(limit, ()))]


def seed_globals():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


def test_a_function_that_uses_the_global_generators_follows_the_seed_and_disturbs_nobody(rows):
    def transform(frames):
        return torch.tensor([*numbers(frames), *global_draws()])

    def run(sampler, seed=0):
        """Each row's frames and transform's draws, and what the training loop draws meanwhile."""
        seed_globals()
        dataset = VideoDataset(rows, sampler, transform=transform, seed=seed, workers=2, **QUICK)
        batches = []
        of_trainer = []
        for batch in VideoLoader(dataset, 2, shuffle=True):
            batches.append(batch.frames)
            of_trainer += [global_draws() for _ in range(200)]
        found = torch.cat(batches)
        return found[:, :3].tolist(), found[:, 3:].tolist(), of_trainer

    frames, of_transform, of_trainer = first = run(lambda info: global_draws())
    assert run(lambda info: global_draws()) == first
    assert len(set(map(tuple, frames))) == 8
    assert frames != of_transform
    assert run([0, 1, 2])[1:] == (of_transform, of_trainer)
    assert run(lambda info: global_draws(), seed=1)[0] != frames


@pytest.mark.parametrize(
    "function",
    [lambda info, row, rng: rng.integers(200, size=3), lambda info: global_draws()],
    ids=["rng", "global"],
)
def test_a_function_draws_the_same_in_any_loader_and_anew_in_each_epoch(rows, function):
    dataset = VideoDataset(rows[:7], function, seed=0, **QUICK)
    epochs = []
    for epoch in (0, 1):
        dataset.set_epoch(epoch)
        (ours,) = VideoLoader(dataset, 7, on_error="raise")
        (plain,) = DataLoader(dataset, 7)
        assert ours.indices.tolist() == plain["indices"].tolist() == [numbers(clip) for clip in ours.frames]
        epochs += ours.indices.tolist()
    assert len(set(map(tuple, epochs))) == 14


def test_a_size_function_gets_the_row_and_follows_the_seed(rows):
    def size(info, row, rng):
        return row["side"], rng.integers(8, 40) + 40 * random.randrange(5)

    def sizes(seed):
        (batch,) = VideoLoader(VideoDataset(rows[:7], 1, size=size, seed=seed, **QUICK), 7, collate="list")
        return [tuple(clip.shape[2:]) for clip in batch.frames]

    assert [height for height, _ in sizes(0)] == list(range(4, 11))
    assert sizes(0) == sizes(0) != sizes(1)


def test_outside_a_dataset_the_row_is_empty_and_the_generator_fresh():
    def function(info, row, rng):
        assert row == {}
        return rng.integers(200, size=8)

    first, second = (sureframe.sample(VIDEO, function, **QUICK).indices for _ in range(2))
    assert not first.equal(second)


def test_a_loader_calls_functions_in_the_users_thread_and_still_decodes_ahead(rows):
    threads = []

    def function(info):
        threads.append(threading.current_thread())
        return [0]

    dataset = VideoDataset([VIDEO] * 12, function, workers=1, **QUICK)
    batches = iter(VideoLoader(dataset, 2, on_error="raise", prefetch=3))
    next(batches)
    # With one worker, the calls for three batches came before the first decode.
    eventually(lambda: dataset.decoder.stats.samples["pyav"] >= 6)
    assert (len(list(batches)), threads) == (5, [threading.current_thread()] * 12)


def test_a_functions_error_ends_the_pass_as_itself(rows):
    with pytest.raises(ZeroDivisionError):
        list(VideoLoader(VideoDataset(rows, lambda info: 1 // 0, **QUICK), 2, shuffle=True))


def test_a_parameter_with_a_default_is_the_functions_own_unless_it_has_our_name(rows):
    assert numbers(VideoDataset(rows, lambda info, frame=9: [frame], **QUICK)[0]["frames"]) == [9]
    assert numbers(VideoDataset(rows, lambda info, row=None: [row["side"]], **QUICK)[0]["frames"]) == [4]


@pytest.mark.parametrize(
    "function", [lambda: 1, lambda info, rng: 1, lambda info, *, rng: 1, lambda info, row, rng, more: 1]
)
def test_a_function_of_other_arguments_is_refused(rows, function):
    for options in ({"sampler": function}, {"sampler": 1, "size": function}):
        with pytest.raises(ValueError, match=r"must take \(info\), \(info, row\) or \(info, row, rng\)"):
            VideoDataset(rows, **options)
