"""Run a model over every 5-frame window of a long video, decoding each frame once.

python examples/sliding_window.py VIDEO
"""

import sys

import torch

import sureframe


def motion(windows):
    """Stands in for a model: how much each window's last frame differs from its first."""
    return (windows[:, -1] - windows[:, 0]).abs().mean((1, 2, 3))


def main(video):
    scores, times = [], []
    with sureframe.Decoder(size=64, dtype=torch.float32) as decoder:
        for batch in decoder.windows(video, length=5, step=1, batch_size=32):
            scores.append(motion(batch.frames) * batch.mask.all(1))
            times.append(batch.timestamps[:, 2])
    scores, times = torch.cat(scores), torch.cat(times)
    print(f"{len(scores)} windows; the most motion is at {times[scores.argmax()]:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
