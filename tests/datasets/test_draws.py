"""Samplers of rows, seeds, transform workers, ragged batches and skipped clips."""

import itertools
import json
import os
import random
import signal
import traceback

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import sureframe
from sureframe import VideoDataset, VideoLoader, Window

import numbered
from sounds import with_sound
from truth import GOOD, numbers, shown, write

LONG = [
    numbered.encode(frames=200, clip=clip, size=(48, 64), options={"preset": "ultrafast"})
    for clip in range(4)
]
SHORT = numbered.encode(frames=3, clip=9, size=(48, 64))


def dataset(sources=LONG, sampler=None, **options):
    return VideoDataset(
        sources, sampler or Window(1), **{"size": (48, 64), "isolate": False, "seed": 0, **options}
    )


def draws(loader):
    """The (frame, clip) in each row's first slot."""
    return [pair for batch in loader for pair in shown(batch.frames[:, 0])]


def noisy(frames):
    return {
        "frames": frames.to(torch.bfloat16).flip(-1),
        "noise": torch.rand(1) + random.random() + np.random.rand(),
    }


def test_each_draw_of_a_row_is_new_and_the_first_is_as_without_a_sampler():
    found = draws(VideoLoader(dataset(), 2, sampler=[1, 0, 1, 1, 1]))
    assert [clip for _, clip in found] == [1, 0, 1, 1, 1]
    assert (len(set(found)), found[1::-1]) == (5, draws(VideoLoader(dataset(), 2))[:2])


def test_a_batch_sampler_sets_each_batchs_rows():
    loader = VideoLoader(dataset(), batch_sampler=[[3], [0, 1, 2], [-1, 0]])
    assert (len(loader), [batch.ids.tolist() for batch in loader]) == (3, [[3], [0, 1, 2], [3, 0]])
    with pytest.raises(ValueError, match="batch_sampler"):
        VideoLoader(dataset(), 2, batch_sampler=[[0]])


def test_subsets_and_concatenations_keep_each_datasets_own_options():
    first = dataset(
        [{"video": data, "label": n, "note": f"n{n}"} for n, data in enumerate(LONG)], [5], columns=["note"]
    )
    second = dataset([(LONG[3], 7)], [9])
    (batch,) = VideoLoader(Subset(ConcatDataset([Subset(first, [2, 1]), second]), [2, 0, 1]), 3)
    assert (shown(batch.frames[:, 0]), batch.labels.tolist()) == ([(9, 3), (5, 2), (5, 1)], [7, 2, 1])
    assert (batch.ids.tolist(), batch.columns) == ([4, 2, 1], {"note": [None, "n2", "n1"]})
    assert len(set(draws(VideoLoader(Subset(dataset(), [1, 1, 1]), 2)))) == 3


