"""The videos of one row show the same moments, keep to their own spans, and fail together."""

import json

import numpy as np
import pandas
import pytest
import torch
from listing import tar_bytes
from torch.utils.data import ConcatDataset, DataLoader

import sureframe

import numbered
from truth import REPO, numbers, shown, torchrun, write

PATHS = {"top": "top", "wrist": "wrist"}
SPANS = {"start": {"top": "a", "wrist": "c"}, "end": {"top": "b", "wrist": "d"}}


def video(frames, clip, rate=30, gop=2):
    def picture(number):
        return numbered.draw(number, clip, (48, 64))

    return numbered.encode(frames=frames, rate=rate, gop=gop, size=(48, 64), picture=picture)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Row n is frames 10n to 10n + 9 of the top camera, and the wrist's are 7 later. Times have three decimals."""
    folder = tmp_path_factory.mktemp("cameras")
    top = write(folder / "top.mp4", video(40, 1, gop=9))
    wrist = write(folder / "wrist.mp4", video(50, 2, gop=8))
    found = []
    for row in range(4):
        times = np.round((10 * row + np.array([0, 10, 7, 17])) / 30, 3).tolist()
        found.append(
            {"top": str(top), "wrist": str(wrist), "label": row, **dict(zip("abcd", times, strict=True))}
        )
    return found


def dataset_of(rows, sampler=3, **options):
    return sureframe.VideoDataset(rows, sampler, **{"path": PATHS, **SPANS, "isolate": False, **options})


