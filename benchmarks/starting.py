"""The CPU time of starting workers, and their memory: one, against 16.

The time is that of the caller, the template and the workers together, from before the first starts until all have
been reaped. Each round starts a new template.
"""

import contextlib
import resource
import time

import numpy as np
import psutil

import sureframe
from sureframe.runtime.supervisor import Supervisor

from measure import FIXTURES, SCRATCH, megabytes, show

CLIP = FIXTURES / "videos" / "good" / "h264.mp4"
COUNTS = (1, 16)
ROUNDS = 7


def ready(stack, count):
    """Each worker has answered, and waits for its first request."""
    for _ in range(count):
        supervisor = Supervisor(shared=False)
        stack.callback(supervisor.connect(None).close)
        stack.callback(supervisor.close)


def streaming(stack, count):
    """Each worker has also opened a clip and decoded its first frames. A stream holds a worker of its own."""
    decoder = stack.enter_context(sureframe.Decoder(backends="pyav", index_cache=SCRATCH.name))
    for _ in range(count):
        next(stack.enter_context(contextlib.closing(decoder.windows(CLIP, 1))))


def cpu_seconds():
    """A descendant's time is counted once it has been reaped."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + ended.ru_utime + ended.ru_stime


def cost(start, count):
    """The milliseconds of CPU, and the megabytes of all the processes that were started."""
    before = cpu_seconds()
    with contextlib.ExitStack() as stack:
        start(stack, count)
        paused = time.process_time()
        processes = psutil.Process().children(recursive=True)
        assert len(processes) >= count
        memory = megabytes(processes)
        before += time.process_time() - paused
    return 1000 * (cpu_seconds() - before), memory


def rows(start):
    cost(start, 1)  # The caller does its own imports, and the index is stored.
    rounds = [[cost(start, count) for count in COUNTS] for _ in range(ROUNDS)]
    medians = np.median(rounds, axis=0)
    for count, (milliseconds, memory) in zip(COUNTS, medians, strict=True):
        yield start.__name__, count, milliseconds, f"{milliseconds / medians[0, 0]:.2f}x", memory


if __name__ == "__main__":
    show(["Until", "Workers", "CPU, ms", "Against one", "Memory, MB"], [*rows(ready), *rows(streaming)])
