"""Frame i is the i-th frame of a sequential decode, for every kind of file and any request."""

import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sureframe
from sureframe.media.container import packet_reader, sample_table

import kinds
import numbered
from truth import GOOD, difference, needs_dali, numbers, rgb, sequential, shown, write

CONVERTED = ("rotated", "mirrored", "anamorphic", "size_change", "hdr")


@pytest.mark.parametrize("name", kinds.GOOD)
def test_every_kind_of_file_gives_the_frames_asked_for(decoder, tmp_path, name):
    expected = [rgb(frame) for frame in sequential(GOOD / name)]
    count, first, rng = len(expected), kinds.FIRST.get(name, 0), random.Random(name)
    requests = [
        list(range(count)),
        *([n] for n in range(count)),
        *(rng.choices(range(count), k=6) for _ in range(4)),
    ]
    for turn, request in enumerate(requests):
        link = (
            tmp_path / f"{turn}-{name}"
        )  # Under a new name, each read indexes the file and goes on from there.
        link.symlink_to(GOOD / name)
        clip = decoder.sample(link, request)
        assert shown(clip.frames) == [(first + number, kinds.clip_id(name)) for number in request]
        assert (clip.indices.tolist(), clip.info.num_frames, clip.warnings) == (request, count, ())
        assert clip.mask.all()
        if clip.backend == "pyav" and not any(word in name for word in CONVERTED):
            assert np.array_equal(clip.frames, [expected[number] for number in request]), (
                "skipping changed a bit"
            )


