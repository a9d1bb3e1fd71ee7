"""Each file in examples/ runs, and does what it says."""

import re
import sys

import pytest

import kinds
import numbered
from truth import GOOD, REPO, class_folders, run, torchrun, write

EXAMPLES = REPO / "examples"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 20, bad={0, 5, 10, 15, 20})


def test_ddp_training_learns_with_a_fifth_of_the_files_broken(data, tmp_path):
    epochs = re.findall(
        r"loss (\S+), replaced (\d+)", torchrun(EXAMPLES / "train_ddp.py", data, tmp_path).stdout
    )
    assert [replaced for _, replaced in epochs] == ["5"] * 4
    assert float(epochs[-1][0]) < float(epochs[0][0]) / 2


def test_lightning_sets_the_epoch_and_learns(data, tmp_path):
    assert (
        "epoch 2: accuracy 1.00"
        in run([sys.executable, EXAMPLES / "train_lightning.py", data], cwd=tmp_path).stdout
    )


def test_a_video_processor_is_told_true_times_for_a_variable_rate():
    printed = run([sys.executable, EXAMPLES / "video_llm.py", GOOD / "h264_variable_rate.mp4"]).stdout
    frames, seconds = (line.split()[1:] for line in printed.splitlines()[-2:])
    assert seconds == [f"{kinds.VARIABLE_TIMES[int(frame)] / 1000:.3f}" for frame in frames]
    assert (len(frames), frames[-1]) == (4, "39")


def test_sliding_windows_find_the_one_odd_frame(tmp_path):
    video = numbered.encode(frames=300, picture=lambda number: numbered.draw(65535 * (number == 299)))
    printed = run(
        [sys.executable, EXAMPLES / "sliding_window.py", write(tmp_path / "long.mp4", video)]
    ).stdout
    assert printed == "296 windows; the most motion is at 11.88 s\n"
