"""81 frames at 16 fps with their captions, from tar shards, as for a video generator. Short clips are skipped.

python examples/captioned_shards.py 'shards/s-{000..999}.tar'
"""

import sys

import torch

import sureframe


def main(shards):
    dataset = sureframe.VideoDataset(
        shards,
        sureframe.Window(81, fps=16),
        columns=["txt"],
        short="skip",
        size=(64, 96),
        layout="CTHW",
        dtype=torch.float32,
        mean=0.5,
        std=0.5,
    )
    # Shuffling replaces a clip that is short or bad by another, with that clip's caption.
    with sureframe.VideoLoader(dataset, batch_size=2, shuffle=True) as loader:
        for batch in loader:
            print(tuple(batch.frames.shape), batch.columns["txt"])


if __name__ == "__main__":
    main(*sys.argv[1:])
