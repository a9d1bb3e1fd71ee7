"""Train a tiny SlowFast-style classifier on a dataset in which some files are broken.

torchrun --nproc-per-node 2 examples/train_ddp.py DATA_FOLDER QUARANTINE_FOLDER
"""

import sys

import torch
from torch import distributed, nn

import sureframe


class TwoPathways(nn.Module):
    """The fast pathway sees every frame with few channels, and the slow one every fourth with more."""

    def __init__(self, classes):
        super().__init__()
        self.slow = nn.Conv3d(3, 16, (1, 5, 5), stride=(1, 4, 4))
        self.fast = nn.Conv3d(3, 4, (3, 5, 5), stride=(1, 4, 4))
        self.head = nn.Linear(20, classes)

    def forward(self, frames):
        features = self.slow(frames[:, :, ::4]), self.fast(frames)
        return self.head(torch.cat([feature.relu().mean((2, 3, 4)) for feature in features], dim=1))


def main(data, quarantine):
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    dataset = sureframe.VideoDataset(
        data,
        sureframe.Window(8, stride=2, fps=30),
        size=40,
        crop=32,
        layout="CTHW",
        dtype=torch.float32,
        mean=0.45,
        std=0.225,
        quarantine=quarantine,
    )
    model = nn.parallel.DistributedDataParallel(TwoPathways(len(dataset.classes)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with sureframe.VideoLoader(dataset, batch_size=4, shuffle=True, max_failures=0.3) as loader:
        for epoch in range(4):
            total = 0.0
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch.frames), batch.labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            if distributed.get_rank() == 0:
                print(f"epoch {epoch}: loss {total / len(loader):.4f}, replaced {loader.summary['replaced']}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
