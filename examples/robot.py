"""A robot dataset as LeRobot stores one: a table of steps, each with a float32 time in a long video.

python examples/robot.py STEPS.parquet
"""

import sys

import sureframe


def now_and_just_before(info, step):
    """A time before the episode's start is masked, and so is one with no frame within 10 ms."""
    return sureframe.Timestamps([step["timestamp"] - 0.1, step["timestamp"]], match="nearest", within=0.01)


def batches(steps):
    dataset = sureframe.VideoDataset(steps, now_and_just_before, columns=["action"])
    with sureframe.VideoLoader(dataset, batch_size=32, shuffle=True) as loader:
        yield from loader


if __name__ == "__main__":
    for batch in batches(sys.argv[1]):
        print(batch.frames.shape, batch.mask.sum().item(), batch.columns["action"][0])
