"""Run by each rank in test_examples.py. It trains for two epochs, and writes each clip's row and random number.

Hugging Face's Trainer then trains the last step again, from a checkpoint.
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

import sureframe

trainer, folder, seen = sys.argv[1], Path(sys.argv[2]), []
torch.manual_seed(0)
dataset = sureframe.VideoDataset(folder / "data", 1, crop=8, transform=lambda _: torch.rand(1))
loader = sureframe.VideoLoader(dataset, 2, shuffle=True, transform_workers=1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, frames, id, labels=None):
        seen.extend(zip(id.tolist(), frames.flatten().tolist(), strict=True))
        return {"loss": self.layer(frames.to(self.layer.weight)).sum()}


if trainer == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, _):
            return self.model(batch.frames, batch.ids)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=2, devices=2, accelerator="cpu", precision="64-true", **quiet).fit(
        Module(), loader
    )
elif trainer == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(Model(), loader)
    for _ in range(2):
        for batch in loader:
            accelerator.backward(model(batch.frames, batch.ids)["loss"])
else:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder, num_train_epochs=2, per_device_train_batch_size=2, use_cpu=True, save_steps=3
    )
    Trainer(Model(), arguments, train_dataset=dataset).train()
    torch.distributed.barrier()
    torch.serialization.register_package(
        0, lambda _: None, lambda data, place: data
    )  # It can't load to "cpu:0".
    Trainer(Model(), arguments, train_dataset=dataset).train(str(folder / "checkpoint-3"))
(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
