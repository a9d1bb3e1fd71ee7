"""Sliding windows: one pass, and views in place of copies."""

import pytest
import torch

import sureframe
from sureframe.decode.packet_decoder import _END_OF_SEQUENCE, PacketDecoder

import kinds
import numbered
from truth import BROKEN, DEGRADED, GOOD, numbers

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


def test_each_packet_is_decoded_once(monkeypatch):
    fed, decode = [], PacketDecoder._decode

    def counting(self, packet, **options):
        fed.extend([packet.pts] if packet and bytes(packet) != _END_OF_SEQUENCE else [])
        return decode(self, packet, **options)

    monkeypatch.setattr(PacketDecoder, "_decode", counting)
    with sureframe.Decoder(isolate=False, index_cache=False) as decoder:
        assert sum(1 for _ in decoder.windows(LONG, 5)) == 196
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


def test_damage_met_midway_is_masked_and_the_stream_goes_on(decoder):
    video = kinds.damaged(numbered.encode(frames=200, bframes=0), 150)
    clips = list(decoder.windows(video, 2))
    assert [start for start, clip in enumerate(clips) if not clip.mask[0]] == list(range(150, 160))
    assert all(numbers(clip.frames) == [n, n + 1] for n, clip in enumerate(clips) if clip.mask.all())
    lost = list(decoder.windows(DEGRADED / "lost_frame.mp4", 3))[13]
    assert (lost.indices.tolist(), numbers(lost.frames[:2])) == ([13, 13, 15], [13, 13])


def test_the_decoder_can_be_used_inside_the_loop_and_after_leaving_it():
    with sureframe.Decoder(workers=1) as decoder:
        for clip in decoder.windows(GOOD / "h264.mp4", 2):
            assert torch.equal(decoder.sample(GOOD / "h264.mp4", clip.indices).frames, clip.frames)
            break
        assert numbers(decoder.sample(LONG, [77]).frames) == [77]
        with pytest.raises(sureframe.VideoError, match="empty"):
            next(decoder.windows(BROKEN / "empty.mp4", 2))
