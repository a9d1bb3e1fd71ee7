"""Near duplicates and leaks. The truth is which made-up scene each file was encoded from."""

import csv
import functools
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import scenes
import torch
from commands import command
from PIL import Image

import sureframe

import numbered
from truth import write


def scan(source, folder, **options):
    return sureframe.scan(source, folder, **{"isolate": False, "index_cache": False, **options})


def names(sources):
    return [Path(source).stem for source in sources]


def near_groups(folder):
    return list(map(names, sureframe.report(folder).summary["near_duplicates"]))


def leaks(summary):
    return [(leak["kind"], names(leak["sources"]), names(leak["inputs"])) for leak in summary["leaks"]]


def kept(folder, *drop, input=None, **rules):
    with sureframe.report(folder, input) as report:
        report.write_clean_manifest(folder / "clean.csv", drop, **rules)
    return names(row["path"] for row in csv.DictReader(io.StringIO((folder / "clean.csv").read_text())))


def dataset(folder, **files):
    for name, data in files.items():
        write(folder / f"{name}.mp4", data)
    return folder


def manifest(path, *rows):
    return write(path, "\n".join(["path,label,start,end", *rows]).encode())


def test_each_kind_of_copy_is_grouped_with_its_original_which_comes_first(tmp_path):
    files = {kind: scenes.copy(0, kind) for kind in scenes.KINDS}
    data = dataset(tmp_path / "data", **files, z_original=scenes.video(0), other=scenes.video(1))
    scan(data, tmp_path / "q")
    assert near_groups(tmp_path / "q") == [["z_original", *sorted(files)]]
    assert kept(tmp_path / "q", "near_duplicates") == ["other", "z_original"]


def test_videos_that_only_look_alike_are_not_grouped(tmp_path):
    frames = scenes.frames(0)
    random = np.random.default_rng(0)
    files = {
        "first_half": frames[:25],
        "second_half": frames[25:],
        "middle": frames[12:33],
        "backwards": frames[::-1],
    }
    for number in range(3):
        files[f"black{number}"] = 0 * frames[: 20 + number]
        files[f"card{number}"] = frames[[0] * (20 + number)]
        files[f"same_opening{number}"] = np.concatenate([frames[:30], scenes.frames(number + 1)[30:]])
        # Small things of different shapes take one path over a plain ground.
        sprites = 0 * frames
        for time, frame in enumerate(sprites):
            frame[20:30, time : time + 10] = 255
            frame[22 + 2 * number : 24 + 2 * number, time + 2 : time + 8] = 0
        files[f"sprite{number}"] = sprites
        # One fixed camera, with somebody passing at another height on each day.
        day = np.uint8(np.clip(frames[[0] * 40] + random.normal(0, 2, frames[:40].shape), 0, 255))
        for time, frame in enumerate(day):
            frame[8 + 14 * number : 20 + 14 * number, 2 * time : 2 * time + 10] = 250
        files[f"camera{number}"] = day
        # The same footage or animation, under something small that differs.
        template = scenes.frames(7).copy()
        for time, frame in enumerate(template):
            shadow = frame[10 + 15 * number : 18 + 15 * number, 20 + time : 26 + time]
            shadow -= np.minimum(20, shadow)
        files[f"template{number}"] = template
    data = dataset(tmp_path / "data", **{name: scenes.encode(one) for name, one in files.items()})
    scan(dataset(data, whole=scenes.video(0)), tmp_path / "q")
    assert near_groups(tmp_path / "q") == []


