"""Sliding windows: one pass, and views in place of copies."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import sureframe
from sureframe.media.decode.packet_decoder import _END_OF_SEQUENCE, PacketDecoder
from sureframe.reading import window_audio, window_buffer

import kinds
import numbered
from faults import Faulty
from sounds import plain_decode, recording, with_sound
from truth import BROKEN, DEGRADED, GOOD, numbers, with_empty_sample

LONG = numbered.encode(frames=200, bframes=3, params="open-gop=1")


@pytest.mark.parametrize(("length", "step"), [(5, 1), (4, 4), (3, 7), (1, 1), (30, 11), (200, 3)])
@pytest.mark.parametrize("layout", ["TCHW", "CTHW"])
def test_windows_show_their_frames(length, step, layout):
    with sureframe.Decoder(size=36, layout=layout) as decoder:
        clips = list(decoder.windows(LONG, length, step))
    expected = [list(range(start, start + length)) for start in range(0, 201 - length, step)]
    assert [clip.indices.tolist() for clip in clips] == expected
    assert [numbers(clip.frames.transpose(0, layout.index("T"))) for clip in clips] == expected


@pytest.mark.parametrize(
    "name", ["h264_b_frames.avi", "h264_edit_list.mp4", "hevc.ts", "h264_size_change.ts"]
)
def test_windows_equal_samples(decoder, name):
    clips = list(decoder.windows(GOOD / name, 6, 5))
    assert len(clips) == (clips[0].info.num_frames - 6) // 5 + 1
    for clip in clips:
        assert numbers(clip.frames) == numbers(decoder.sample(GOOD / name, clip.indices).frames)


@pytest.mark.parametrize(("fps", "windows"), [(None, 196), (60, 476)])
def test_each_packet_is_decoded_once(monkeypatch, fps, windows):
    fed, decode = [], PacketDecoder._decode

    def counting(self, packet, **options):
        fed.extend([packet.pts] if packet and bytes(packet) != _END_OF_SEQUENCE else [])
        return decode(self, packet, **options)

    monkeypatch.setattr(PacketDecoder, "_decode", counting)
    with sureframe.Decoder(isolate=False, index_cache=False) as decoder:
        assert sum(1 for _ in decoder.windows(LONG, 5, fps=fps)) == windows
    assert fed == list(range(200))


def test_overlapping_windows_share_a_block_much_smaller_than_the_video(decoder):
    first, second, *_ = decoder.windows(LONG, 5)
    assert second.frames.data_ptr() == first.frames[1].data_ptr()
    assert first.frames.untyped_storage().nbytes() <= 70 * first.frames[0].numel()


def test_batch_size_groups_windows_as_views(decoder):
    batches = list(decoder.windows(LONG, 5, 2, batch_size=24))
    assert [len(batch) for batch in batches] == [24, 24, 24, 24, 2]
    assert torch.cat([batch.ids for batch in batches]).tolist() == list(range(98))
    for batch in batches:
        assert [numbers(frames) for frames in batch.frames] == batch.indices.tolist()
        assert batch.indices[:, 0].tolist() == (2 * batch.ids).tolist()
        assert batch.frames[1].data_ptr() == batch.frames[0, 2].data_ptr()


def test_a_video_shorter_than_a_window_gives_one_padded_window(decoder):
    (clip,) = decoder.windows(GOOD / "vp9_two_frames.webm", 4)
    assert (numbers(clip.frames), clip.mask.tolist()) == ([0, 1, 1, 1], [True, True, False, False])


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(window_buffer, "_MOST_NEW_FRAMES", 4)


@pytest.mark.parametrize("fps", [2, 10, Fraction(30000, 1001), 90])
@pytest.mark.parametrize(("length", "step"), [(4, 1), (3, 3), (2, 5)])
def test_windows_at_a_rate_show_what_is_on_screen(decoder, short_blocks, fps, length, step):
    times = [Fraction(time, 1000) for time in kinds.VARIABLE_TIMES]
    video = numbered.encode(frames=len(times), times=kinds.VARIABLE_TIMES)
    start = Fraction(1053, 10000)
    moments = [start + Fraction(place) / fps for place in range(200)]
    shown = [sum(time <= moment for time in times) - 1 for moment in moments if moment < times[-2]]
    expected = [shown[at : at + length] for at in range(0, max(1, len(shown) - length + 1), step)]
    clips = list(decoder.windows(video, length, step, fps=fps, start=start, end=times[-2]))
    assert [numbers(clip.frames[clip.mask]) for clip in clips] == expected
    assert [clip.indices[clip.mask].tolist() for clip in clips] == expected


@pytest.mark.parametrize(
    ("short", "padding"), [("repeat", [39, 39, 39]), ("loop", [37, 38, 39]), ("zeros", [-1, -1, -1])]
)
def test_a_padded_tail_keeps_the_last_frames(decoder, short_blocks, short, padding):
    padding_decoder = decoder.with_options(short=short)
    *_, dropped = padding_decoder.windows(GOOD / "h264.mp4", 6, 4, start=1)
    *_, last = padding_decoder.windows(GOOD / "h264.mp4", 6, 4, start=1, tail="pad")
    assert dropped.indices.tolist() == [33, 34, 35, 36, 37, 38]
    assert (last.indices.tolist(), last.mask.tolist()) == ([37, 38, 39, *padding], [True] * 3 + [False] * 3)
    is_shown = last.indices >= 0
    assert numbers(last.frames[is_shown]) == last.indices[is_shown].tolist()
    assert not last.frames[~is_shown].any()


def test_a_start_past_the_end_is_padding_only_in_a_file_that_is_cut_off(decoder):
    with pytest.raises(IndexError, match="start=9 is past the end"):
        next(decoder.windows(LONG, 2, start=9))
    whole = numbered.encode(muxing={"movflags": "faststart"})
    (clip,) = decoder.windows(whole[: numbered.packet_spans(whole)[20][0]], 2, start=1.5)
    assert not clip.mask.any()


@pytest.mark.parametrize("bad", [{"fps": 0}, {"start": -1}, {"start": 2, "end": 1.0}, {"tail": "keep"}])
def test_bad_arguments_are_refused_at_the_call(decoder, bad):
    with pytest.raises(ValueError, match=list(bad)[-1]):
        decoder.windows(LONG, 2, **bad)
    with pytest.raises(ValueError, match="short='skip'"):
        decoder.with_options(short="skip").windows(LONG, 2, tail="pad")


@pytest.mark.parametrize("rate", [None, 16000])
@pytest.mark.parametrize(
    ("length", "step", "fps"),
    [(3, 3, 2), (4, 1, None), (2, 3, 4), (1, 4, 1)],
    ids=["meet", "overlap", "gaps", "far"],
)
def test_each_window_has_its_own_sound(decoder, short_blocks, monkeypatch, rate, length, step, fps):
    monkeypatch.setattr(window_audio, "_SECONDS_AT_ONCE", 7)
    video = recording("matroska", "flac", 22050, 12)
    whole = plain_decode(video, rate or 22050)
    hearing = decoder.with_options(audio=sureframe.Audio(rate))
    clips = list(hearing.windows(video, length, step, fps=fps, start=1, end=11, tail="pad"))
    for number, clip in enumerate(clips):
        start = 1 + Fraction(number * step, fps or 5)
        end = min(11, start + Fraction(length, fps or 5))
        expected = whole[round(start * clip.audio_rate) : round(end * clip.audio_rate)]
        np.testing.assert_allclose(clip.audio[0], expected, atol=1e-3)
    assert end > 9 and clip.audio_rate == (rate or 22050)

    batch = next(hearing.windows(video, length, step, fps=fps, start=1, end=11, batch_size=2))
    assert batch.audio[1, :, : batch.audio_lengths[1]].equal(clips[1].audio)
    assert batch.audio_rates.tolist() == [rate or 22050] * 2


def test_a_warning_about_sound_stays_with_its_part_of_the_video(decoder, short_blocks, monkeypatch):
    monkeypatch.setattr(window_audio, "_SECONDS_AT_ONCE", 1)
    video = with_sound("matroska", "flac", gap=(1, 1.5))
    clips = list(decoder.with_options(audio=8000).windows(video, 5, 5))
    assert clips[5].warnings and clips[6].warnings and not clips[0].warnings and not clips[-1].warnings


def test_damage_met_midway_is_masked_and_the_stream_goes_on(decoder):
    video = kinds.damaged(numbered.encode(frames=200, bframes=0), 150)
    clips = list(decoder.windows(video, 2))
    assert [start for start, clip in enumerate(clips) if not clip.mask[0]] == list(range(150, 160))
    assert all(numbers(clip.frames) == [n, n + 1] for n, clip in enumerate(clips) if clip.mask.all())
    lost = list(decoder.windows(DEGRADED / "lost_frame.mp4", 3))[13]
    assert (lost.indices.tolist(), numbers(lost.frames[:2])) == ([13, 13, 15], [13, 13])


def test_a_stream_that_was_numbered_wrongly_ends_but_its_file_is_not_quarantined(
    short_blocks, monkeypatch, tmp_path
):
    """The windows pass over the first empty sample, and meet the second. A device takes a block at a time."""
    monkeypatch.setattr(window_buffer, "_MOST_FRAMES_ON_DEVICE", 4)
    device = Faulty(tmp_path, "fine", accelerated=True)
    video = with_empty_sample(at=(159, 2409))
    with sureframe.Decoder(
        backends=[device, "pyav"], index_cache=tmp_path / "cache", isolate=False
    ) as decoder:
        with pytest.raises(sureframe.VideoError, match="numbered wrongly"):
            list(decoder.windows(video, 10, 100))
        assert decoder.quarantine.entries() == []
        assert {clip.info.num_frames for clip in decoder.windows(video, 10, 100)} == {3008}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
def test_a_window_with_no_usable_frame_is_a_failed_row(dtype):
    video = kinds.damaged(numbered.encode(frames=30, bframes=0), 10)
    with sureframe.Decoder(isolate=False, dtype=dtype) as decoder:
        (batch,) = decoder.windows(video, 4, 2, batch_size=14)
        rows = decoder.sample_batch([video] * 14, [list(range(at, at + 4)) for at in range(0, 27, 2)])
    assert (~batch.ok).nonzero().ravel().tolist() == [5, 6, 7, 8]
    for name in ("ok", "frames", "indices", "timestamps", "mask"):
        assert getattr(batch, name).equal(getattr(rows, name)), name
    assert batch.backends == rows.backends
    assert [error and error.reason for error in batch.errors] == [
        error and error.reason for error in rows.errors
    ]


def test_max_output_bytes_covers_the_padding_of_a_batchs_audio():
    """Each window has 0.4 s, or 76,800 bytes, and each short clip 0.08 s."""
    video = with_sound("matroska", "flac")
    with sureframe.Decoder(isolate=False, size=4, audio=48000, max_output_bytes=1_000_000) as decoder:
        batch = decoder.sample_batch([video] * 4, [[0, 1], [0, 99], [5, 6], [8, 9]])
        assert (batch.ok.tolist(), batch.audio.shape) == ([True, False, True, True], (4, 1, 3840))
        assert (batch.errors[1].reason, "max_output_bytes" in batch.errors[1].message) == ("too_large", True)
        assert decoder.sample(video, [0, 99]).audio.shape == (1, 192000)
        assert next(decoder.windows(video, 10, batch_size=13)).ok.all()
        too_many = next(decoder.windows(video, 10, batch_size=14))
        assert (too_many.ok.any(), too_many.audio.numel()) == (False, 0)
        assert decoder.quarantine.entries(None) == []


def test_the_decoder_can_be_used_inside_the_loop_and_after_leaving_it():
    with sureframe.Decoder(workers=1) as decoder:
        for clip in decoder.windows(GOOD / "h264.mp4", 2):
            assert torch.equal(decoder.sample(GOOD / "h264.mp4", clip.indices).frames, clip.frames)
            break
        assert numbers(decoder.sample(LONG, [77]).frames) == [77]
        with pytest.raises(sureframe.VideoError, match="empty"):
            next(decoder.windows(BROKEN / "empty.mp4", 2))