@pytest.mark.parametrize("name", kinds.GOOD)
def test_a_cached_index_gives_the_same_frames_by_seeking(tmp_path, backends, name):
    options = {"index_cache": tmp_path, "backends": backends}
    count = sureframe.probe(GOOD / name, index_cache=tmp_path).num_frames
    for request in [*([number] for number in range(count)), [count - 1, 0, count // 2]]:
        clip = sureframe.sample(GOOD / name, request, **options)
        assert numbers(clip.frames) == [kinds.FIRST.get(name, 0) + number for number in request]
        assert (clip.info.numbering, clip.warnings) == (
            sureframe.probe(GOOD / name, index_cache=False).numbering,
            (),
        )


@pytest.mark.parametrize("name", [name for name in kinds.GOOD if name.endswith((".mp4", ".mov"))])
def test_the_sample_table_numbers_frames_as_a_scan_does(monkeypatch, name):
    scanned = sureframe.sample(GOOD / name, sureframe.AtFps(100), size=32, index_cache=False, backends="pyav")
    monkeypatch.setattr(
        sample_table, "is_worthwhile", lambda demuxer: demuxer.codec in ("h264", "hevc", "av1", "vp9")
    )
    with sureframe.Decoder(isolate=False, index_cache=False, backends="pyav") as decoder:
        for number in range(scanned.info.num_frames):
            clip = decoder.sample(GOOD / name, [number])
            assert (numbers(clip.frames), clip.warnings) == ([kinds.FIRST.get(name, 0) + number], ())
            assert clip.timestamps[0] == scanned.timestamps[scanned.indices == number][0]
    assert (clip.info.duration, clip.info.num_frames) == (scanned.info.duration, scanned.info.num_frames)
    assert (clip.info.numbering == "table") == (
        not any(w in name for w in ("mpeg4", "frag", "refresh", "order", "one_"))
    )


CODECS = {
    "libx264": ("mp4", "matroska", "mpegts", "avi", "flv", "h264"),
    "libx265": ("mp4", "matroska", "mpegts", "hevc"),
    "libvpx-vp9": ("webm", "mp4"),
    "libvpx": ("webm",),
    "mpeg4": ("avi", "mp4"),
    "mpeg2video": ("vob", "mpegts"),
}


@settings(max_examples=80)
@given(st.data())
def test_the_numbers_in_the_pixels_are_the_indices(decoder, data):
    codec = data.draw(st.sampled_from(list(CODECS)))
    length = data.draw(st.integers(4, 50))
    video = numbered.encode(
        data.draw(st.sampled_from(CODECS[codec])),
        codec,
        length,
        gop=data.draw(st.integers(2, 25)),
        bframes=data.draw(st.integers(0, 3)),
        rate=data.draw(st.sampled_from([24, 25, Fraction(30000, 1001), 60])),
        params=f"open-gop={data.draw(st.integers(0, 1))}",
    )
    request = data.draw(st.integers(1, 12) | st.lists(st.integers(0, length - 1), min_size=1, max_size=12))
    clip, expected = decoder.sample(video, request), [rgb(frame) for frame in sequential(video)]
    assert (numbers(clip.frames), clip.info.num_frames) == (clip.indices.tolist(), length)
    worst = difference(clip.frames, np.array(expected)[clip.indices.tolist()])
    assert worst.max() == 0 if clip.backend == "pyav" else worst.mean() < 3


@pytest.mark.parametrize("backend", ["pyav", pytest.param("dali-cpu", marks=needs_dali)])
def test_hidden_vp8_frames_are_not_counted(backend):
    video = (GOOD / "vp8.webm").read_bytes()
    for hidden in (3, 14):  # Clear the frame header's show_frame bit.
        at = numbered.packet_spans(video)[hidden][0]
        video = numbered.overwrite(video, at, bytes([video[at] & ~16]))
    expected = numbers([rgb(frame) for frame in sequential(video)])
    clip = sureframe.sample(video, [2, 3, 13, 25, 37], backends=backend)
    assert clip.info.num_frames == len(expected) == 38
    assert numbers(clip.frames) == [expected[index] for index in (2, 3, 13, 25, 37)] == [2, 4, 15, 27, 39]


@pytest.mark.parametrize(
    "name", ["a b.mp4", "concat:a|b.mp4", "100%d %s.mp4", "影片 ñ.mp4", "-x.mp4", "\udcff.mp4"]
)
def test_any_file_name_is_just_a_name(decoder, tmp_path, monkeypatch, name):
    write(tmp_path / name, GOOD / "h264.mp4")
    monkeypatch.chdir(tmp_path)
    assert numbers(decoder.sample(name, [7]).frames) == [7]


def test_stream_chooses_among_video_streams():
    path = GOOD / "h264_two_streams.mp4"
    assert shown(sureframe.sample(path, [5], stream=1).frames) == [(5, 255)]
    assert sureframe.probe(path).stream == 0
    with pytest.raises(ValueError, match=r"video streams are \[0, 1\]"):
        sureframe.probe(path, stream=2)


@pytest.mark.parametrize("name", ["h264.mp4", "hevc.ts", "mpeg2.mpg", "h264_b_frames.avi"])
@pytest.mark.parametrize("miss", [10**9, -(10**9)])
def test_a_seek_that_lands_wrong_costs_only_time(monkeypatch, tmp_path, name, miss):
    seek = packet_reader.Demuxer.seek
    monkeypatch.setattr(packet_reader.Demuxer, "seek", lambda demuxer, stamp: seek(demuxer, stamp + miss))
    with sureframe.Decoder(isolate=False, index_cache=tmp_path, backends="pyav") as decoder:
        decoder.probe(GOOD / name)
        assert numbers(decoder.sample(GOOD / name, [13, 23]).frames) == [13, 23]


def test_a_wrong_numbering_is_recounted_with_a_warning(monkeypatch, events):
    """The table is checked against the first packets only. Here timestamps go wrong after those."""

    def unordered_later(packet, ordinal):
        packet.pts = packet.pts if ordinal < 30 else packet.dts + 1024

    video = numbered.remux(numbered.encode(frames=60, bframes=3), "mp4", unordered_later)
    monkeypatch.setattr(sample_table, "is_worthwhile", lambda demuxer: True)
    for number in range(30, 60):
        clip = sureframe.sample(video, [number], isolate=False, index_cache=False, backends="pyav")
        assert numbers(clip.frames) == [number]
    assert events("renumbered")


def test_gops_decoded_side_by_side_give_the_same_frames(monkeypatch):
    video = numbered.encode(frames=120, size=(360, 640), bframes=3, params="open-gop=1")
    alone = sureframe.sample(video, 12, workers=1, backends="pyav")
    monkeypatch.setattr("sureframe.runtime.cpus.fair_share", lambda: 4)
    together = sureframe.sample(video, 12, workers=4, backends="pyav", index_cache=False)
    assert numbers(together.frames) == alone.indices.tolist()
    assert np.array_equal(together.frames, alone.frames)
