"""Class-balanced fine-tuning on random windows and crops, then multi-view evaluation that counts each video once.

python examples/finetune.py DATA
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


def main(data):
    torch.manual_seed(0)
    window, crop = sureframe.Window(4, stride=2), sureframe.RandomResizedCrop(32, scale=(0.6, 1), flip=0.5)
    train = sureframe.VideoDataset(data, window, crop=crop, seed=None, **TENSORS)
    balanced = WeightedRandomSampler(1 / np.bincount(train.labels)[train.labels], len(train))
    model = network(len(train.classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with sureframe.VideoLoader(train, 4, sampler=balanced, max_failures=0.5) as loader:
        for _ in range(4):
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(batch.frames), batch.labels).backward()
                optimizer.step()

    test = sureframe.VideoDataset(
        data, sureframe.Views(window, 3), size=32, crop=32, classes=train.classes, **TENSORS
    )
    right = videos = 0
    with sureframe.VideoLoader(test, 4, max_failures=0.5) as loader, torch.no_grad():
        for batch in loader:
            scores = model(batch.frames.flatten(0, 1)).unflatten(0, (len(batch), -1)).softmax(-1).mean(1)
            right += (scores.argmax(1) == batch.labels)[batch.ok].sum().item()
            videos += batch.ok.sum().item()
    print(f"accuracy {right / videos:.2f} on {videos} videos")


if __name__ == "__main__":
    main(*sys.argv[1:])
