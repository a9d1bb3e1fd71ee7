"""The CPU time of starting workers, and their memory: one, against 16.

A worker counts as started once it has decoded a frame of a tiny clip. The time is that of the caller, the template
and the workers together, from making the decoder to closing it.
"""

import resource
import time

import numpy as np
import psutil

import sureframe

from measure import FIXTURES, SCRATCH, megabytes, show

CLIP = FIXTURES / "videos" / "good" / "h264.mp4"
COUNTS = (1, 16)
ROUNDS = 7


def cpu_seconds():
    """A descendant's time is counted once it has been reaped."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + ended.ru_utime + ended.ru_stime


def start(count):
    """Returns the milliseconds of CPU, and the megabytes of all the processes that were started."""
    before = cpu_seconds()
    with sureframe.Decoder(workers=1, backends="pyav", index_cache=SCRATCH.name) as decoder:
        # Each stream holds a worker of its own, so the count doesn't depend on how a batch is scheduled.
        streams = [decoder.windows(CLIP, 1) for _ in range(count)]
        for stream in streams:
            next(stream)
        paused = time.process_time()
        processes = psutil.Process().children(recursive=True)
        assert len(processes) >= count
        memory = megabytes(processes)
        before += time.process_time() - paused
    return 1000 * (cpu_seconds() - before), memory


if __name__ == "__main__":
    start(1)  # The caller does its own imports, and the index is stored.
    rounds = [[start(count) for count in COUNTS] for _ in range(ROUNDS)]
    medians = np.median(rounds, axis=0)
    rows = [
        (count, milliseconds, f"{milliseconds / medians[0, 0]:.2f}x", memory)
        for count, (milliseconds, memory) in zip(COUNTS, medians, strict=True)
    ]
    show(["Workers", "CPU, ms", "Against one", "Memory, MB"], rows)
