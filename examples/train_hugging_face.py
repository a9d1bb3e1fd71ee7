"""finetune.py under the Hugging Face Trainer, which makes its own DataLoader and shards it.

torchrun --nproc-per-node=2 examples/train_hugging_face.py DATA OUTPUT_FOLDER
"""

import sys

import torch
from finetune import datasets, network, scores_over_views
from torch import nn
from transformers import Trainer, TrainingArguments


class Classifier(nn.Module):
    """The Trainer passes the keys of an item that ``forward`` names. A broken file has the label -100."""

    def __init__(self, classes):
        super().__init__()
        self.network = network(classes)

    def forward(self, frames, labels):
        logits = self.network(frames) if self.training else scores_over_views(self.network, frames).log()
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def main(data, output):
    torch.manual_seed(0)
    train, validation = datasets(data)
    arguments = TrainingArguments(
        output,
        num_train_epochs=4,
        per_device_train_batch_size=4,
        learning_rate=0.05,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(Classifier(len(train.classes)), arguments, train_dataset=train)
    trainer.train()
    logits, labels, _ = trainer.predict(validation)
    ok = labels != -100
    print(f"accuracy {(logits.argmax(1) == labels)[ok].mean():.2f} on {ok.sum()} videos")


if __name__ == "__main__":
    main(*sys.argv[1:])
