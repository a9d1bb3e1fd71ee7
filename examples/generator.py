"""A video generator's data: captioned videos and pictures, in buckets of 4k+1 frames.

torchrun --nproc-per-node 2 examples/generator.py clips.csv checkpoint.json 1000   # Stops after 1000 steps.
python examples/generator.py clips.csv checkpoint.json                            # Ends that epoch on one rank.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed

import sureframe

# (frames, height, width): batch size. A causal VAE takes 4k+1 frames, and a picture is k = 0.
BUCKETS = {(1, 64, 64): 4, (1, 48, 80): 4, (9, 48, 80): 2, (9, 80, 48): 2, (17, 48, 80): 1}


def main(manifest, checkpoint, steps=None):
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    checkpoint = Path(checkpoint)
    dataset = sureframe.VideoDataset(
        manifest,
        sureframe.Window(17, fps=16),  # Each bucket has its own length.
        columns=["caption"],
        images=True,
        layout="CTHW",
        dtype=torch.float32,
        mean=0.5,
        std=0.5,
    )
    with sureframe.VideoLoader(dataset, batch_sampler=sureframe.BucketSampler(dataset, BUCKETS)) as loader:
        if checkpoint.exists():
            loader.load_state_dict(json.loads(checkpoint.read_text()))
        for batch in itertools.islice(loader, steps and int(steps)):
            # A bad file was replaced by another row of its bucket, with that row's caption.
            step = {
                "shape": batch.frames.shape,
                "captions": batch["caption"],
                "replaced": batch.replaced.tolist(),
            }
            sys.stdout.write(json.dumps(step) + "\n")
        if int(os.environ.get("RANK", "0")) == 0:
            checkpoint.write_text(json.dumps(loader.state_dict()))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