def test_a_chain_of_trims_does_not_join_its_ends(tmp_path):
    """Each is a copy of the one before, but the last has only half of the first."""
    frames = scenes.frames(0)
    data = dataset(tmp_path / "data", **{f"{n}": scenes.encode(frames[:n]) for n in (50, 41, 33, 27)})
    scan(data, tmp_path / "q")
    assert near_groups(tmp_path / "q") == [["33", "27"], ["50", "41"]]
    scan([data / "33.mp4"], tmp_path / "r")
    assert sureframe.report(tmp_path / "r").summary["leaks"] is None, "lists can't be told apart"
    scan(manifest(data / "m.csv", "50.mp4,,,", "41.mp4,,,", "27.mp4,,,"), tmp_path / "r")
    # The one video that the list has is a copy of two that are in different groups, and both leak.
    found = sureframe.report(tmp_path / "r").summary["leaks"]
    assert sorted(sorted(names(leak["sources"])) for leak in found) == [["27", "33"], ["33", "41"]]


def test_the_best_copy_is_intact_then_longest_then_largest_among_those_that_stay(tmp_path):
    large = scenes.frames(0).repeat(2, 1).repeat(2, 2)
    whole = numbered.remux(scenes.encode(large), "mpegts")
    files = {"cut_off": whole[: len(whole) * 9 // 10], "large_but_short": scenes.encode(large[:42])}
    data = dataset(tmp_path / "data", **files, long_but_small=scenes.copy(0, "resized"))
    assert scan(data, tmp_path / "q", depth="full").counts["degraded"] == 1
    assert kept(tmp_path / "q", "near_duplicates") == ["long_but_small"]
    assert kept(tmp_path / "q", "near_duplicates", min_size=100) == ["large_but_short"]
    scan(dataset(data, long=scenes.video(0), long_again=scenes.video(0)), tmp_path / "q")
    assert kept(tmp_path / "q", "near_duplicates", "duplicates") == ["long"]


def test_rows_with_spans_are_grouped_only_if_they_show_the_same(tmp_path):
    dataset(tmp_path, a=scenes.video(0), b=scenes.copy(0, "resized"), late=scenes.copy(0, "trimmed_start"))
    rows = ["a.mp4,,0,0.5", "b.mp4,,0,0.5", "b.mp4,,0.5,1", "a.mp4,,1,1.5", "late.mp4,,0,0.5", "b.mp4,,1.8,9"]
    scan(manifest(tmp_path / "m.csv", *rows), tmp_path / "q")
    assert near_groups(tmp_path / "q") == [["a", "b"]]
    assert kept(tmp_path / "q", "near_duplicates") == ["a", "b", "a", "late", "b"]
    assert kept(tmp_path / "q", min_duration=0.5) == ["a", "b", "b", "a", "late"]
    # Two trims are equally long, and only the other input has the whole.
    dataset(tmp_path, early=scenes.copy(0, "trimmed_end"))
    trims = manifest(tmp_path / "trims.csv", "early.mp4,,0,0.3", "late.mp4,,0,0.3")
    scan(trims, tmp_path / "q")
    assert kept(tmp_path / "q", "near_duplicates", input=trims) == ["early", "late"]


def test_a_group_keeps_a_row_when_its_best_is_edited_out_or_goes_as_unchecked(tmp_path):
    dataset(tmp_path, best=scenes.video(0), small=scenes.copy(0, "resized"), again=scenes.video(0))
    scan(manifest(tmp_path / "m.csv", "best.mp4,,,", "small.mp4,,,"), tmp_path / "q")
    manifest(tmp_path / "m.csv", "small.mp4,,,")
    assert kept(tmp_path / "q", "near_duplicates") == ["small"]
    scan(manifest(tmp_path / "m.csv", "again.mp4,,,", "best.mp4,,,"), tmp_path / "q", depth="index")
    assert kept(tmp_path / "q", "duplicates", "black", unchecked="drop") == ["best"]


def test_the_report_says_which_leaks_are_different_spans_of_one_file(tmp_path):
    dataset(tmp_path, a=scenes.video(0), b=scenes.video(1))
    train = manifest(tmp_path / "train.csv", "a.mp4,,0,0.5", "a.mp4,,1,", "b.mp4,,0,0.5", "b.mp4,,1,")
    test = manifest(tmp_path / "test.csv", "a.mp4,,0.5,1", "b.mp4,,0.5,1.2")
    scan([train, test], tmp_path / "q")
    report = sureframe.report(tmp_path / "q")
    assert [leak["kind"] for leak in report.summary["leaks"]] == ["different_spans", "same_file"]
    report.write_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "share 2 videos. In 1 of them, their spans" in page and "Different spans of one file" in page
    assert kept(tmp_path / "q", "leaks", input=train) == []


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    """Scenes 0 to 2 leak. Scene 3 is repeated within the training set. A class is the way that its scenes pan."""
    folder = tmp_path_factory.mktemp("splits")
    train = {f"train{seed}": scenes.video(seed) for seed in range(8)}
    train["train3_again"] = scenes.copy(3, "letterboxed")
    train["train8"] = scenes.video(8)[: len(scenes.video(8)) // 2]
    test = {"test1": numbered.remux(scenes.video(1), "matroska"), "test2": scenes.copy(2, "trimmed_end")}
    test |= {f"test{seed}": scenes.video(seed) for seed in (9, 10)}
    dataset(folder, **train, **test)

    def rows(files):
        return [f"{name}.mp4,{int(name.strip('trainesg_')) % 2},," for name in files]

    manifest(folder / "train.csv", *rows(train))
    manifest(folder / "test.csv", "train0.mp4,0,1,", *rows(test))
    inputs = folder / "train.csv", folder / "test.csv"
    return folder, command("scan", *inputs, "--quarantine", folder / "q").stdout


LEAKS = [
    ("same_file", ["train0", "train0"], ["train", "test"]),
    ("duplicates", ["train1", "test1"], ["train", "test"]),
    ("near_duplicates", ["train2", "test2"], ["train", "test"]),
]


def test_leaks_are_dropped_in_one_command_and_the_rest_trains(splits):
    folder, printed = splits
    assert f"{folder}/train.csv and {folder}/test.csv share 3 videos" in printed
    assert f"{folder}/train2.mp4 and {folder}/test2.mp4" in printed
    assert leaks(json.loads(command("report", folder / "q", "--json").stdout)) == LEAKS
    clean = ["--clean-manifest", folder / "clean.csv", "--drop", "near_duplicates,leaks,degraded"]
    done = command("report", folder / "q", "--input", folder / "train.csv", *clean)
    assert "5 rows kept, 5 dropped (leaks 3, near_duplicates 1, degraded 1)" in done.stderr

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(2))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    options = {"size": (8, 8), "dtype": torch.float32, "isolate": False, "columns": ["path"]}
    losses = []
    with sureframe.VideoDataset(folder / "clean.csv", 4, **options) as rows:
        (batch,) = sureframe.VideoLoader(rows, 8)
        for _ in range(5):
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch.frames - 0.5), batch.labels)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    assert names(batch.columns["path"]) == [f"train{seed}" for seed in range(3, 8)]
    assert batch.ok.all() and losses[-1] < losses[0]


