"""The sound under the frames is on the video's clock. The truth is a beep that starts with a known frame."""

import gc
import io

import av
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import sureframe

import numbered
from sounds import BEEPS, onsets, with_sound
from truth import GOOD, cli, numbers, write

KINDS = [("mp4", "aac"), ("matroska", "libopus"), ("mpegts", "mp2"), ("mov", "pcm_s16le")]


def check(data, first, last, beeps=BEEPS, rate=16000, silent=(0, 0)):
    """``silent`` has the seconds between which the file has no sound."""
    clip = sureframe.sample(data, [first, last], audio=rate, isolate=False)
    expected = [(frame - first) / 25 for frame in beeps if first <= frame <= last]
    assert (clip.audio.shape, clip.audio.dtype) == ((1, (last + 1 - first) * rate // 25), torch.float32)
    assert onsets(clip.audio, rate) == pytest.approx(expected, abs=0.02)
    has_gap = first / 25 < silent[1] and (last + 1) / 25 > silent[0]
    assert ["the track has no sound from" in warning for warning in clip.warnings] == [True] * has_gap
    return clip


@pytest.mark.parametrize("how", [{}, {"late": 0.3}, {"offset": 1.7}, {"gap": (1, 1.9)}], ids=str)
@pytest.mark.parametrize(("container", "codec"), KINDS)
def test_each_beep_comes_with_its_frame(container, codec, how):
    if "gap" in how and container == "mov":
        how = {"late": 0.2, "offset": 0.5}  # QuickTime's PCM has no timestamps, so it can't hold a gap.
    silent = how.get("gap", (0, how.get("late", 0)))
    for first, last in ((0, 99), (58, 70), (80, 99), (9, 12)):
        check(with_sound(container, codec, **how), first, last, silent=silent)


def test_an_edit_list_that_cuts_the_start_moves_sound_and_picture_alike():
    clip = check(with_sound("mp4", "aac", offset=-1.0), 0, 74, [frame - 25 for frame in BEEPS])
    assert numbers(clip.frames) == [25, 99]


@pytest.mark.parametrize("codec", ["pcm_s16le", "mp2"])
@pytest.mark.parametrize(("container", "video"), [("avi", "mpeg4"), ("avi", "libx264")])
def test_reordered_pictures_do_not_move_the_sound_of_an_avi(container, video, codec):
    check(with_sound(container, codec, reordered=video), 5, 64)


@pytest.mark.parametrize("video", ["mpeg4", "mpeg2video", "libx264"])
def test_reordered_pictures_do_not_move_the_sound_of_an_asf(video):
    check(with_sound("asf", "mp2", reordered=video), 5, 64)


def test_a_program_stream_that_times_few_of_its_pictures_keeps_its_sound_in_step():
    check(with_sound("mpeg", "mp2", reordered="libx264"), 5, 64)


def test_joined_broadcast_streams_keep_their_sound_though_timestamps_repeat():
    data = with_sound("mpegts", "mp2") + with_sound("mpegts", "mp2", late=1.0)
    for first, last in ((0, 199), (105, 170), (80, 120)):
        check(data, first, last, (*BEEPS, 160, 185), silent=(4, 5))


@pytest.mark.parametrize("channels", [1, 2, 6])
def test_the_level_is_kept_at_any_rate(channels):
    sound = sureframe.sample(with_sound(*KINDS[3]), [11, 13], audio=sureframe.Audio(44100, channels)).audio
    assert (sound.shape, sound[0].abs().max()) == ((channels, 5292), pytest.approx(0.5, abs=0.01))


def test_damaged_sound_is_silent_there_and_costs_no_frame(tmp_path):
    data = with_sound("mp4", "aac", noise=0.1)
    with av.open(io.BytesIO(data)) as container:
        for packet in [
            one for one in container.demux(audio=0) if one.size and 1 < one.pts * one.time_base < 1.5
        ]:
            data = numbered.overwrite(data, packet.pos, b"\xaa" * packet.size)
    clip = sureframe.sample(data, [0, 99], audio=16000, quarantine=tmp_path, on_damage="reject")
    assert (numbers(clip.frames), clip.mask.all(), "sound is damaged from 1.0" in clip.warnings[0]) == (
        [0, 99],
        True,
        True,
    )
    assert (clip.audio[0, 17000:23000].any(), clip.audio[0, 27000:28000].any()) == (False, True)
    assert sureframe.Quarantine(tmp_path).entries(None) == []


def test_batches_are_padded_wherever_they_come_from(tmp_path):
    sources = [with_sound(*KINDS[0]), GOOD / "h264.mp4", b""]
    dataset = sureframe.VideoDataset(sources, [5, 14], size=(8, 8), audio=8000, isolate=False)
    (plain,), (ours,) = DataLoader(dataset, 3), sureframe.VideoLoader(dataset, 3, max_failures=1)
    direct = dataset.decoder.sample_batch(sources, [5, 14])
    assert (direct.audio.shape, direct.audio_lengths.tolist()) == ((3, 1, 3200), [3200, 0, 0])
    assert (plain["audio"].equal(direct.audio), plain["audio_length"].tolist()) == (True, [3200, 0, 0])
    assert (ours.audio.equal(direct.audio), type(plain["audio"])) == (True, torch.Tensor)
    flags = (
        "--audio",
        8000,
        "--fps",
        1,
        "--pixel-budget",
        800,
        "--dtype",
        "uint16",
        "--hdr",
        "tonemap",
        "--deinterlace",
    )
    cli("sample", write(tmp_path / "a.mp4", sources[0]), "--out", tmp_path, *flags)
    with np.load(tmp_path / "a.npz") as stored:
        assert (stored["frames"].shape, stored["frames"].dtype) == ((4, 3, 28, 28), np.uint16)
        assert onsets(stored["audio"], 8000) == pytest.approx([0.4, 2.4], abs=0.02)


def test_each_sliding_window_has_its_own_sound():
    with sureframe.Decoder(audio=8000, isolate=False) as decoder:
        windows = list(decoder.windows(with_sound(*KINDS[1]), 9, step=28))
    assert [window.audio.shape[1] for window in windows] == [2880] * 4
    assert [onsets(window.audio, 8000) for window in windows] == [
        [],
        [],
        pytest.approx([0.16], abs=0.02),
        pytest.approx([0.04], abs=0.02),
    ]


def test_sound_that_a_transport_stream_drops_without_an_error_is_warned_of():
    data = bytearray(with_sound("mpegts", "mp2", noise=0.1))
    of_sound = [at for at in range(0, len(data), 188) if (data[at + 1] & 31, data[at + 2]) == (1, 1)]
    for at in of_sound[len(of_sound) // 2 :][:200]:
        data[at + 4 : at + 188] = bytes(184)
    clip = sureframe.sample(bytes(data), [0, 99], audio=8000, isolate=False)
    assert clip.mask.all()
    assert "sound is damaged" in clip.warnings[0]


def test_a_time_outside_the_video_adds_no_sound():
    times = sureframe.Timestamps([-1, 2.4, 2.44, 99], "nearest")
    clip = sureframe.sample(with_sound(*KINDS[3]), times, audio=8000, isolate=False)
    assert clip.audio.shape == (1, 640)
    assert onsets(clip.audio, 8000) == pytest.approx([0], abs=0.02)


def test_the_first_track_is_taken_and_its_downmix_does_not_clip():
    wave = np.float32(0.9 * np.sin(np.arange(48000) / 10))
    with av.open(io.BytesIO(numbered.encode(frames=25))) as source, numbered.Output("mpegts", None) as target:
        video = target.container.add_stream_from_template(source.streams.video[0], opaque=True)
        tracks = [
            target.container.add_stream("ac3", 48000, layout="5.1", bit_rate=n) for n in (256000, 640000)
        ]
        for packet in [one for one in source.demux() if one.size]:
            packet.stream = video
            target.container.mux(packet)
        for track, level in zip(tracks, (1, 0), strict=True):
            frame = av.AudioFrame.from_ndarray(np.stack([wave * level] * 6), "fltp", "5.1")
            frame.sample_rate, frame.pts = 48000, 0
            target.container.mux([*track.encode(frame), *track.encode(None)])
    sound = sureframe.sample(target.data, 2, audio=sureframe.Audio(16000, 2), isolate=False).audio
    assert sound.abs().max() == pytest.approx(0.9, abs=0.1)


def test_a_column_does_not_take_the_place_of_the_sound():
    with pytest.raises(ValueError, match="audio_length"):
        sureframe.VideoDataset(
            [{"path": "a.mp4", "audio": "a.wav"}], 2, crop=8, audio=8000, columns=["audio"]
        )


def test_each_track_comes_at_its_own_rate_and_channels():
    tracks = [(440, 44100, "stereo"), (1000, 22050, "mono"), (2000, 48000, "5.1")]
    with numbered.Output("matroska", None) as target:
        video = target.container.add_stream("mpeg4", 5, width=32, height=32)
        streams = [target.container.add_stream("flac", rate, layout=layout) for _, rate, layout in tracks]
        for _ in range(5):
            target.container.mux(
                video.encode(av.VideoFrame.from_ndarray(np.zeros((48, 32), np.uint8), "yuv420p"))
            )
        waves = []
        for stream, (pitch, rate, layout) in zip(streams, tracks, strict=True):
            levels = 4000 * np.arange(1, stream.layout.nb_channels + 1)
            waves.append(np.int16(np.outer(levels, np.sin(2 * np.pi * pitch * np.arange(rate) / rate))))
            frame = av.AudioFrame.from_ndarray(waves[-1], "s16p", layout)
            frame.sample_rate = rate
            frame.pts = 0
            target.container.mux([*stream.encode(frame), *stream.encode(None)])
    for track, wave in enumerate(waves):
        clip = sureframe.sample(target.data, 5, audio=sureframe.Audio(None, None, track), isolate=False)
        assert clip.audio_rate == tracks[track][1]
        assert np.array_equal(clip.audio, wave / 32768)
    clip = sureframe.sample(target.data, 5, audio=sureframe.Audio(track=3), isolate=False)
    assert (clip.audio.shape, clip.audio_rate, "no audio track 3" in clip.warnings[0]) == ((1, 0), None, True)


def test_reading_audio_leaves_no_threads_that_a_forked_childs_collector_would_wait_for():
    video = with_sound("mov", "pcm_s16le")
    gc.collect()
    gc.disable()
    try:
        sureframe.sample(video, 2, audio=8000, isolate=False)
        graphs = [one for one in gc.get_objects() if type(one) is av.filter.Graph]
    finally:
        gc.enable()
    assert {graph.threads for graph in graphs} == {1}
