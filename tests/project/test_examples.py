"""Each file in examples/ runs, and does what it says."""

import json
import re
import runpy

import numpy as np
import PIL.Image
import pytest
import watched_example

import sureframe

import kinds
import numbered
from sounds import with_sound
from truth import GOOD, REPO, class_folders, torchrun, write, write_tar

EXAMPLES = REPO / "examples"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 20, bad={0, 5, 10, 15, 20})


@pytest.mark.slow
def test_ddp_training_learns_with_a_fifth_of_the_files_broken(data, tmp_path):
    epochs = re.findall(
        r"loss (\S+), replaced (\d+)", torchrun(EXAMPLES / "train_ddp.py", data, tmp_path).stdout
    )
    # The row that evens out the ranks may be a bad one too.
    assert [replaced in ("5", "6") for _, replaced in epochs] == [True] * 4
    assert float(epochs[-1][0]) < float(epochs[0][0]) / 2


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    """Cats are blue and dogs red. Only validation videos have much green, and no two frames or places look alike."""
    root = tmp_path_factory.mktemp("splits")
    for split, green, rows in (("train", 60, 20), ("val", 150, 4)):
        for name, colour in (("cat", (60, green, 200)), ("dog", (200, green, 60))):
            noise = np.random.default_rng(0).integers(-30, 30, (20, 48, 64, 3))
            pictures = (noise + colour).astype(np.uint8)
            video = numbered.encode(frames=20, size=(48, 64), picture=pictures.__getitem__)
            for row in range(rows):
                write(root / split / name / f"{row}.mp4", video)
        write(root / split / "cat" / "0.mp4", b"<html>")
    write(root / "train" / "dog" / "0.mp4", b"")
    return root


def check_training(clips, epochs):
    """``clips`` is what watched_example.py saw go into the loss."""
    counted = [clip for clip in clips if clip["label"] != -100]
    assert len(clips) == 40 * epochs
    assert [clip for clip in counted if clip["is_blank"] or clip["is_green"]] == []
    assert [clip for clip in counted if clip["is_red"] != clip["label"]] == []
    # Two draws may give the same window and crop by chance.
    assert len({clip["sum"] for clip in counted}) >= len(counted) - 2
    return counted


def test_fine_tuning_has_fresh_draws_no_leak_and_no_zeros(splits, capsys):
    clips = watched_example.run(EXAMPLES / "finetune.py", splits)
    assert check_training(clips, epochs=3) == clips
    assert capsys.readouterr().out.splitlines()[-1] == "accuracy 1.00 on 7 videos"


def test_captioned_clips_come_from_shards_without_the_short_ones(tmp_path, capsys):
    for shard, lengths in enumerate(((130, 60), (140, 130))):
        videos = [numbered.encode(frames=frames, size=(48, 64)) for frames in lengths]
        members = {
            f"{shard}{n}.{kind}": data
            for n in (0, 1)
            for kind, data in (("mp4", videos[n]), ("txt", b"clip %d%d" % (shard, n)))
        }
        write_tar(tmp_path / f"s-00{shard}.tar", members)
    runpy.run_path(str(EXAMPLES / "captioned_shards.py"))["main"](str(tmp_path / "s-{000..001}.tar"))
    lines = capsys.readouterr().out.splitlines()
    assert {line.partition(" [")[0] for line in lines} == {"(2, 3, 81, 64, 96)"}
    assert set(re.findall(r"clip \d+", "".join(lines))) == {"clip 00", "clip 10", "clip 11"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ignored"), [("train_lightning.py", 0), ("train_hugging_face.py", 8)])
def test_a_trainer_on_two_ranks_has_fresh_draws_no_leak_and_no_zeros(splits, tmp_path, name, ignored):
    output = torchrun(
        REPO / "tests" / "support" / "watched_example.py", EXAMPLES / name, splits, tmp_path
    ).stdout
    clips = [clip for rank in range(2) for clip in json.loads((tmp_path / f"{rank}.json").read_text())]
    assert len(check_training(clips, epochs=4)) == len(clips) - ignored
    assert "accuracy 1.00 on 7 videos" in output


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "hugging_face"])
def test_a_trainer_gets_each_row_once_with_fresh_draws_every_epoch(tmp_path, trainer):
    class_folders(tmp_path / "data", 8)
    torchrun(REPO / "tests" / "support" / "trainer_job.py", trainer, tmp_path)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    epochs = [sorted(draw for rank in seen for draw in rank[4 * epoch : 4 * epoch + 4]) for epoch in range(2)]
    assert [[row for row, _ in epoch] for epoch in epochs] == [list(range(8))] * 2
    assert [one != other for one, other in zip(*epochs, strict=True)] == [True] * 8
    if trainer == "hugging_face":
        resumed = [draw for rank in seen for draw in rank[8:]]
        assert len(resumed) == 4
        assert [draw for draw in resumed if draw in epochs[0]] == []


