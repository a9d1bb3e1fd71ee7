"""Deinterlacing, bicubic scaling and non-square pixels."""

import io

import av
import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as vision

import sureframe

import numbered
from truth import GOOD, difference, numbers, rgb, sequential


def bwdif(data):
    with av.open(io.BytesIO(data)) as container:
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_buffer(template=container.streams.video[0]),
            graph.add("bwdif", "mode=send_frame:deint=interlaced"),
            graph.add("buffersink"),
        ).configure()
    frames = list(sequential(data))
    for number, frame in enumerate(frames):
        frame.pts = number
        graph.push(frame)
    graph.push(None)
    return np.array([rgb(graph.pull()) for _ in frames])


@pytest.mark.parametrize("progressive", [0, 10])
def test_deinterlacing_equals_the_filter_on_the_whole_video(progressive):
    def combed(number):
        picture = numbered.draw(number)
        picture[73::2] = numbered.draw(number + 4)[73::2]
        return picture

    data = numbered.encode("h264", frames=progressive) if progressive else b""
    data += numbered.encode("h264", frames=30, first=progressive, picture=combed, params="interlaced=1:tff=1")
    expected = bwdif(data)
    with sureframe.Decoder(deinterlace=True, layout="THWC", isolate=False) as decoder:
        for wanted in ([0], [-1], [3, 19, 20], [11, 13, 25], list(range(len(expected)))):
            clip = decoder.sample(data, wanted)
            assert (np.array_equal(clip.frames, expected[wanted]), numbers(clip.frames)) == (
                True,
                clip.indices.tolist(),
            )
        assert np.array_equal(torch.cat([window.frames for window in decoder.windows(data, 5, 5)]), expected)
    assert clip.info.interlaced == (not progressive)
    assert not np.array_equal(expected[20], rgb(list(sequential(data))[20]))


@pytest.mark.parametrize(("antialias", "most"), [(True, 1.5), (False, 0.1)])
def test_bicubic_is_torchvisions(antialias, most):
    whole = sureframe.sample(GOOD / "h264.mp4", [37]).frames
    found = {
        mode: sureframe.sample(
            GOOD / "h264.mp4", [37], size=100, interpolation=mode, antialias=antialias
        ).frames
        for mode in ("bicubic", "bilinear")
    }
    expected = (
        vision.resize(whole.float(), 100, vision.InterpolationMode.BICUBIC, antialias=antialias)
        .round()
        .clamp(0, 255)
    )
    assert difference(found["bicubic"], expected).mean() < min(
        most, difference(found["bilinear"], expected).mean()
    )


def test_square_pixels_false_keeps_the_stored_frame():
    path = GOOD / "h264_anamorphic.mp4"
    clip = sureframe.sample(path, [0], square_pixels=False, layout="THWC")
    assert (clip.info.pixel_aspect != 1, np.array_equal(clip.frames[0], rgb(next(sequential(path))))) == (
        True,
        True,
    )


def test_start_time_is_on_the_containers_clock():
    data = numbered.encode("matroska", times=range(7000, 8600, 40))
    assert (sureframe.probe(data).start_time, sureframe.probe(GOOD / "h264.mp4").start_time) == (7, 0)


@pytest.mark.parametrize(
    "option",
    [
        {"hdr": "clip"},
        {"interpolation": "area"},
        {"deinterlace": "yes"},
        {"audio": True},
        {"audio": 16},
        {"square_pixels": None},
    ],
    ids=str,
)
def test_an_option_that_cant_be_honoured_is_named_at_once(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        sureframe.Decoder(**option)
