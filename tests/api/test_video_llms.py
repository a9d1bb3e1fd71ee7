"""Frame counts and sizes equal qwen-vl-utils', and rounded times find their frames."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from qwen_vl_utils import vision_process as qwen

import sureframe
from sureframe import AtFps, PixelBudget, Timestamps
from sureframe.sampling.slots import SamplingContext
from sureframe.sampling.timeline import Timeline

from truth import GOOD, numbers

RATES = st.sampled_from([Fraction(rate) for rate in (1, 10, 24, 25, 30, 60, "30000/1001", "24000/1001")])


def context(frames, rate):
    return SamplingContext(Timeline(np.arange(frames), 1 / rate, frames / rate))


@settings(max_examples=500)
@given(
    st.integers(30, 4000),
    st.integers(30, 4000),
    st.sampled_from([28, 32]),
    st.integers(4, 128),
    st.integers(150, 2000),
)
def test_sizes_are_qwens(height, width, factor, least, most):
    least, most = least * factor**2, most * factor**2
    assert PixelBudget(most, factor, least).size_for(height, width, 8) == qwen.smart_resize(
        height, width, factor, least, most
    )


@settings(max_examples=300)
@given(
    st.integers(2, 5000),
    RATES,
    st.sampled_from([0.5, 1, 2, 4]),
    st.integers(1, 8),
    st.integers(8, 100),
    st.booleans(),
)
def test_counts_are_qwens(frames, rate, fps, least, most, is_part):
    asked = {"fps": fps, "min_frames": least, "max_frames": most}
    start, end = (0.37, 0.37 + frames / 71) if is_part else (None, None)
    assume(not is_part or min(end, frames / rate) - start > 3 / rate)
    total = qwen.calculate_video_frame_range({"video_start": start, "video_end": end}, frames, float(rate))[2]
    slots = AtFps(**asked, pad=False, overflow="spread", multiple=2, start=start, end=end).pick(
        context(frames, rate)
    )
    assert (len(slots.indices), slots.mask.all()) == (qwen.smart_nframes(asked, total, float(rate)), True)
    assert (np.diff(slots.indices) >= 0).all()


@pytest.mark.parametrize(("pixels", "per"), [(20 * 784, "frame"), (60 * 784, "clip")])
def test_a_clip_equals_qwens_own_in_shape_and_nearly_in_pixels(monkeypatch, pixels, per):
    """Qwen counts its budget for a clip in pairs of frames."""
    sampler = AtFps(10, 6, overflow="spread", min_frames=4, multiple=2)
    whole = sureframe.sample(GOOD / "h264.mp4", 40).frames
    monkeypatch.setattr(qwen, "get_video_reader_backend", lambda: "whole")
    chosen = np.rint(np.linspace(0, 39, 6)).astype(int).tolist()
    monkeypatch.setitem(qwen.VIDEO_READER_BACKENDS, "whole", lambda _: (whole[chosen], {}, 0))
    limit = {"max_pixels": pixels} if per == "frame" else {"total_pixels": pixels / 2}
    expected = qwen.fetch_video({"video": "", "min_pixels": 4 * 784, **limit})
    clip = sureframe.sample(
        GOOD / "h264.mp4", sampler, size=PixelBudget(pixels, 28, 4 * 784, per), interpolation="bicubic"
    )
    assert (clip.frames.shape, numbers(clip.frames)) == (expected.shape, chosen)
    assert (clip.frames - expected).abs().mean() < 2


def test_a_part_of_a_video_is_sampled_on_its_own_grid():
    slots = AtFps(2, max_frames=4, start=1.1, end=2.5).pick(context(100, Fraction(10)))
    assert (slots.indices.tolist(), slots.mask.tolist()) == ([11, 16, 21, 21], [True, True, True, False])


def test_a_function_gives_each_video_its_size():
    with sureframe.Decoder(size=lambda info: (info.height // 2, info.width // 4), fit="stretch") as decoder:
        assert decoder.sample(GOOD / "h264.mp4", 2).frames.shape[2:] == (72, 64)
        assert numbers(next(decoder.windows(GOOD / "h264.mp4", 2)).frames) == [0, 1]


@pytest.mark.parametrize("rate", [Fraction(30), Fraction(30000, 1001)])
def test_float32_times_find_their_own_frames_and_times_outside_are_masked(rate):
    frames = np.random.default_rng(0).integers(0, 108_000, 400)
    times = [*np.float32(frames / float(rate)), -0.1, 4000]
    slots = Timestamps(times=times, match="nearest", within=0.001).pick(context(108_000, rate))
    assert (slots.indices.tolist(), slots.mask.tolist()) == (
        [*frames, 0, 107_999],
        [True] * 400 + [False] * 2,
    )


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: PixelBudget(783), "pixels"),
        (lambda: PixelBudget(784, min_pixels=785), "min_pixels"),
        (lambda: PixelBudget(784, per="video"), "per"),
        (lambda: AtFps(1, overflow="drop"), "overflow"),
        (lambda: AtFps(1, 3, min_frames=4), "max_frames"),
        (lambda: AtFps(1, start=2, end=1), "end"),
        (lambda: Timestamps([0], match="next"), "match"),
        (lambda: Timestamps([0], within=-1), "within"),
    ],
)
def test_what_cant_be_honoured_is_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()


@pytest.mark.parametrize("bound", [{"multiple": 2}, {"min_frames": 4}], ids=str)
def test_a_rate_above_the_source_s_is_still_cut(bound):
    clip = sureframe.sample(GOOD / "h264.mp4", sureframe.AtFps(50, 8, **bound), isolate=False)
    assert clip.indices.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
