"""The same loader under Lightning's Trainer, which sets its epoch and saves its place.

python examples/train_lightning.py DATA_FOLDER
"""

import sys

import lightning
import torch
from torch import nn

import sureframe


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv3d(3, 16, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
            nn.Linear(16, classes),
        )

    def training_step(self, batch, _):
        losses = nn.functional.cross_entropy(self.network(batch.frames), batch.labels, reduction="none")
        return (losses * batch.ok).mean()

    def validation_step(self, batch, _):
        # Only good videos count, and each once.
        if batch.ok.any():
            right = self.network(batch.frames).argmax(1) == batch.labels
            self.log("accuracy", right[batch.ok].float().mean(), batch_size=int(batch.ok.sum()))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main(data):
    torch.manual_seed(0)
    options = {"size": 40, "crop": 32, "layout": "CTHW", "dtype": torch.float32, "mean": 0.45, "std": 0.225}
    with sureframe.VideoDataset(data, 8, **options) as dataset:
        training = sureframe.VideoLoader(dataset, batch_size=4, shuffle=True, max_failures=0.3)
        validation = sureframe.VideoLoader(dataset, batch_size=4, max_failures=0.3)
        trainer = lightning.Trainer(
            max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False
        )
        trainer.fit(Classifier(len(dataset.classes)), training, validation)
    print(f"epoch {training.epoch}: accuracy {trainer.callback_metrics['accuracy']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
