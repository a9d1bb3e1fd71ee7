"""Eight frames of a 60 MB MP4 on loopback HTTP and S3 servers that wait 30 ms before each answer.

python benchmarks/remote.py
"""

import logging
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

import fsspec

import sureframe

import footage
from measure import show
from servers import S3Server, Server

LATENCY = 0.03


def measured(server, url, expected, **options):
    with (
        tempfile.TemporaryDirectory() as cache,
        sureframe.Decoder(backends=["pyav"], index_cache=cache, **options) as decoder,
    ):
        decoder.probe(footage.clip("h264_256p.mp4"))  # It starts the worker.
        for index in ("cold", "warm"):
            server.requests = server.sent = 0
            started = time.perf_counter()
            assert decoder.sample(url, 8).frames.equal(expected)
            yield index, server.requests, f"{server.sent / 1e6:.2f}", 1000 * (time.perf_counter() - started)


def main():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    path = footage.looped(150, 1080)
    data = path.read_bytes()
    expected = sureframe.sample(path, 8, backends=["pyav"], index_cache=False).frames
    with Server() as http, S3Server() as s3:
        http.latency = s3.latency = LATENCY
        bucket = fsspec.filesystem("s3", **s3.access)
        bucket.mkdir("videos")
        bucket.pipe("videos/a.mp4", data)
        cases = {
            "HTTP": measured(http, http.add("a.mp4", data), expected),
            "S3": measured(s3, "s3://videos/a.mp4", expected, storage_options=s3.access),
        }
        http.tag = len  # A checksum of the whole file for each request would be most of the time.
        show(
            [f"8 frames of {len(data) / 1e6:.0f} MB at 1080p", "Index", "Requests", "MB", "ms"],
            [(name, *row) for name in cases for row in cases[name]],
        )


if __name__ == "__main__":
    main()
