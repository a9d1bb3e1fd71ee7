"""Slots may move to cheaper frames, and say where they went."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import sureframe

import numbered
from truth import numbers

VIDEO = numbered.encode(frames=120, gop=20, bframes=3, size=(72, 128), params="open-gop=1")


@settings(max_examples=60)
@given(st.lists(st.integers(0, 119), min_size=1, max_size=30), st.floats(0, 3))
def test_moved_slots_stay_near_in_order_and_distinct(asked, tolerance):
    clip = sureframe.sample(VIDEO, asked, tolerance=tolerance)
    moved = clip.indices.numpy()
    assert numbers(clip.frames) == moved.tolist()
    assert np.allclose(clip.timestamps, moved / 25)
    assert np.abs(moved - asked).max() / 25 <= tolerance + 1e-6
    assert np.array_equal(np.sign(moved[:, None] - moved), np.sign(np.array(asked)[:, None] - asked))


def test_slots_move_to_keyframes_only_when_allowed():
    assert sureframe.sample(VIDEO, [17, 44, 95], tolerance=0.25).indices.tolist() == [20, 40, 100]
    assert sureframe.sample(VIDEO, [17, 44, 95]).indices.tolist() == [17, 44, 95]
