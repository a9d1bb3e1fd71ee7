"""The wait for the first batch from 10,000 shards, on a loopback server that waits 20 ms before each answer.

python benchmarks/streams.py
"""

import io
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["no_proxy"] = "127.0.0.1"  # WebDataset downloads with curl.
sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

import numpy as np
import webdataset

from sureframe import RandomResizedCrop, VideoLoader, VideoStream, Window

import footage
from measure import show
from servers import Server

SHARDS = 10_000
CLIPS = 100
BATCH = 8
LATENCY = 0.02
ROUNDS = 3


def shard():
    video = footage.clip("h264_256p.mp4").read_bytes()
    file = io.BytesIO()
    with webdataset.TarWriter(file) as writer:
        for number in range(CLIPS):
            writer.write({"__key__": f"{number:03}", "mp4": video, "txt": f"clip {number}"})
    return file.getvalue()


def first_sample(urls):
    started = time.perf_counter()
    sample = next(iter(webdataset.WebDataset(urls, shardshuffle=100)))
    seconds = time.perf_counter() - started
    assert sample["txt"] == b"clip 0"
    return seconds


def first_batch(urls):
    """No worker is running yet, and no file has been indexed."""
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        rows = webdataset.WebDataset(urls, shardshuffle=100)
        stream = VideoStream(
            rows, Window(16, 4), crop=RandomResizedCrop(224), columns=["txt"], index_cache=cache
        )
        with VideoLoader(stream, BATCH) as loader:
            batch = next(iter(loader))
            seconds = time.perf_counter() - started
    assert batch["txt"] == [f"clip {number}" for number in range(BATCH)]
    return seconds


def main():
    data = shard()
    with Server() as server:
        server.latency = LATENCY
        server.tag = len  # A checksum of the whole shard for each request would be most of the time.
        for number in range(SHARDS):
            url = server.add(f"s-{number:05}.tar", data)
        urls = url.replace(f"{SHARDS - 1:05}.tar", f"{{00000..{SHARDS - 1:05}}}.tar")
        cases = {
            "WebDataset's first sample, not decoded": first_sample,
            f"`VideoStream`'s first batch of {BATCH} windows, with its workers' start": first_batch,
        }
        rows = []
        for name, case in cases.items():
            server.requests = 0
            seconds = np.median([case(urls) for _ in range(ROUNDS)])
            rows.append((name, f"{seconds:.2f}", server.requests // ROUNDS))
    show([f"From {SHARDS:,} shards of {CLIPS} clips", "Seconds", "Requests"], rows)


if __name__ == "__main__":
    main()
