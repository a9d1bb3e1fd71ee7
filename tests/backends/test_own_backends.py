"""A backend of the user's own, written as the manual shows."""

import pytest

import sureframe

from own_backends import AcceleratedCounting, Counting, DerivedFromPyAV
from truth import GOOD, numbers


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(
    "backend",
    [Counting(), AcceleratedCounting(), AcceleratedCounting, "own_backends:Counting", DerivedFromPyAV()],
    ids=["instance", "accelerated", "class", "name", "subclass"],
)
def test_a_users_own_backend_decodes_the_first_sample(backend, isolate):
    clip = sureframe.sample(GOOD / "h264.mp4", 4, backends=[backend, "pyav"], isolate=isolate)
    assert clip.backend == "counting"
    assert numbers(clip.frames) == [0, 13, 26, 39]
