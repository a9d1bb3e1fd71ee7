"""A window's sound is what the whole file has there, and the whole is what a plain sequential decode gives."""

import io
import math
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sureframe
from sureframe import AtFps, Uniform

import numbered
from sounds import FPS, plain_decode, recording
from truth import REPO, write

RATE = 16000
SECONDS = 16
"""Long enough that a late window is reached by a seek."""
FAILING = REPO.parent / "shared" / "failing" / "sound"


def wobbling(time):
    return time + 0.025 * math.sin(997 * time) if time > 0.2 else time


def with_a_gap(time):
    return None if 11 < time < 12 else time


KINDS = {
    "mp4": ("mp4", "aac", 16000, {}),
    "mp4 wobbling": ("mp4", "aac", 16000, {"restamp": wobbling}),
    "mp4 opus": ("mp4", "libopus", 12000, {}),
    "mov pcm": ("mov", "pcm_s16le", 11025, {}),
    "matroska flac": ("matroska", "flac", 11025, {}),
    "matroska wobbling": ("matroska", "aac", 11025, {"restamp": wobbling}),
    "matroska ahead": ("matroska", "mp2", 22050, {"ahead": 3}),
    "matroska behind": ("matroska", "mp2", 22050, {"ahead": -3}),
    "live webm": ("webm", "libopus", 12000, {"muxing": (("live", "1"),)}),
    "ogg": ("ogg", "vorbis", 22050, {"levels": (1, 0.5)}),
    "transport stream": ("mpegts", "aac", 16000, {}),
    "transport stream ahead": ("mpegts", "mp2", 16000, {"ahead": 3}),
    "program stream": ("vob", "ac3", 32000, {}),
    "avi": ("avi", "libmp3lame", 22050, {}),
    "asf": ("asf", "wmav2", 22050, {}),
    "realmedia": ("rm", "ac3", 32000, {}),
    "swf": ("swf", "libmp3lame", 11025, {}),
    "flv": ("flv", "adpcm_swf", 11025, {}),
}
PARTS = [
    ("mpegts", "aac", 16000, 3, {"pitch": 900}),
    ("mpegts", "aac", 16000, 1, {"pitch": 500, "pid": 0x180}),
    ("mpegts", "aac", 22050, 2, {"pitch": 700}),
    ("mpegts", "mp2", 16000, 2, {"pitch": 1100}),
    ("mpegts", "aac", 16000, SECONDS, {}),
]


def made(kind):
    container, codec, rate, how = KINDS[kind]
    return recording(container, codec, rate, SECONDS, **how)


@pytest.fixture(scope="module")
def decoder():
    with sureframe.Decoder(audio=RATE, isolate=False, backends="pyav", index_cache=False) as opened:
        yield opened


def read(decoder, data, first, stop):
    """Samples by their numbers, and the warnings."""
    clip = decoder.sample(data, Uniform(1, by="time", start=Fraction(first, RATE), end=Fraction(stop, RATE)))
    assert clip.audio.shape == (1, stop - first)
    return clip.audio[0].numpy(), clip.warnings


def is_same(found, expected):
    # A shift of one sample makes a difference of 0.05. Some decoders add dither.
    return np.abs(found - expected).max() < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_the_whole_is_a_plain_sequential_decode(decoder, kind):
    whole, warnings = read(decoder, made(kind), 0, SECONDS * RATE)
    assert is_same(whole, plain_decode(made(kind), RATE)[: len(whole)])
    assert warnings == ()


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3)
@given(before_end=st.integers(1, 5 * RATE), early=st.integers(0, 10 * RATE), length=st.integers(1, RATE))
def test_a_window_has_the_samples_of_the_whole(decoder, kind, before_end, early, length):
    expected = plain_decode(made(kind), RATE)
    for first in (early, (SECONDS - 1) * RATE - before_end):
        window, _ = read(decoder, made(kind), first, first + length)
        assert is_same(window, expected[first : first + length])


@settings(max_examples=12)
@given(parts=st.lists(st.sampled_from(PARTS), min_size=2, max_size=4), place=st.floats(0, 1))
def test_joined_recordings_each_have_their_own_sound(decoder, parts, place):
    files = [recording(*part[:4], **part[4]) for part in parts]
    own = [plain_decode(data, RATE)[: part[3] * RATE] for data, part in zip(files, parts, strict=True)]
    expected = np.concatenate(own)
    whole, warnings = read(decoder, b"".join(files), 0, len(expected))
    assert is_same(whole, expected)
    assert warnings == ()
    first = int(place * (len(expected) - RATE))
    assert is_same(read(decoder, b"".join(files), first, first + RATE)[0], whole[first : first + RATE])


