"""One sample of 8 frames with a short side of 256, from a closed file with a cold index, beside each peer.

python benchmarks/sampling.py [FOLDER]
"""

import functools
import sys
import time
from pathlib import Path

# This comes first, since it chooses the FFmpeg that torchcodec loads.
from peers import PEERS, cv2, is_right, plain_pyav, routes, uniform  # isort: skip

import av
import numpy as np
import torch

import sureframe
from sureframe.manifests.rows import looks_like_video

import footage
from measure import SCRATCH, in_child, laps, lead, on_cores, race, ratio, show, unseen

FRAMES = 8
ROUNDS = 5


def quickest_right(calls, truth, limit):
    """Each is tried in a child first, since a peer may hang or crash. None if all fail."""
    right = [call for call in calls if in_child(functools.partial(is_right, call, *truth), limit)]
    if len(right) < 2:
        return next(iter(right), None)
    times = race({call: call for call in right}, 1, seconds=0.5)
    return min(right, key=times.get)


def compare(path, decoder):
    clip = decoder.sample(path, FRAMES)
    request = (path, uniform(FRAMES), tuple(clip.frames.shape[2:]), 1)
    started = time.perf_counter()
    truth = plain_pyav(*request, clip.info.num_frames)
    limit = 3 + 10 * (time.perf_counter() - started)
    assert is_right(lambda: (clip.indices.tolist(), clip.frames), *truth)

    calls = {}
    for name in PEERS:
        tries = [functools.partial(route, *request) for route in routes(name, scaling=True)]
        call = quickest_right(tries, truth, limit)
        if call is not None:
            calls[name] = call
    times = laps({"sureframe": lambda: decoder.sample(unseen(path), FRAMES), **calls}, ROUNDS, seconds=3)
    cells = [np.median(times[name]) if name in times else "-" for name in ("sureframe", *PEERS)]
    ratios = [ratio(times[name], times["sureframe"]) for name in calls]
    return path.name, *cells, lead(min(ratios)) if ratios else "-"


def rows(paths):
    with on_cores(1), sureframe.Decoder(size=256, index_cache=SCRATCH.name) as decoder:
        for path in paths:
            try:
                yield compare(path, decoder)
            except (sureframe.SureframeError, av.FFmpegError, KeyError) as error:
                print(f"Left out {path.name}: {error}", file=sys.stderr)


def main(folder=None):
    if folder is None:
        paths = [footage.clip(name) for name in footage.CLIPS if "1080p" not in name]
    else:
        paths = [path for path in sorted(Path(folder).rglob("*")) if looks_like_video(path.name)]
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    show(["Milliseconds", "sureframe", *PEERS, "Lead"], rows(paths))


if __name__ == "__main__":
    main(*sys.argv[1:])
