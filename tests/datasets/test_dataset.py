"""VideoDataset by itself and in a plain DataLoader."""

import io
import pickle
import random
from collections import UserDict

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split
from torchvision.transforms import v2

import sureframe

import numbered
from sounds import BEEPS, onsets, with_sound
from truth import GOOD, class_folders, numbers, python, run, shown, write

WHOLE = {"size": (48, 64), "backends": "pyav"}
QUICK = {**WHOLE, "isolate": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 5, bad={2})


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_plain_dataloader_collates_good_and_bad_rows(folder, context):
    with sureframe.VideoDataset(folder, [0, 19], **WHOLE) as dataset:
        dataset[0]
        batches = list(
            DataLoader(
                dataset,
                3,
                num_workers={None: 0, "fork": 2, "spawn": 1}[context],
                multiprocessing_context=context,
            )
        )
    joined = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0] if key != "source"}
    of_clips = {"frames", "mask", "indices", "timestamps", "box", "flipped"}
    assert set(batches[0]) == {*of_clips, "label", "ok", "id", "source"}
    assert (joined["label"].tolist(), joined["id"].tolist()) == ([0, 0, -100, 1, 1, 1], list(range(6)))
    assert [shown(frames) for frames in joined["frames"][joined["ok"]]] == [
        [(0, n), (19, n)] for n in (0, 1, 3, 4, 5)
    ]
    assert not joined["frames"][2].any()
    assert batches[0]["source"][2] == str(folder / "cat" / "002.mp4")


def test_sequences_of_sources_or_pairs():
    data = (GOOD / "h264.mp4").read_bytes()
    with sureframe.VideoDataset([(GOOD / "vp9.webm", "b"), (data, "a")], 1, **WHOLE) as dataset:
        assert [(item["ok"], item["label"]) for item in dataset] == [(True, 1), (True, 0)]
    with sureframe.VideoDataset(["vp9.webm"], 1, root=GOOD, **WHOLE) as dataset:
        assert (dataset[-1]["ok"], dataset[0]["label"]) == (True, -1)


def test_a_transform_is_the_same_across_frames_and_fixed_by_seed_epoch_and_row():
    still = numbered.encode(frames=4, picture=lambda _: numbered.draw(1234), options={"qp": "0"})
    transform = v2.Compose([v2.RandomCrop(40), v2.RandomHorizontalFlip()])

    def crops(seed, epoch):
        with sureframe.VideoDataset(
            [still] * 3, 4, size=72, transform=transform, seed=seed, isolate=False
        ) as dataset:
            dataset.set_epoch(epoch)
            return torch.stack([item["frames"] for item in dataset])

    states = torch.get_rng_state(), random.getstate()
    first = crops(0, 0)
    assert (first == first[:, :1]).all()
    assert [first.equal(other) for other in (crops(0, 0), crops(1, 0), crops(0, 1))] == [True, False, False]
    assert not first[0].equal(first[1])
    assert (torch.get_rng_state().equal(states[0]), random.getstate()) == (True, states[1])


def test_set_epoch_reaches_persistent_workers(folder):
    with sureframe.VideoDataset(folder, sureframe.Window(2), seed=0, **WHOLE) as dataset:
        loader = DataLoader(
            dataset, 6, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )
        starts = []
        for epoch in (0, 1, 0):
            dataset.set_epoch(epoch)
            starts.append(next(iter(loader))["indices"].tolist())
    assert starts[0] == starts[2] != starts[1]


@pytest.mark.parametrize(
    ("sampler", "options", "says"),
    [
        (4, {"size": 32}, "crop="),
        (4, {"transform": v2.RandomHorizontalFlip()}, "crop="),
        (sureframe.AtFps(1), WHOLE, "max_frames="),
    ],
)
def test_masking_without_a_fixed_shape_is_refused_at_construction(folder, sampler, options, says):
    with pytest.raises(ValueError, match=f"fixed output shape.*{says}"):
        sureframe.VideoDataset(folder, sampler, on_error="mask", **options)
    with pytest.raises(ValueError, match=f"fixed output shape.*{says}"):
        sureframe.VideoLoader(sureframe.VideoDataset(folder, sampler, **options))
    with sureframe.VideoDataset(folder, sampler, on_error="raise", **options) as dataset:
        assert dataset[0]["ok"]
        with pytest.raises(sureframe.VideoError):
            dataset[2]
        with pytest.raises(ValueError, match="fixed output shape"):
            sureframe.VideoLoader(dataset, on_error="mask")