def test_a_recording_with_no_sound_does_not_hide_the_next_ones(decoder):
    mute = numbered.encode("mpegts", frames=FPS, rate=FPS, size=(32, 32))
    # Null packets put the sound beyond what FFmpeg looks at when it opens the file.
    filler = (b"G\x1f\xff\x10" + b"\xff" * 184) * 30_000
    heard = recording(*PARTS[0][:4], **PARTS[0][4])
    whole, warnings = read(decoder, mute + filler + heard + mute + filler, 0, 4 * RATE)
    assert is_same(whole[RATE:], plain_decode(heard, RATE)[: 3 * RATE])
    assert (whole[:RATE].any(), "no sound from 0.00 s to 1.00 s" in warnings[0]) == (False, True)


def test_joined_program_streams_may_differ_in_codec(decoder):
    files = [recording("vob", "mp2", 16000, 2, pitch=900), made("program stream")]
    expected = np.concatenate([plain_decode(files[0], RATE)[: 2 * RATE], plain_decode(files[1], RATE)[:RATE]])
    assert is_same(read(decoder, b"".join(files), 0, 3 * RATE)[0], expected)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_gap_is_silent_and_warned_of_and_the_sound_after_it_keeps_its_place(decoder, container):
    data = recording(container, "mp2", 16000, SECONDS, restamp=with_a_gap)
    expected = plain_decode(recording(container, "mp2", 16000, SECONDS), RATE)
    after, warnings = read(decoder, data, 13 * RATE, 14 * RATE)
    shifts = range(-8, 9) if container == "matroska" else [0]  # Its times are rounded to milliseconds.
    assert any(is_same(after, expected[13 * RATE + shift :][:RATE]) for shift in shifts)
    assert warnings == ()
    around, warnings = read(decoder, data, 10 * RATE, 13 * RATE)
    assert not around[RATE + 2000 : 2 * RATE].any()
    assert "no sound from 11.0" in warnings[0]


def dropping_packets(time):
    """One packet of 24 ms in each second."""
    return None if round(time / 0.024) % 42 == 30 else time


