"""On how many of the sound fixtures each library returns the 8 frames that a sequential decode shows.

python benchmarks/right_frames.py
"""

import logging
import sys

import numpy as np

import sureframe

from measure import FIXTURES, in_child, show
from peers import PEERS, spread

sys.path[:0] = [str(FIXTURES), str(FIXTURES.parent / "tests" / "support")]
import kinds
import numbered
from truth import sequential

VERDICTS = {True: "right", False: "wrong, with no error", None: "error, crash or hang"}


def ours(path, count, size, threads):
    return None, sureframe.sample(path, count, size=size, fit="stretch", layout="THWC").frames


def verdict(route, name, count):
    """Rotation and mirroring are not held against any library."""
    expected = [kinds.FIRST.get(name, 0) + index for index in spread(count, 8)]

    def is_right():
        frames = np.asarray(route(FIXTURES / "videos" / "good" / name, 8, (128, 128), 1)[1])
        views = [np.rot90(frames, turns, (1, 2))[:, :, ::flip] for turns in range(4) for flip in (1, -1)]
        return any([numbered.read(frame)[0] for frame in view] == expected for view in views)

    return in_child(is_right, 10)


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    counts = {name: sum(1 for _ in sequential(FIXTURES / "videos" / "good" / name)) for name in kinds.GOOD}
    rows = []
    for library, route in {"sureframe": ours, **{name: routes[-1] for name, routes in PEERS.items()}}.items():
        found = [verdict(route, name, count) for name, count in counts.items()]
        rows.append((library, *map(found.count, VERDICTS)))
    show([f"Of {len(counts)} files", *VERDICTS.values()], rows)
