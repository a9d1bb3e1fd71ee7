"""On how many of the intact fixtures each library returns the 8 frames that a sequential decode shows.

python benchmarks/right_frames.py
"""

import sys

# This comes first, since it chooses the FFmpeg that torchcodec loads.
from peers import PEERS, plain_pyav, spread, uniform  # isort: skip

import numpy as np

import sureframe

from measure import FIXTURES, in_child, quiet, show

sys.path[:0] = [str(FIXTURES), str(FIXTURES.parent / "tests" / "support")]
import kinds
import numbered
from truth import sequential

VERDICTS = {True: "right", False: "wrong, with no error", None: "error, crash or hang"}


def ours(path, choose, size, threads):
    return None, sureframe.sample(path, 8, size=size, fit="stretch").frames


def verdict(route, name, count):
    """Rotation and mirroring are not held against any library."""
    expected = [kinds.FIRST.get(name, 0) + index for index in spread(count, 8)]

    def is_right():
        frames = route(FIXTURES / "videos" / "good" / name, uniform(8), (128, 128), 1)[1]
        frames = frames.permute(0, 2, 3, 1).numpy()
        views = [np.rot90(frames, turns, (1, 2))[:, :, ::flip] for turns in range(4) for flip in (1, -1)]
        return any([numbered.read(frame)[0] for frame in view] == expected for view in views)

    return in_child(is_right, 12)


if __name__ == "__main__":
    quiet()
    counts = {name: sum(1 for _ in sequential(FIXTURES / "videos" / "good" / name)) for name in kinds.GOOD}
    rows = []
    # Each peer's last route is its surest.
    peers = {name: routes[-1] for name, routes in PEERS.items()}
    for library, route in {"sureframe": ours, **peers, "A plain PyAV loop": plain_pyav}.items():
        found = [verdict(route, name, count) for name, count in counts.items()]
        rows.append((library, *map(found.count, VERDICTS)))
    show([f"Of {len(counts)} files", *VERDICTS.values()], rows)