def test_the_python_report_has_the_json_and_a_line_for_each_row(splits):
    folder, _ = splits
    report = sureframe.report(folder / "q")
    assert report.summary == json.loads(command("report", folder / "q", "--json").stdout)
    table = pandas.DataFrame(report.rows())
    assert table.groupby("input").size().to_dict() == {f"{folder}/train.csv": 10, f"{folder}/test.csv": 5}
    assert table.groupby("leak").source.agg(lambda files: sorted(names(files))).tolist() == [
        sorted(files) for _, files, _ in LEAKS
    ]
    assert names(table[table.start == 1].source) == ["train0"]
    assert names(table[table.near_duplicate_group.notna()].source) == [
        "test2",
        "train2",
        "train3",
        "train3_again",
    ]
    assert kept(folder / "q", "leaks", input=folder / "test.csv") == ["test9", "test10"]
    with pytest.raises(ValueError, match="choose one with --input"):
        kept(folder / "q", "leaks")
    with pytest.raises(ValueError, match="drop='leak'"):
        kept(folder / "q", "leak", input=folder / "test.csv")


def test_inputs_scanned_in_turn_and_in_shards_give_the_same_leaks(splits, tmp_path):
    folder, _ = splits
    drop = functools.partial(kept, tmp_path, "leaks", input=folder / "train.csv")
    scan(folder / "train.csv", tmp_path)
    with pytest.raises(ValueError, match="another input have both been scanned"):
        drop()
    scan(folder / "test.csv", tmp_path, shard=(0, 1000))
    with pytest.raises(ValueError, match=r"test\.csv have not been checked for leaks"):
        drop()
    for shard in range(3):
        scan(folder / "test.csv", tmp_path, shard=(shard, 3))
    summary = sureframe.report(tmp_path).summary
    assert (leaks(summary), summary["needs_scan"]) == (LEAKS, {})
    result = scan([folder / "train.csv", folder / "test.csv"], tmp_path)
    assert (result.examined, sum(result.counts.values()), sum(result.rows.values())) == (0, 14, 15)


