"""Sampling by time gives the same moments, whatever the rate and however long the video."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
import pytest

import sureframe
from sureframe import AtFps, Timestamps, Uniform, Window

import kinds
import numbered
from truth import GOOD, numbers, write

RATES = [24, Fraction(30000, 1001), 30, 60, None]


@functools.cache
def scene(rate, container):
    """Four seconds, each frame showing its own time in milliseconds, and the longest gap between frames."""
    times = (
        np.cumsum([0] + [10, 50, 20, 40, 30] * 27)[:134]
        if rate is None
        else np.arange(round(4 * rate)) * 1000 / rate
    )
    shown = [round(time) for time in times]
    options = {"times": shown} if rate is None else {"rate": rate}
    video = numbered.encode(
        container, frames=len(shown), picture=lambda n: numbered.draw(shown[n]), **options
    )
    return video, max(np.diff(shown))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize(
    ("sampler", "moments"),
    [
        (AtFps(5, max_frames=20), range(0, 4000, 200)),
        (Window(8, stride=2, fps=10, at=0.0), range(0, 1600, 200)),
        (Uniform(4, "center", by="time"), range(500, 4000, 1000)),
        (Uniform(3, by="time", start=1, end=3), (1000, 2000, 3000)),
    ],
)
def test_one_scene_gives_the_same_moments_at_any_rate(decoder, rate, container, sampler, moments):
    video, gap = scene(rate, container)
    clip = decoder.sample(video, sampler)
    assert np.abs(np.array(numbers(clip.frames)) - moments).max() <= gap + 1
    assert np.abs(clip.timestamps.numpy() * 1000 - numbers(clip.frames)).max() <= 1
    assert clip.info.variable_rate == (rate is None)
    assert rate is None or clip.info.fps == pytest.approx(float(rate), abs=0.001)


@pytest.mark.parametrize("name", [name for name in kinds.GOOD if "variable" not in name])
def test_timestamps_start_at_zero_and_survive_broken_clocks(decoder, name):
    clip = decoder.sample(GOOD / name, lambda info: list(range(info.num_frames)))
    assert clip.timestamps.tolist() == pytest.approx(np.arange(clip.info.num_frames) / 25)
    assert (clip.info.fps, clip.info.duration) == (25, clip.info.num_frames / 25)


@pytest.fixture(scope="module")
def hour(tmp_path_factory):
    """Fifty frames of 29.97 fps, repeated for an hour."""
    rate = Fraction(30000, 1001)
    part = numbered.encode(frames=50, gop=50, bframes=2, rate=rate, size=(72, 128), options={"crf": "8"})
    with av.open(io.BytesIO(part)) as source, numbered.Output("mp4", None) as target:
        stream = target.container.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        for repeat in range(2158):
            for packet in packets:
                copy, shift = av.Packet(bytes(packet)), repeat * 50 * packet.duration
                copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, packet.duration
                copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                target.container.mux(copy)
    return write(tmp_path_factory.mktemp("hour") / "hour.mp4", target.data)


def test_one_frame_a_second_gives_300_slots_for_ten_seconds_and_for_an_hour(decoder, hour):
    short = decoder.sample(numbered.encode(frames=50, rate=5), AtFps(1, max_frames=300))
    assert short.mask.tolist() == [True] * 10 + [False] * 290
    assert numbers(short.frames) == [*range(0, 50, 5), *[45] * 290]
    long = decoder.sample(hour, AtFps(1, max_frames=300))
    assert long.mask.tolist() == [True] * 300
    assert numbers(long.frames) == [second * 30000 // 1001 % 50 for second in range(300)]


def test_float_seconds_hit_their_frames_late_in_an_hour(decoder, hour):
    frames = list(range(107_000, 107_900, 37))
    clip = decoder.sample(hour, Timestamps([frame * 1001 / 30000 for frame in frames]))
    assert (clip.indices.tolist(), numbers(clip.frames)) == (frames, [frame % 50 for frame in frames])


def test_eight_frames_of_an_hour_read_only_the_table_and_their_gops(hour):
    class Counting(io.FileIO):
        total = 0

        def read(self, size=-1):
            data = super().read(size)
            self.total += len(data)
            return data

    with Counting(hour) as file:
        clip = sureframe.sample(file, 8, backends="pyav")
    assert numbers(clip.frames) == [index % 50 for index in clip.indices.tolist()]
    assert clip.info.num_frames == 107_900
    table = hour.stat().st_size - hour.read_bytes().rindex(b"moov")
    assert file.total < table + 2_000_000 < hour.stat().st_size / 4