def overlapping(time):
    """As where clips of 1.2 s are joined, each with 24 ms more sound than pictures."""
    return time - 0.023 * max(0, round(time / 0.024) // 50)


@pytest.mark.parametrize("container", ["matroska", "mp4"])
@pytest.mark.parametrize(("restamp", "early"), [(dropping_packets, 0), (overlapping, 3 * 0.023)])
def test_small_steps_in_steady_timestamps_do_not_add_up(decoder, container, restamp, early):
    expected = plain_decode(recording(container, "mp2", 48000, 5), RATE)
    data = recording(container, "mp2", 48000, 5, restamp=restamp)
    late, _ = read(decoder, data, 4 * RATE, 4 * RATE + 4000)
    found_at = np.correlate(expected[4 * RATE - 2000 : 4 * RATE + 6000], late).argmax() - 2000
    assert found_at / RATE == pytest.approx(early, abs=0.002)
    _, warnings = read(decoder, data, 0, 4 * RATE)
    assert bool(warnings) == (restamp is dropping_packets)


def test_sound_that_drifts_from_its_timestamps_is_kept_in_step(decoder):
    def slow(time):
        return 1.02 * time if time > 0 else time

    expected = plain_decode(recording("matroska", "mp2", 48000, SECONDS), RATE)
    late, _ = read(decoder, recording("matroska", "mp2", 48000, SECONDS, restamp=slow), 13 * RATE, 14 * RATE)
    found_at = 12 * RATE + np.correlate(expected[12 * RATE : 14 * RATE], late[:2000]).argmax()
    assert 1.02 * found_at / RATE == pytest.approx(13, abs=0.11)


def test_timestamps_that_never_advance_leave_the_sound_in_order(decoder):
    data = recording("rm", "real_144", 8000, 2)
    assert is_same(read(decoder, data, 0, RATE)[0], plain_decode(data, RATE)[:RATE])


def test_a_length_that_was_taken_on_trust_is_checked(decoder):
    """An MP4's table can't show that two packets were stored as one."""
    with (
        av.open(io.BytesIO(recording("mp4", "ac3", 32000, 3))) as source,
        numbered.Output("mp4", None) as target,
    ):
        streams = [target.container.add_stream_from_template(one, opaque=True) for one in source.streams]
        packets = [packet for packet in source.demux() if packet.size]
        first, second = [packet for packet in packets if packet.stream.type == "audio"][30:32]
        both = av.Packet(bytes(first) + bytes(second))
        both.pts, both.dts, both.time_base = first.pts, first.dts, first.time_base
        for packet in [one for one in packets if one is not second]:
            stream = streams[packet.stream.index]
            packet = both if packet is first else packet
            packet.stream = stream
            target.container.mux(packet)
    whole, warnings = read(decoder, target.data, 0, 2 * RATE)
    assert (is_same(whole, plain_decode(target.data, RATE)[: 2 * RATE]), warnings) == (True, ())


@pytest.mark.parametrize(
    "sampler",
    [
        lambda start, end: AtFps(1, start=start, end=end),
        lambda start, end: AtFps(3, max_frames=10, start=start),
        lambda start, end: Uniform(2, "center", start=start, end=end, by="time"),
        lambda start, end: lambda info: AtFps(1, start=start, end=end),
    ],
)
def test_chunks_join_up_sample_for_sample(decoder, sampler):
    bounds = [Fraction(10 * chunk, 3) for chunk in range(6)]
    chunks = [decoder.sample(made("mp4"), sampler(*bounds[n : n + 2])).audio[0] for n in range(5)]
    assert is_same(np.concatenate(chunks), plain_decode(made("mp4"), RATE)[: SECONDS * RATE])


def test_a_row_or_a_range_of_frames_has_the_sound_of_its_whole_span(decoder, tmp_path):
    expected = plain_decode(made("mp4"), RATE)
    rows = [{"path": str(write(tmp_path / "a.mp4", made("mp4"))), "start": 1.05, "end": 4.5}]
    item = sureframe.VideoDataset(rows, AtFps(1, 4), size=(8, 8), audio=RATE, isolate=False)[0]
    assert is_same(item["audio"][0].numpy(), expected[16800:72000])
    clip = decoder.sample(made("mp4"), Uniform(1, "center", start=FPS, end=3 * FPS))
    assert is_same(clip.audio[0].numpy(), expected[RATE : 3 * RATE])


def test_channels_that_cancel_are_warned_of(decoder):
    data = recording("mov", "pcm_s16le", 8000, 1, levels=(1, -1))
    assert "opposite phase" in decoder.sample(data, 2).warnings[0]
    assert sureframe.sample(data, 2, audio=sureframe.Audio(8000, 2), isolate=False).warnings == ()


def test_a_long_track_is_listed_once_and_its_windows_read_little(tmp_path, monkeypatch):
    data = recording("matroska", "mp2", 48000, 40)
    path = write(tmp_path / "long.mkv", data)
    options = {"audio": RATE, "isolate": False, "index_cache": tmp_path / "cache"}
    sureframe.sample(path, [0, 1], **options)
    packets_read = []
    read_packets = sureframe.media.audio.track.Track.packets

    def counted(track):
        for packet in read_packets(track):
            packets_read.append(packet.size)
            yield packet

    monkeypatch.setattr(sureframe.media.audio.track.Track, "packets", counted)
    clip = sureframe.sample(path, [35 * FPS, 36 * FPS - 1], **options)
    assert is_same(clip.audio[0].numpy(), plain_decode(data, RATE)[35 * RATE : 36 * RATE])
    assert 0 < len(packets_read) < 200  # The track has 1,667.


@pytest.mark.skipif(not FAILING.is_dir(), reason="the failing inputs are not beside the checkout")
@pytest.mark.parametrize("name", ["plain.ogv", "wobble.mkv", "sound_ahead.mkv", "../cut_off.rm"])
def test_files_from_other_writers(decoder, name):
    data = (FAILING / name).read_bytes()
    for first, stop in ((0, 3 * RATE), (2 * RATE, 3 * RATE)):
        assert is_same(read(decoder, data, first, stop)[0], plain_decode(data, RATE)[first:stop])
