"""Captioned clips streamed from tar shards by WebDataset, which shards and shuffles them. Nothing is listed first.

torchrun --nproc-per-node 2 examples/stream.py 'https://host/s-{00000..09999}.tar' QUARANTINE_FOLDER
"""

import json
import sys

import webdataset
from torch import distributed

import sureframe


def main(shards, quarantine):
    distributed.init_process_group("gloo")
    rows = webdataset.WebDataset(
        shards,
        shardshuffle=100,
        nodesplitter=webdataset.split_by_node,
        handler=webdataset.warn_and_continue,  # A shard that can't be read is passed over.
    ).shuffle(100)
    stream = sureframe.VideoStream(
        rows,
        sureframe.Window(8, fps=16),
        crop=sureframe.RandomResizedCrop(32, flip=0.5),
        columns=["txt"],
        quarantine=quarantine,
    )
    # Bad videos are skipped. When one rank's shards run out, all ranks stop.
    with sureframe.VideoLoader(stream, batch_size=2, drop_last=True, max_failures=0.3) as loader:
        for batch in loader:
            step = {"rank": distributed.get_rank(), "shape": batch.frames.shape, "captions": batch["txt"]}
            sys.stdout.write(json.dumps(step) + "\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
