"""Users' own backends, written against the first release. They are never edited."""

from sureframe.backends import PyAV


class Counting:
    """The manual's example of a user's own backend, as released."""

    name = "counting"
    accelerated = False

    def preflight(self):
        """Raise BackendError if the machine lacks something."""

    def check(self, index, runs):
        """Raise BackendError to pass this video on."""

    def decode(self, video, runs, gpu):
        print(sum(run.last - run.first + 1 for run in runs), "packets")
        yield from video.frames(runs)


class AcceleratedCounting(Counting):
    accelerated = True


class DerivedFromPyAV(PyAV):
    name = "counting"
