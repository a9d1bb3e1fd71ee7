"""A robot dataset in LeRobot v3's layout: every camera of each step, from files that hold many episodes.

torchrun --nproc-per-node=2 examples/robot.py DATASET_FOLDER
"""

import json
import sys
from pathlib import Path

import pandas
import torch

import sureframe


def now_and_just_before(info, step):
    """Times count from the episode's start. One before that is masked, and so is one with no frame within 10 ms."""
    now = step["timestamp"]
    return sureframe.Timestamps([now - 3 / info.fps, now], match="nearest", within=0.01)


def steps_of(folder):
    features = json.loads(Path(folder, "meta/info.json").read_text())["features"]
    cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
    episodes = pandas.read_parquet(Path(folder, "meta/episodes")).filter(regex="^(episode_index$|videos/)")
    steps = pandas.read_parquet(Path(folder, "data")).merge(episodes, on="episode_index")
    file = "CAMERA/chunk-{CAMERA/chunk_index:03d}/file-{CAMERA/file_index:03d}.mp4"
    return sureframe.VideoDataset(
        steps,
        now_and_just_before,
        root=folder,
        path={camera: file.replace("CAMERA", f"videos/{camera}") for camera in cameras},
        start={camera: f"videos/{camera}/from_timestamp" for camera in cameras},
        end={camera: f"videos/{camera}/to_timestamp" for camera in cameras},
        columns=["action"],
    )


def batches(folder):
    with sureframe.VideoLoader(steps_of(folder), batch_size=16, shuffle=True) as loader:
        yield from loader


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for batch in batches(sys.argv[1]):
        print({camera: tuple(frames.shape) for camera, frames in batch.frames.items()}, batch["action"][0])
    torch.distributed.destroy_process_group()