def test_by_default_each_epoch_is_new_and_follows_torchs_seed(folder):
    def two_epochs(seed, workers=0):
        torch.manual_seed(seed)
        loader = DataLoader(dataset, 6, num_workers=workers)
        return [next(iter(loader))["indices"].tolist() for _ in range(2)]

    with sureframe.VideoDataset(folder, sureframe.Window(2), **QUICK) as dataset:
        for workers in (0, 1):
            first, second = two_epochs(1, workers)
            assert first != second
            assert [first, second] == two_epochs(1, workers)
        assert two_epochs(1) != two_epochs(2)


def test_a_rewound_generator_gives_a_row_in_another_batch_new_draws():
    """That is how Hugging Face's Trainer resumes."""
    dataset = sureframe.VideoDataset([GOOD / "h264.mp4"] * 3, 1, transform=lambda _: torch.rand(1), **QUICK)
    draws = []
    for rows in ([0, 1], [0, 2], [0, 1]):
        torch.manual_seed(0)
        (batch,) = DataLoader(dataset, batch_sampler=[rows])
        draws.append(batch["frames"][0].item())
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize(("label", "columns"), [(3, []), (3, ["label"]), (0.5, [])])
def test_a_masked_row_never_has_its_own_label(label, columns):
    rows = [{"video": source, "label": label} for source in (b"", GOOD / "h264.mp4")]
    dataset = sureframe.VideoDataset(rows, 1, columns=columns, on_error="mask", **QUICK)
    (plain,) = DataLoader(dataset, 2)
    (ours,) = sureframe.VideoLoader(dataset, 2)
    assert plain["label"].tolist() == ours.labels.tolist() == [-100, label]
    assert dataset.labels.tolist() == [label, label]


@pytest.mark.parametrize("columns", [["note"], ["note", "label"]])
def test_a_regression_is_trained_on_real_clips_and_evaluated_on_each_once(folder, columns):
    paths = sorted(folder.glob("*/*.mp4"))
    rows = [{"path": path, "label": row + 0.5, "note": row} for row, path in enumerate(paths)]
    dataset = sureframe.VideoDataset(rows, 1, columns=columns, **QUICK)
    (batch,) = DataLoader(Subset(dataset, [2, 4, 1, 2]), 4)
    clips = [row for _, row in shown(batch["frames"][:, 0])]
    assert sorted(clips) == [1, 1, 4, 4]
    assert batch["label"].tolist() == [row + 0.5 for row in clips]
    assert batch["note"].tolist() == clips
    assert batch["id"].tolist() == [2, 4, 1, 2]
    assert batch["ok"].tolist() == [False, True, True, False]
    assert batch["source"][0] == str(paths[2])


def test_in_a_plain_dataloader_a_replacement_is_a_new_draw_from_the_same_batch(folder):
    dataset = sureframe.VideoDataset(folder, sureframe.Window(2), on_error="replace", seed=0, **QUICK)
    train = next(part for part in random_split(dataset, [3, 3]) if 2 in part.indices)
    distinct_clips = []
    for epoch in range(6):
        dataset.set_epoch(epoch)
        (batch,) = DataLoader(train, 3, shuffle=True)
        clips = shown(batch["frames"][:, 0])
        assert {row for _, row in clips} == set(train.indices) - {2}
        assert batch["label"].tolist() == [row >= 3 for _, row in clips]
        distinct_clips.append(len(set(clips)))
    assert max(distinct_clips) == 3
    (alone,) = DataLoader(Subset(dataset, [2]))
    assert (alone["ok"].item(), alone["label"].item(), dataset[2]["ok"]) == (False, -100, False)


def test_a_subclass_that_picks_and_changes_items_keeps_doing_so(folder):
    class LastFour(sureframe.VideoDataset):
        def __getitem__(self, index):
            item = super().__getitem__(index + 2)
            return item["frames"], item["label"]

    frames, labels = next(iter(DataLoader(LastFour(folder, 1, on_error="replace", **QUICK), 2)))
    assert (shown(frames[:, 0]), labels.tolist()) == ([(0, 3), (0, 3)], [1, 1])


def test_with_no_fixed_shape_a_masked_row_takes_that_of_its_batch(folder):
    dataset = sureframe.VideoDataset(folder, sureframe.AtFps(5), isolate=False)
    (batch,) = DataLoader(Subset(dataset, [2, 3]), 2)
    assert (batch["frames"].shape, batch["mask"].tolist()) == ((2, 4, 3, 48, 64), [[False] * 4, [True] * 4])


def test_a_bad_row_that_is_fetched_alone_has_the_shape_that_the_videos_share(folder):
    dataset = sureframe.VideoDataset(folder, lambda info: 2, isolate=False)
    (batch,) = DataLoader(ConcatDataset([dataset]), 6)
    assert batch["frames"].flatten(1).any(1).tolist() == [True, True, False, True, True, True]
    assert batch["label"][2] == -100
    (alone,) = DataLoader(Subset(dataset, [2]))
    assert alone["frames"].shape == (1, 2, 3, 48, 64)


