"""finetune.py under the Hugging Face Trainer, which makes its own DataLoader and shards it.

torchrun --nproc-per-node=2 examples/train_hugging_face.py DATA OUTPUT_FOLDER
"""

import sys

import numpy as np
import torch
from finetune import TENSORS, network
from torch import nn
from torch.utils.data import Subset, WeightedRandomSampler
from transformers import Trainer, TrainingArguments

import sureframe


class Classifier(nn.Module):
    """The Trainer passes the keys of an item that ``forward`` names."""

    def __init__(self, classes):
        super().__init__()
        self.network = network(classes)

    def forward(self, frames, labels, ok):
        views = frames if frames.ndim == 6 else frames[:, None]
        logits = self.network(views.flatten(0, 1)).unflatten(0, views.shape[:2]).mean(1)
        loss = (nn.functional.cross_entropy(logits, labels, reduction="none") * ok).mean()
        return {"loss": loss, "logits": logits, "ok": ok}


def main(data, output):
    torch.manual_seed(0)
    window, crop = sureframe.Window(4, stride=2), sureframe.RandomResizedCrop(32, scale=(0.6, 1), flip=0.5)
    # With seed=None every draw is new, though the Trainer never calls set_epoch.
    train = sureframe.VideoDataset(data, window, crop=crop, seed=None, on_error="replace", **TENSORS)
    test = sureframe.VideoDataset(
        data, sureframe.Views(window, 3), size=32, crop=32, classes=train.classes, **TENSORS
    )
    # The Trainer takes no sampler, so the balanced rows of five epochs are drawn here.
    balanced = Subset(
        train, list(WeightedRandomSampler(1 / np.bincount(train.labels)[train.labels], 5 * len(train)))
    )
    arguments = TrainingArguments(
        output,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=0.05,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(Classifier(len(train.classes)), arguments, train_dataset=balanced)
    trainer.train()
    (logits, ok), labels, _ = trainer.predict(test)
    print(f"accuracy {(logits.argmax(1) == labels)[ok].mean():.2f} on {ok.sum()} videos")


if __name__ == "__main__":
    main(*sys.argv[1:])
