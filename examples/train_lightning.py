"""finetune.py under Lightning, on one rank or many. The loader shards its sampler's rows by itself.

torchrun --nproc-per-node=2 examples/train_lightning.py DATA OUTPUT_FOLDER
"""

import os
import sys

import lightning
import numpy as np
import torch
from finetune import TENSORS, network
from torch import nn
from torch.utils.data import WeightedRandomSampler

import sureframe


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.network = network(classes)

    def training_step(self, batch, _):
        losses = nn.functional.cross_entropy(self.network(batch.frames), batch.labels, reduction="none")
        return (losses * batch.ok).mean()

    def test_step(self, batch, _):
        scores = self.network(batch.frames.flatten(0, 1)).unflatten(0, (len(batch), -1)).softmax(-1).mean(1)
        right = (scores.argmax(1) == batch.labels) & batch.ok
        totals = {"right": right.sum().float(), "videos": batch.ok.sum().float()}
        self.log_dict(totals, reduce_fx="sum", sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main(data, output):
    torch.manual_seed(0)
    window, crop = sureframe.Window(4, stride=2), sureframe.RandomResizedCrop(32, scale=(0.6, 1), flip=0.5)
    train = sureframe.VideoDataset(data, window, crop=crop, seed=None, **TENSORS)
    test = sureframe.VideoDataset(
        data, sureframe.Views(window, 3), size=32, crop=32, classes=train.classes, **TENSORS
    )
    balanced = WeightedRandomSampler(1 / np.bincount(train.labels)[train.labels], len(train))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        max_epochs=5, devices=ranks, default_root_dir=output, enable_progress_bar=False
    )
    model = Classifier(len(train.classes))
    trainer.fit(model, sureframe.VideoLoader(train, 4, sampler=balanced, max_failures=0.5))
    (totals,) = trainer.test(model, sureframe.VideoLoader(test, 4, max_failures=0.5), verbose=False)
    trainer.print(f"accuracy {totals['right'] / totals['videos']:.2f} on {totals['videos']:.0f} videos")


if __name__ == "__main__":
    main(*sys.argv[1:])