@pytest.mark.parametrize(
    "sampler", [[0, 30], [-30], sureframe.Uniform(2, start=30), sureframe.AtFps(5, 2, start=1.2)]
)
def test_a_video_that_ends_before_the_frames_asked_for_fails_alone(folder, sampler):
    paths = [folder / "cat" / "000.mp4", GOOD / "h264.mp4"]
    dataset = sureframe.VideoDataset(paths, sampler, **QUICK)
    (plain,) = DataLoader(dataset, 2)
    (ours,) = sureframe.VideoLoader(dataset, 2)
    assert plain["ok"].tolist() == ours.ok.tolist() == [False, True]
    assert sureframe.FrameSampler(sampler, **QUICK)({"path": paths})["reason"].tolist() == [
        "out_of_range",
        "",
    ]


@pytest.mark.parametrize(
    "sampler", [sureframe.Window(50, at=1.0), sureframe.Views(sureframe.Window(50), 1)], ids=["one", "views"]
)
def test_a_window_in_a_row_with_a_span_has_the_sound_under_its_own_frames(sampler):
    rows = [{"video": with_sound("mp4", "aac"), "start": 0.2, "end": 3.8}]
    item = sureframe.VideoDataset(rows, sampler, audio=8000, on_error="raise", isolate=False)[0]
    frames = numbers(item["frames"].flatten(0, -4))
    beeps = [frames.index(frame) / 25 for frame in BEEPS if frame in frames]
    assert item["audio_length"] == 2 * 8000
    assert onsets(item["audio"], 8000) == pytest.approx(beeps, abs=0.01) != []


def test_a_transforms_numpy_draws_are_not_its_torch_draws():
    def transform(_):
        return np.random.randint(256) == torch.randint(256, ())

    dataset = sureframe.VideoDataset([GOOD / "h264.mp4"] * 3, 1, transform=transform, seed=0, **QUICK)
    assert not any(item["frames"] for item in dataset)


@pytest.mark.parametrize("loader", [DataLoader, sureframe.VideoLoader])
def test_a_masked_row_collates_with_whatever_the_transform_returns(folder, loader):
    def transform(frames):
        return UserDict(pixels=frames.numpy(), both=(frames, 0.5), note="seen")

    (batch,) = loader(Subset(sureframe.VideoDataset(folder, 1, transform=transform, **QUICK), [2, 3]), 2)
    frames = batch["frames"] if loader is DataLoader else batch.frames
    assert frames["pixels"].flatten(1).any(1).tolist() == [False, True]
    assert (frames["both"][1].tolist(), frames["note"]) == ([0, 0.5], ["", "seen"])


def test_a_frame_sampler_follows_torchs_seed_or_else_its_own_and_the_videos_content():
    data = numbered.encode(frames=200, size=(16, 16))

    def starts(sampler, *sources):
        return sampler({"path": sources})["indices"][:, 0].tolist()

    fresh = sureframe.FrameSampler(sureframe.Window(1), **QUICK)
    torch.manual_seed(0)
    first = starts(fresh, data, data, data)
    second = starts(fresh, data, data, data)
    torch.manual_seed(0)
    assert starts(fresh, data, data, data) == first != second
    assert len(set(first)) > 1

    seeded = sureframe.FrameSampler(sureframe.Window(1), seed=3, **QUICK)
    forms = [data, memoryview(data), memoryview(bytearray(data)), io.BytesIO(data), {"bytes": data}]
    assert len(set(starts(seeded, *forms))) == 1


def test_rows_are_not_copied_to_spawned_workers(tmp_path):
    lines = "".join(f"clips/{row:040}.mp4 {row}\n" for row in range(140_000))
    manifest = write(tmp_path / "big.txt", lines.encode())
    code = """
        import io, multiprocessing.context, multiprocessing.reduction, types
        from sureframe.datasets.rows.packed_rows import PackedRows
        from sureframe.manifests.manifest import Manifest, ManifestOptions
        rows = PackedRows(Manifest(sys.argv[1], ManifestOptions()), None)
        child = multiprocessing.get_context("spawn").Process(target=eval, args=("print(r.source(139999))", {"r": rows}))
        child.start()
        child.join()
        multiprocessing.context.set_spawning_popen(types.SimpleNamespace(DupFd=int, duplicate_for_child=int))
        print(len(multiprocessing.reduction.ForkingPickler.dumps(rows)))
    """
    last, sent = run(python(code, manifest)).stdout.split()
    assert (last, int(sent) < 2000) == (f"{tmp_path}/clips/{139_999:040}.mp4", True)
    assert pickle.loads(pickle.dumps(sureframe.VideoDataset(manifest, 1, crop=8))).labels[-1] == 139_999
