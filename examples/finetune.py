"""Class-balanced fine-tuning on random windows and crops, then multi-view evaluation that counts each video once.

python examples/finetune.py DATA

DATA has the folders train and val, each with a folder for every class. Some of the files may be broken.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import WeightedRandomSampler

import sureframe

TENSORS = {"layout": "CTHW", "dtype": torch.float32, "mean": 0.45, "std": 0.225}


def network(classes):
    """Stands in for your pretrained model."""
    return nn.Sequential(
        nn.Conv3d(3, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(16, classes),
    )


def datasets(data):
    window = sureframe.Window(4, stride=2)
    crop = sureframe.RandomResizedCrop(32, scale=(0.6, 1), flip=0.5)
    train = sureframe.VideoDataset(data, window, split="train", crop=crop, **TENSORS)
    validation = sureframe.VideoDataset(
        data, sureframe.Views(window, 3), split="val", size=32, crop=32, **TENSORS
    )
    return train, validation


def balanced(dataset):
    """A sampler that draws every class equally often."""
    _, class_of_row, counts = np.unique(dataset.labels, return_inverse=True, return_counts=True)
    return WeightedRandomSampler(1 / counts[class_of_row], len(dataset))


def scores_over_views(model, frames):
    """``frames`` is videos by views by the axes of a clip."""
    return model(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).softmax(-1).mean(1)


def main(data):
    torch.manual_seed(0)
    train, validation = datasets(data)
    model = network(len(train.classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with sureframe.VideoLoader(train, 4, sampler=balanced(train)) as loader:
        for _ in range(3):
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(batch.frames), batch.labels).backward()
                optimizer.step()

    model.eval()
    right = 0
    videos = 0
    with sureframe.VideoLoader(validation, 4) as loader, torch.no_grad():
        for batch in loader:
            right += (scores_over_views(model, batch.frames).argmax(1) == batch.labels).sum().item()
            videos += batch.ok.sum().item()
    print(f"accuracy {right / videos:.2f} on {videos} videos")


if __name__ == "__main__":
    main(*sys.argv[1:])