def assert_in_step(frames, row):
    top = shown(frames["top"])
    assert all(clip == 1 and number // 10 == row for number, clip in top)
    assert shown(frames["wrist"]) == [(number + 7, 2) for number, _ in top]


@pytest.mark.parametrize(
    ("options", "loading"),
    [
        ({"isolate": True}, {}),
        ({"transform": torch.clone}, {}),
        ({}, {"collate": "list"}),
        ({}, {"repeats": 2}),
    ],
)
def test_a_loader_replaces_a_row_as_a_whole(rows, options, loading):
    bad = [rows[0] | {"wrist": "missing.mp4"}, rows[0] | {"top": "missing.mp4"}, rows[0] | {"d": "soon"}]
    dataset = dataset_of([*rows, *bad], sureframe.Window(3), **options)
    replaced = set()
    starts = set()
    with sureframe.VideoLoader(dataset, 3, shuffle=True, seed=0, max_failures=1.0, **loading) as loader:
        for batch in loader:
            assert batch.ok.all()
            replaced.update(batch.replaced.tolist())
            for place, row in enumerate(batch.ids.tolist()):
                assert_in_step({name: frames[place] for name, frames in batch.frames.items()}, row)
                assert numbers(batch.frames["wrist"][place]) == batch.indices["wrist"][place].tolist()
                assert batch.sources[place] == {name: rows[row][name] for name in PATHS}
                starts.add(batch.indices["top"][place][0].item() % 10)
    assert replaced == {-1, 4, 5, 6}
    assert len(starts) > 1


@pytest.mark.parametrize("kind", [DataLoader, sureframe.VideoLoader])
def test_a_bad_video_masks_its_whole_row(rows, kind):
    with dataset_of([rows[0] | {"wrist": "missing.mp4"}, rows[2]], size=(48, 64)) as dataset:
        (batch,) = kind(dataset, batch_size=2)
    assert batch["ok"].tolist() == [False, True]
    for name in PATHS:
        assert not batch["frames"][name][0].any()
        assert batch["mask"][name].tolist() == [[False] * 3, [True] * 3]
    assert_in_step({name: frames[1] for name, frames in batch["frames"].items()}, 2)


def test_three_videos_are_written_to_their_own_batches(rows):
    paths = PATHS | {"again": "wrist"}
    spans = {side: names | {"again": names["wrist"]} for side, names in SPANS.items()}
    with dataset_of(rows * 2, path=paths, size=(48, 64), isolate=True, on_error="raise", **spans) as dataset:
        for batch in sureframe.VideoLoader(dataset, 4):
            assert torch.equal(batch.frames["again"], batch.frames["wrist"])
            assert_in_step({name: frames[3] for name, frames in batch.frames.items()}, 3)


@pytest.mark.parametrize("tolerance", [0, 0.1])
def test_no_frame_comes_from_a_neighbouring_span(rows, tolerance):
    dataset = dataset_of(rows, lambda info: [0, info.num_frames - 1], tolerance=tolerance, on_error="raise")
    for row in range(4):
        frames = dataset[row]["frames"]
        assert_in_step(frames, row)
        if not tolerance:
            assert numbers(frames["top"]) == [10 * row, 10 * row + 9]


def test_a_video_at_another_rate_shows_the_same_times_until_it_ends(rows, tmp_path):
    row = {"top": rows[0]["top"], "wrist": str(write(tmp_path / "slow.mp4", video(10, 2, rate=10)))}
    item = sureframe.VideoDataset([row], [0, 9, 20, 36], path=PATHS, isolate=False)[0]
    assert numbers(item["frames"]["wrist"]) == [0, 3, 7, 9]
    assert item["mask"]["wrist"].tolist() == [True, True, True, False]
    assert item["mask"]["top"].all()


@pytest.mark.parametrize(
    "sampler",
    [
        sureframe.Window(2),
        sureframe.Window(2, seed=3),
        sureframe.Views(sureframe.Window(2), 2, independent=True),
    ],
)
def test_the_videos_share_their_random_crop(rows, sampler):
    dataset = dataset_of(rows, sampler, crop=sureframe.RandomResizedCrop(16), on_error="raise")
    items = [dataset[row] for row in range(4)]
    for item in items:
        assert torch.equal(item["box"]["top"], item["box"]["wrist"])
        assert torch.equal(item["indices"]["top"] + 7, item["indices"]["wrist"])
    assert len({str(item["box"]["top"]) for item in items}) > 1


def test_the_members_of_a_shards_sample(tmp_path):
    members = []
    for key, cameras in enumerate([(1, 2), (3,), (5, 6)]):
        members += [(f"{key}.{name}.mp4", video(2, clip)) for name, clip in zip(PATHS, cameras, strict=False)]
    shard = write(tmp_path / "s.tar", tar_bytes(members))
    dataset = sureframe.VideoDataset(shard, 1, path={"top": "top.mp4", "wrist": "wrist.mp4"}, isolate=False)
    assert [dataset[row]["ok"] for row in range(3)] == [True, False, True]
    assert [shown(frames)[0][1] for frames in dataset[2]["frames"].values()] == [5, 6]


def test_a_split_keeps_together_the_rows_that_share_any_file():
    rows = [{"top": f"top{row}.mp4", "wrist": f"wrist{row // 3}.mp4"} for row in range(6)]
    for side in sureframe.VideoDataset(rows, 1, path=PATHS).train_test_split(1):
        assert len(side) == 3
        assert len(set(side.column("wrist"))) == 1


def test_a_row_of_several_videos_has_no_video_metadata(rows):
    batch = next(iter(sureframe.VideoLoader(dataset_of(rows, crop=32), batch_size=2)))
    with pytest.raises(ValueError, match="several"):
        batch.video_metadata(0)


def test_columns_that_do_not_match_are_refused(rows):
    for options in ({"path": "top"}, {"path": {}}, {"path": {"top": 3}}, {"start": {"top": "a"}}):
        with pytest.raises(ValueError, match="not allowed"):
            dataset_of(rows, **options)
    with pytest.raises(ValueError, match="'side'"):
        dataset_of(rows, path={"top": "top", "wrist": "side"})
    with pytest.raises(ValueError, match="differ in path"):
        sureframe.VideoLoader(ConcatDataset([dataset_of(rows), sureframe.VideoDataset(rows, 3, path="top")]))


def write_lerobot(folder, lengths, files_by_camera):
    """Each frame shows its step and, as its clip, twice its episode plus its camera."""
    episodes = [{"episode_index": number, "length": length} for number, length in enumerate(lengths)]
    for camera, (name, files) in enumerate(files_by_camera.items()):
        for file, in_file in enumerate(files):
            pictures = []
            for number in in_file:
                place = {"chunk_index": 0, "file_index": file, "from_timestamp": len(pictures) / 30}
                pictures += [
                    numbered.draw(step, 2 * number + camera, (48, 64)) for step in range(lengths[number])
                ]
                place["to_timestamp"] = len(pictures) / 30
                episodes[number] |= {f"videos/{name}/{key}": value for key, value in place.items()}
            data = numbered.encode(
                frames=len(pictures), rate=30, gop=2, size=(48, 64), picture=pictures.__getitem__
            )
            write(folder / f"videos/{name}/chunk-000/file-{file:03}.mp4", data)
    steps = pandas.DataFrame(
        {"action": np.float32([number, step]), "frame_index": step, "episode_index": number, "task_index": 0}
        for number, length in enumerate(lengths)
        for step in range(length)
    )
    steps["timestamp"] = np.float32(steps["frame_index"] / 30)
    features = {name: {"dtype": "video"} for name in files_by_camera} | {"action": {"dtype": "float32"}}
    write(folder / "meta/info.json", json.dumps({"codebase_version": "v3.0", "features": features}).encode())
    write(folder / "meta/episodes/chunk-000/file-000.parquet", pandas.DataFrame(episodes).to_parquet())
    write(folder / "data/chunk-000/file-000.parquet", steps.to_parquet())


@pytest.mark.slow
def test_the_robot_example_on_two_ranks_with_bad_files(tmp_path):
    lengths = [13, 17, 11, 2, 19, 14, 2]
    top = "observation.images.top"
    wrist = "observation.images.wrist"
    write_lerobot(tmp_path, lengths, {top: [range(6), [6]], wrist: [range(3), [3], range(4, 7)]})
    write(tmp_path / f"videos/{wrist}/chunk-000/file-001.mp4", b"<html>")
    (tmp_path / f"videos/{top}/chunk-000/file-001.mp4").unlink()

    torchrun(REPO / "tests" / "support" / "robot_job.py", tmp_path)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert list(map(len, ranks[0])) == list(map(len, ranks[1]))
    seen = [row for steps in ranks for batch in steps for row in batch]
    for row in seen:
        episode, step = row["action"]
        for camera in range(2):
            clip = 2 * episode + camera
            assert row["frames"][camera] == [[max(0, step - 3), clip], [step, clip]]
            assert row["mask"][camera] == [step >= 3, True]
    good = [[number, step] for number in (0, 1, 2, 4, 5) for step in range(lengths[number])]
    assert sorted(row["action"] for row in seen if row["replaced"] < 0) == good
    assert len(seen) == sum(lengths)