def test_a_dataset_that_the_loader_would_misread_is_refused():
    class Own(VideoDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["frames"]

    class Named(VideoDataset):
        name = "a subclass that leaves its items alone"

    assert len(VideoLoader(Named(LONG, 1, crop=8))) == 4
    with pytest.raises(ValueError, match="__getitem__"):
        VideoLoader(Subset(Own(LONG, 1, crop=8), [0]))
    with pytest.raises(ValueError, match="not a mask"):
        VideoLoader(Subset(dataset(), np.arange(4) > 1))


def test_a_share_that_wraps_around_is_still_an_evaluation():
    rows = dataset([LONG[0], b"", LONG[2]])
    share = DistributedSampler(rows, num_replicas=2, rank=1, shuffle=False)
    (batch,) = VideoLoader(rows, 2, sampler=share, distributed=False)
    assert (batch.ids.tolist(), batch.ok.tolist()) == ([1, 0], [False, True])


def test_a_replacement_never_comes_from_outside_the_split():
    rows = dataset([b"", *LONG])
    for loader in (
        VideoLoader(rows, 2, sampler=SubsetRandomSampler([0, 3]), max_failures=1),
        VideoLoader(Subset(rows, [0, 3]), 2, shuffle=True, max_failures=1),
    ):
        assert [clip for _, clip in draws(loader)] == [2, 2]


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("own_generator", [True, False])
def test_resuming_is_exact_with_a_sampler(seed, own_generator):
    def loader():
        generator = torch.Generator().manual_seed(5) if own_generator else None
        sampler = WeightedRandomSampler([1, 2, 3, 4, 5], 8, generator=generator)
        return VideoLoader(dataset([b"", *LONG], seed=seed), 2, sampler=sampler, max_failures=1)

    whole, resumed = loader(), loader()
    list(whole)
    whole.set_epoch(1)
    batches = iter(whole)
    next(batches)
    resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    assert draws(resumed) == draws(batches) != []
    for one in (whole, resumed):
        one.set_epoch(2)
    assert (draws(resumed) == draws(whole)) == (seed is not None)


def test_with_no_seed_each_pass_is_new_and_follows_torchs_generator():
    rows = VideoDataset(LONG, Window(1), size=(48, 64), isolate=False)
    for one_pass in (
        lambda: draws(VideoLoader(rows, 2, shuffle=True)),
        lambda: [shown(item["frames"]) for item in rows],
    ):
        torch.manual_seed(1)
        first, second = one_pass(), one_pass()
        torch.manual_seed(1)
        assert one_pass() == first != second


def test_with_no_seed_a_state_from_the_end_of_a_pass_starts_a_new_one():
    loader = VideoLoader(dataset(seed=None), 2)
    list(loader)
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 2


def test_transform_workers_give_the_same_batches_and_leave_the_trainers_random_state_alone():
    def transform(frames):
        return {**noisy(frames), "process": torch.tensor(os.getpid())}

    rows, state = dataset([*LONG, b""], transform=transform), torch.get_rng_state()
    here, there = (list(VideoLoader(rows, 2, transform_workers=count, max_failures=1)) for count in (0, 2))
    for one, other in zip(here, there, strict=True):
        assert [one.frames[key].equal(other.frames[key]) for key in ("frames", "noise")] == [True, True]
        assert os.getpid() not in other.frames["process"]
    assert torch.get_rng_state().equal(state)
    with pytest.raises(ProcessLookupError):
        os.kill(int(there[0].frames["process"][0]), 0)


def test_an_error_in_a_transform_worker_arrives_with_its_traceback():
    def broken_transform(frames):
        raise KeyError("no such key")

    with pytest.raises(KeyError, match="no such key") as caught:
        list(VideoLoader(dataset(transform=broken_transform), transform_workers=1))
    assert "in broken_transform" in "".join(traceback.format_exception(caught.value))


def test_a_transform_worker_that_is_killed_is_replaced(tmp_path):
    def dies_once(frames):
        if not (tmp_path / "died").exists():
            write(tmp_path / "died", b"")
            os.kill(os.getpid(), 9)
        return frames

    assert draws(VideoLoader(dataset(transform=dies_once), 2, transform_workers=1)) == draws(
        VideoLoader(dataset(), 2)
    )


def test_a_ragged_batch_keeps_each_clips_length_and_size():
    rows = dataset([SHORT, b"", GOOD / "h264.mp4"], sureframe.AtFps(25), size=None)
    (batch,) = VideoLoader(rows, 3, collate="list", max_failures=1)
    batch = batch.to(torch.float32)
    assert [tuple(frames.shape) for frames in batch.frames] == [
        (3, 3, 48, 64),
        (0, 3, 48, 64),
        (40, 3, 144, 256),
    ]
    assert [indices.tolist() for indices in batch.indices] == [[0, 1, 2], [], list(range(40))]
    assert (batch.ok.tolist(), numbers(batch.frames[2]), batch.infos[1]) == (
        [True, False, True],
        list(range(40)),
        None,
    )


@pytest.mark.parametrize("sampler", [Window(4), sureframe.Uniform(4), sureframe.AtFps(25, 4)])
def test_a_short_clip_is_skipped_without_blame_or_cost_to_the_budget(sampler):
    rows = dataset([SHORT, LONG[0], SHORT], sampler, short="skip")
    (batch,) = VideoLoader(rows, 3, max_failures=0)
    assert ([error and error.reason for error in batch.errors], rows.decoder.quarantine.entries(None)) == (
        ["too_short", None, "too_short"],
        [],
    )
    with pytest.raises(sureframe.FailureBudgetExceeded, match=r"none of.*too_short"):
        list(VideoLoader(Subset(rows, [0, 2]), 3))


def test_a_plain_dataloader_replaces_bad_rows_with_their_own_columns():
    rows = [{"video": data, "note": str(n)} for n, data in enumerate([*LONG[:2], b""])]
    (batch,) = DataLoader(dataset(rows, on_error="replace", columns=["note"]), 3)
    clips = [clip for _, clip in shown(batch["frames"][:, 0])]
    assert (batch["ok"].all(), batch["id"].tolist(), batch["note"]) == (True, clips, list(map(str, clips)))


def test_files_that_the_ledger_knows_to_be_bad_dont_count(tmp_path):
    loader = VideoLoader(dataset([b"", b"<html>", *LONG], quarantine=tmp_path), 6, max_failures=0)
    with pytest.raises(sureframe.FailureBudgetExceeded):
        list(loader)
    assert [batch.ok.sum() for batch in loader] == [4]


def test_views_of_a_random_sampler_are_independent_draws_within_its_segments():
    sampler = sureframe.Uniform(4, "random", seed=1)
    clip = sureframe.sample(LONG[0], sureframe.Views(sampler=sampler, k=3))
    assert [numbers(view) for view in clip.frames] == clip.indices.tolist()
    assert (len(clip.indices.unique(dim=0)), (clip.indices // 50).tolist()) == (3, [[0, 1, 2, 3]] * 3)


@pytest.mark.parametrize("seed", [0, None])
def test_a_samplers_own_epoch_is_followed_or_advanced(seed):
    torch.manual_seed(0)  # Two fresh draws may be the same window by chance.
    sampler = torch.utils.data.DistributedSampler(LONG, 1, 0)
    loader, passes = VideoLoader(dataset(seed=seed), 4, sampler=sampler), []
    for epoch in range(3):
        sampler.set_epoch(epoch) if seed is not None else None
        passes.append(tuple(draws(loader)))
    assert (loader.epoch, len({draw for found in passes for draw in found})) == (2, 12)


def test_a_replacement_has_draws_of_its_own():
    loader = VideoLoader(dataset([b"", LONG[0], b""]), 3, shuffle=True, max_failures=1)
    assert len(set(draws(loader))) == 3


@pytest.mark.parametrize(
    "order",
    [
        {"batch_sampler": [[3, 4, 5], [0, 1, 2]]},
        {"batch_sampler": [[1, 4], [2, 0], [5, 3]]},
        {"sampler": [3, 4, 5, 0, 1, 2], "batch_size": 3},
    ],
)
def test_buckets_of_shapes_survive_bad_files(order):
    wide = GOOD / "h264.mp4"
    rows = dataset([LONG[0], b"", LONG[1], wide, b"", wide], size=None, seed=None)
    loader = VideoLoader(rows, max_failures=1, **order)
    for _ in range(3):
        assert [batch.ok.all() for batch in loader] == [True] * len(loader)


def test_a_batch_of_nothing_but_failures_has_a_shape_that_a_model_takes():
    loader = VideoLoader(dataset([b""], Window(4), size=32), batch_sampler=[[0]], max_failures=1)
    assert [(batch.frames.shape, batch.mask.shape) for batch in loader] == [((1, 4, 3, 32, 32), (1, 4))]


@pytest.mark.parametrize(
    "other",
    [
        {"audio": 8000},
        {"dtype": torch.float32},
        {"layout": "CTHW"},
        {"seed": 1},
        {"on_error": "raise"},
        {"device": "cuda"},
    ],
)
def test_datasets_that_dont_fit_together_are_refused(other):
    with pytest.raises(ValueError, match=f"the datasets differ in {next(iter(other))}"):
        VideoLoader(ConcatDataset([dataset(on_error="mask"), dataset(**other)]))


def test_datasets_that_number_their_classes_differently_are_noticed(events):
    cats, dogs, both = (
        dataset([(SHORT, name) for name in names]) for names in (["cat"], ["dog"], ["cat", "dog"])
    )
    with pytest.raises(ValueError, match="'dog' is 1 in one dataset and 0 in another"):
        VideoLoader(ConcatDataset([both, dogs]))
    VideoLoader(ConcatDataset([cats, both]))
    assert events("classes_overlap") == []
    VideoLoader(ConcatDataset([cats, dogs]))
    assert len(events("classes_overlap")) == 1


@pytest.mark.parametrize(
    ("order", "says"),
    [
        ({"sampler": range(10**10)}, "within 100,000,000 rows"),
        ({"sampler": range(10**30)}, "within 100,000,000 rows"),
        ({"batch_sampler": [range(10**10)]}, "gave row 4"),
        ({"sampler": itertools.count()}, "gave row 4"),
        ({"sampler": itertools.repeat(0)}, "within 10,000,000 rows"),
        ({"sampler": [0.5]}, "other than a row's number"),
        ({"sampler": iter([])}, "used up"),
        ({"batch_sampler": [0, 1]}, "not a batch"),
        ({"batch_sampler": [[0], []]}, "no batch may be empty"),
    ],
)
def test_a_sampler_of_rows_that_cant_be_used_is_refused(order, says):
    with pytest.raises((ValueError, IndexError), match=says):
        next(iter(VideoLoader(dataset(), **order)))


def test_a_transform_worker_that_is_stopped_is_named_and_replaced(tmp_path, events):
    def stops_once(frames):
        if not (tmp_path / "stopped").exists():
            write(tmp_path / "stopped", b"")
            os.kill(os.getpid(), signal.SIGSTOP)
        return frames

    loader = VideoLoader(dataset(transform=stops_once, timeout=0.2), 2, transform_workers=1)
    assert draws(loader) == draws(VideoLoader(dataset(), 2))
    assert any("stopped by a signal" in event["message"] for event in events("transform_stalled"))


def test_a_row_whose_audio_would_pad_its_batch_past_the_limit_fails_alone():
    video = with_sound("mp4", "aac")
    rows = [{"video": video, "last": last} for last in (1, 99, 1, 1)]
    # Four seconds take 256 kB, and four rows of that 1 MB.
    options = {"audio": 16000, "max_output_bytes": 500_000, "size": (8, 8)}
    clips = dataset(rows, lambda info, row: [0, row["last"]], **options)
    (plain,) = DataLoader(clips, 4)
    (stacked,) = VideoLoader(clips, 4, on_error="replace")
    (listed,) = VideoLoader(clips, 4, collate="list")
    assert (plain["ok"].tolist(), stacked.replaced.tolist()) == ([True, False, True, True], [-1, 1, -1, -1])
    assert max(plain["audio"].nbytes, stacked.audio.nbytes) < 500_000
    assert listed.ok.all()
    with pytest.raises(ValueError, match="over max_output_bytes"):
        list(DataLoader(ConcatDataset([clips]), 4))


def test_a_plain_dataloader_refuses_to_stack_two_rates_of_audio():
    both = ConcatDataset([dataset([with_sound("mp4", "aac")], audio=rate) for rate in (8000, 16000)])
    with pytest.raises(ValueError, match="the datasets differ in audio"):
        list(DataLoader(both, 2))