def test_a_leak_ends_when_its_file_changes_or_is_listed_no_more(splits, tmp_path):
    data = shutil.copytree(splits[0], tmp_path / "data", ignore=shutil.ignore_patterns("q"))
    scan([data / "train.csv", data / "test.csv"], tmp_path / "q")
    write(data / "test2.mp4", scenes.video(11))
    summary = sureframe.report(tmp_path / "q", data / "train.csv").summary
    assert (leaks(summary), summary["needs_scan"]) == (LEAKS[:2], {"leaks": 1})
    manifest(data / "test.csv", "test1.mp4,,,", "train4.mp4,,,")
    summary = sureframe.report(tmp_path / "q", data / "test.csv").summary
    assert [files for _, files, _ in leaks(summary)] == [["train1", "test1"], ["train4", "train4"]]
    unscanned = shutil.copy(data / "train.csv", data / "other.csv")
    assert sureframe.report(tmp_path / "q", unscanned).summary["leaks"] is None


def test_a_scan_that_is_killed_before_its_second_look_says_so_and_resumes(tmp_path, monkeypatch):
    data = dataset(tmp_path / "data", a=scenes.video(0), b=scenes.copy(0, "trimmed_end"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("sureframe.audit.scan.job._Scan.track_suspects", lambda *_: 1 / 0)
        scan(data, tmp_path / "q")
    summary = sureframe.report(tmp_path / "q").summary
    assert (summary["near_duplicates"], summary["needs_scan"]) == (None, {"near_duplicates": 2})
    with pytest.raises(ValueError, match="not been checked for near_duplicates"):
        kept(tmp_path / "q", "near_duplicates")
    assert (scan(data, tmp_path / "q").examined, near_groups(tmp_path / "q")) == (0, [["a", "b"]])


def test_frame_folders_and_stills_are_scanned_and_a_scans_own_crop_hides_no_copy(tmp_path):
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate(scenes.frames(0)):
        Image.fromarray(frame).save(tmp_path / "frames" / f"{number}.jpg")
    data = dataset(tmp_path / "data", a=scenes.video(0))
    for name in ("one", "two"):
        write(data / f"{name}.jpg", tmp_path / "frames" / "0.jpg")
    assert scan(data, tmp_path / "q", images=True, size=48, crop=16, fit="crop").counts["ok"] == 3
    scan([sureframe.FrameFolder(tmp_path / "frames", 25)], tmp_path / "q")
    report = sureframe.report(tmp_path / "q")
    assert list(map(names, report.summary["duplicates"])) == [["one", "two"]]
    assert [files for _, files, _ in leaks(report.summary)] == [["a", "frames"]]
    assert kept(tmp_path / "q", "duplicates", "leaks", input=data) == ["one"]
    report.write_html(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<img") == 6
