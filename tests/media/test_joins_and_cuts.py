"""MPEG streams that were joined, or that had whole packs cut out."""

import functools
import io
import zlib

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sureframe

import numbered
from sounds import FPS, plain_decode, recording
from truth import numbers, rgb, sequential, shown, write

SIZE = (48, 64)
OPTIONS = {"layout": "THWC", "isolate": False, "backends": "pyav"}
PACK = 2048


def everything(data, **options):
    return sureframe.sample(data, lambda info: info.num_frames, index_cache=False, **OPTIONS, **options)


@functools.cache
def part(clip, codec="libx264", pid=256, map_pid=4096, program=1, start=0, is_bluray=False):
    muxing = {
        "mpegts_start_pid": str(pid),
        "mpegts_pmt_start_pid": str(map_pid),
        "mpegts_service_id": str(program),
        "output_ts_offset": str(start),
        "mpegts_m2ts_mode": str(int(is_bluray)),
    }

    def set_pid(stream):
        stream.id = pid

    return numbered.encode(
        "mpegts", codec, 12, clip=clip, size=SIZE, gop=6, bframes=2, muxing=muxing, configure=set_pid
    )


RECORDINGS = st.tuples(
    st.sampled_from([256, 257, 481]),
    st.sampled_from([4096, 480]),
    st.sampled_from([1, 7]),
    st.sampled_from([0, 60]),
)


@settings(max_examples=10)
@given(
    codec=st.sampled_from(["libx264", "mpeg2video"]),
    recordings=st.lists(RECORDINGS, min_size=2, max_size=3),
    seed=st.integers(0, 99),
)
def test_joined_recordings_are_all_read_whatever_their_pids(tmp_path_factory, codec, recordings, seed):
    parts = [part(clip, codec, *settings) for clip, settings in enumerate(recordings)]
    expected = np.stack([rgb(frame) for one in parts for frame in sequential(one)])
    folder = tmp_path_factory.mktemp("joined")
    path = write(folder / "joined.ts", b"".join(parts))
    whole = sureframe.sample(path, len(expected), index_cache=folder, **OPTIONS)
    assert (whole.info.num_frames, whole.warnings) == (len(expected), ())
    assert np.array_equal(whole.frames, expected)

    wanted = sorted(np.random.default_rng(seed).choice(len(expected), 3, replace=False).tolist())
    again = sureframe.sample(path, wanted, index_cache=folder, **OPTIONS)
    assert np.array_equal(again.frames, expected[wanted])


def test_a_recording_in_the_midst_of_steady_timestamps_is_found():
    outer = part(0)
    with av.open(io.BytesIO(outer)) as container:
        second_keyframe = [packet.pos for packet in container.demux() if packet.is_keyframe][1]
    middle = second_keyframe - 2 * 188  # Its association table and program map come first.
    clip = everything(outer[:middle] + part(1, pid=300) + outer[middle:])
    assert [clip for _, clip in shown(clip.frames)] == [0] * 6 + [1] * 12 + [0] * 6


def test_a_named_stream_is_one_pid():
    data = part(0) + part(1, pid=300)
    assert shown(everything(data, stream=1).frames) == [(number, 1) for number in range(12)]


@pytest.mark.parametrize("pid", [256, 300])
def test_a_joined_recording_in_another_codec_is_left_out_with_a_warning(pid):
    clip = everything(part(0) + part(1, "mpeg2video", pid) + part(2))
    assert shown(clip.frames) == [(number, one) for one in (0, 2) for number in range(12)]
    assert "several codecs" in clip.warnings[0]


def test_each_joined_recording_keeps_its_sound_when_the_pids_swap():
    first = recording("mpegts", "mp2", 16000, 2)
    second = recording("mpegts", "mp2", 16000, 2, pitch=900, muxing=(("mpegts_start_pid", "257"),))
    clip = everything(first + second, audio=16000)
    expected = np.concatenate([plain_decode(one, 16000)[:32000] for one in (first, second)])
    assert (len(clip.frames), clip.warnings) == (4 * FPS, ())
    assert np.abs(clip.audio[0].numpy() - expected).max() < 1e-3


@functools.cache
def program_stream(codec, bframes, noise, gop=12, **options):
    """``noise`` sets the size of a picture, from a small part of a pack to a few packs."""
    grain = np.random.default_rng(0).integers(0, noise, (60, 24, 64, 3), np.uint8)

    def picture(number):
        frame = numbered.draw(number, size=SIZE)
        frame[24:] = grain[number]
        return frame

    quality = {"crf": "8"} if codec == "libx264" else {"qmin": "1", "qmax": "1"}
    return numbered.encode(
        "vob", codec, 60, size=SIZE, gop=gop, bframes=bframes, picture=picture, options=quality, **options
    )


@pytest.mark.parametrize(
    ("codec", "bframes", "noise", "gop"),
    [
        ("mpeg2video", 0, 255, 12),
        ("mpeg2video", 2, 60, 12),
        ("mpeg1video", 2, 255, 12),
        ("libx264", 0, 255, 60),
    ],
)
def test_packs_that_are_cut_out_lose_no_frame_without_a_warning(codec, bframes, noise, gop):
    whole = program_stream(codec, bframes, noise, gop)
    known = {zlib.crc32(rgb(frame).tobytes()) for frame in sequential(whole)}
    assert everything(whole).warnings == ()
    rng = np.random.default_rng(0)
    packs = len(whole) // PACK
    faults = []
    for count in [1, 1, 1, 2, 2, 3]:
        first = int(rng.integers(2, packs - count - 4))
        clip = everything(whole[: first * PACK] + whole[(first + count) * PACK :])
        if not (clip.warnings or len(clip.frames) == 60):
            faults.append(("silent", first, count, len(clip.frames)))
        unmasked = clip.frames[clip.mask].numpy()
        if not all(zlib.crc32(frame.tobytes()) in known for frame in unmasked):
            faults.append(("changed", first, count, len(clip.frames), bool(clip.warnings)))
    assert faults == []


@pytest.mark.parametrize("codec", ["mpeg2video", "libx264"])
def test_a_program_stream_that_is_joined_or_pauses_is_not_blamed(codec):
    whole = program_stream(codec, 2, 255)
    paused = program_stream("libx264", 0, 255, times=tuple(40 * n + 400 * (n > 30) for n in range(60)))
    for data, count in ((whole + whole, 120), (paused, 60)):
        clip = everything(data)
        assert (numbers(clip.frames), clip.warnings) == ([n % 60 for n in range(count)], ())
