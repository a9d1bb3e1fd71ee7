"""Backends that stand in for a device by sleeping, for scheduling.py. A worker imports them from here."""

import functools
import time


class Sleeping:
    """Waits, then decodes on the CPU. So it is a slow device that also competes for the CPU."""

    name = "device"
    accelerated = True

    def __init__(self, seconds):
        self.seconds = seconds

    def preflight(self):
        pass

    def check(self, index, runs):
        pass

    def decode(self, video, runs, gpu):
        time.sleep(self.seconds)
        yield from video.frames(runs)


class Remembering(Sleeping):
    """Waits, then gives the frames that the CPU decoded the first time. So its decoding uses no CPU."""

    def decode(self, video, runs, gpu):
        time.sleep(self.seconds)
        frames = _remembered(video.content.size, tuple(runs))
        if not frames:
            frames[:] = list(video.frames(runs))
        yield from frames


@functools.cache
def _remembered(size, runs):
    return []