def test_a_video_processor_takes_a_ragged_batch_and_is_told_true_times(tmp_path, capsys):
    videos = (
        GOOD / "h264_variable_rate.mp4",
        write(tmp_path / "a.mp4", with_sound("mp4", "aac")),
        write(tmp_path / "b", b""),
    )
    runpy.run_path(str(EXAMPLES / "video_llm.py"))["main"](*videos)
    silent, loud, bad = map(json.loads, capsys.readouterr().out.splitlines())
    assert silent["seconds"] == [kinds.VARIABLE_TIMES[frame] / 1000 for frame in silent["frames"]]
    assert (len(silent["frames"]), silent["sound"]) == (4, 0)
    assert (loud["frames"], loud["grid"], loud["sound"]) == ([0, 12, 25, 37, 50, 62, 75, 87], [4, 4, 4], 3.52)
    assert bad["error"] == "empty"


# 16 and 30 frames at 25 fps fill 9 and 17 at 16 fps.
GENERATOR_FILES = {
    "square.png": (1, (60, 60), [3, 1, 64, 64]),
    "wide.png": (1, (60, 96), [3, 1, 48, 80]),
    "short.mp4": (16, (36, 64), [3, 9, 48, 80]),
    "tall.mp4": (30, (112, 64), [3, 9, 80, 48]),
    "long.mp4": (30, (36, 64), [3, 17, 48, 80]),
}
GENERATOR_ROWS = [f"{number}{name}" for name in GENERATOR_FILES for number in range(8)]


def printed(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


@pytest.fixture(scope="module")
def pretraining(tmp_path_factory):
    """The folder, and the steps that both examples printed on two ranks."""
    folder = tmp_path_factory.mktemp("pretraining")
    for name, (frames, size, _) in GENERATOR_FILES.items():
        if frames == 1:
            PIL.Image.new("RGB", size[::-1]).save(folder / name)
        else:
            write(folder / name, numbered.encode(frames=frames, size=size))
    for row in GENERATOR_ROWS:
        write(folder / row, b"<html>" if row in ("0long.mp4", "0wide.png") else folder / row[1:])
    write(
        folder / "clips.csv",
        "".join(["path,caption\n", *(f"{row},{row}\n" for row in GENERATOR_ROWS)]).encode(),
    )
    for shard, count in enumerate((7, 11)):
        members = {}
        for name in (f"{shard}-{row}" for row in range(count)):
            members[f"{name}.mp4"] = b"<html>" if name.endswith("-2") else (folder / "long.mp4").read_bytes()
            members[f"{name}.txt"] = name.encode()
        write_tar(folder / f"s-{shard}.tar", members)
    commands = [
        [EXAMPLES / "generator.py", folder / "clips.csv", folder / "checkpoint.json", "3"],
        [EXAMPLES / "stream.py", folder / "s-{0..1}.tar", folder / "quarantine"],
    ]
    launched = torchrun(REPO / "tests" / "support" / "several_examples.py", json.dumps(commands, default=str))
    return folder, printed(launched.stdout)


@pytest.mark.slow
def test_a_generators_epoch_stops_on_two_ranks_and_ends_on_one(pretraining, capsys):
    folder, steps = pretraining
    first = [step for step in steps if "replaced" in step]
    runpy.run_path(str(EXAMPLES / "generator.py"))["main"](folder / "clips.csv", folder / "checkpoint.json")
    asked = []
    for step in first + printed(capsys.readouterr().out):
        for caption, replaced in zip(step["captions"], step["replaced"], strict=True):
            assert step["shape"][1:] == GENERATOR_FILES[caption[1:]][2]
            assert caption not in ("0long.mp4", "0wide.png")
            asked.append(caption if replaced < 0 else GENERATOR_ROWS[replaced])
    assert (len(first), set(asked)) == (6, set(GENERATOR_ROWS))
    # Two buckets have an odd row, beside which another evens out the ranks.
    assert len(asked) <= len(GENERATOR_ROWS) + 2


@pytest.mark.slow
def test_two_ranks_stream_shards_and_stop_together(pretraining):
    folder, steps = pretraining
    steps = [step for step in steps if "rank" in step]
    assert sorted(step["rank"] for step in steps) == [0, 0, 0, 1, 1, 1]
    assert [step["shape"] for step in steps] == [[2, 8, 3, 32, 32]] * 6
    captions = {caption for step in steps for caption in step["captions"]}
    assert (len(captions), captions & {"0-2", "1-2"}) == (12, set())
    quarantined = [entry.source for entry in sureframe.Quarantine(folder / "quarantine").entries()]
    assert f"tar://0-2.mp4::{folder}/s-0.tar" in quarantined


def test_sliding_windows_find_the_one_odd_frame(tmp_path, capsys):
    video = numbered.encode(frames=300, picture=lambda number: numbered.draw(65535 * (number == 299)))
    runpy.run_path(str(EXAMPLES / "sliding_window.py"))["main"](write(tmp_path / "long.mp4", video))
    assert capsys.readouterr().out == "296 windows; the most motion is at 11.88 s\n"
