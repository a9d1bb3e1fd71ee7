"""finetune.py under Lightning, on one rank or many. The loader shards its sampler's rows by itself.

torchrun --nproc-per-node=2 examples/train_lightning.py DATA OUTPUT_FOLDER
"""

import os
import sys

import lightning
import torch
from finetune import balanced, datasets, network, scores_over_views
from torch import nn

import sureframe


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.network = network(classes)

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.network(batch.frames), batch.labels)

    def test_step(self, batch, _):
        right = scores_over_views(self.network, batch.frames).argmax(1) == batch.labels
        totals = {"right": right.sum().float(), "videos": batch.ok.sum().float()}
        self.log_dict(totals, reduce_fx="sum", sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main(data, output):
    torch.manual_seed(0)
    train, validation = datasets(data)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        max_epochs=4, devices=ranks, default_root_dir=output, enable_progress_bar=False
    )
    model = Classifier(len(train.classes))
    trainer.fit(model, sureframe.VideoLoader(train, 4, sampler=balanced(train)))
    (totals,) = trainer.test(model, sureframe.VideoLoader(validation, 4), verbose=False)
    trainer.print(f"accuracy {totals['right'] / totals['videos']:.2f} on {totals['videos']:.0f} videos")


if __name__ == "__main__":
    main(*sys.argv[1:])
