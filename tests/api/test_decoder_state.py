"""Frames that depend on what a decoder kept from packets that a seek, or pruning, would leave out."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.frame import PictureType
from PIL import Image

import sureframe
from sureframe.media.container import sample_table

import numbered
from truth import rgb, sequential

DQT, DHT, SOS = 0xDB, 0xC4, 0xDA
APPROXIMATE_RECOVERY = b"\0\0\0\5\6\6\1\x84\x80"
"""An SEI unit: a recovery point with a count of 0 and exact_match_flag clear (H.264, D.1.8)."""


def require_each_frame_alone_is_exact(video):
    expected = [rgb(frame) for frame in sequential(video)]
    with sureframe.Decoder(backends="pyav", layout="THWC", isolate=False, index_cache=False) as decoder:
        clips = [decoder.sample(video, [number]) for number in range(len(expected))]
    assert [n for n, clip in enumerate(clips) if not np.array_equal(clip.frames[0], expected[n])] == []
    assert all(clip.mask.all() and clip.info.num_frames == len(expected) for clip in clips)


def combed(number):
    """Its two fields move differently, so the encoder predicts them apart."""
    noise = np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    picture = np.roll(noise, 2 * number, 1)
    picture[1::2] = np.roll(noise, -3 * number, 1)[1::2]
    return picture


@pytest.mark.parametrize("container", ["mp4", "mpegts"])
def test_interlaced_mpeg4_with_b_frames(container):
    options = {"flags": "+ildct+ilme", "mbd": "rd"}
    require_each_frame_alone_is_exact(
        numbered.encode(container, "mpeg4", 24, gop=12, bframes=2, options=options, picture=combed)
    )


def jpeg(picture, without, **options):
    Image.fromarray(picture).save(file := io.BytesIO(), "jpeg", **options)
    data, at, kept = file.getvalue(), 2, b"\xff\xd8"
    while data[at + 1] != SOS:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        kept += b"" if data[at + 1] == without else data[at:end]
        at = end
    return kept + data[at:]


def motion_jpeg(pictures):
    with numbered.Output("avi", None) as target:
        stream = target.container.add_stream("mjpeg", 25, width=256, height=144, pix_fmt="yuvj420p")
        for number, data in enumerate(pictures):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 25), True
            packet.pts = packet.dts = number
            target.container.mux(packet)
    return target.data


def test_motion_jpeg_that_sends_its_quantisers_only_when_they_change():
    pictures = (jpeg(numbered.draw(n), DQT if n % 4 else None, quality=90 - n // 4 * 30) for n in range(12))
    require_each_frame_alone_is_exact(motion_jpeg(pictures))


def test_motion_jpeg_that_sends_its_huffman_tables_only_when_they_change():
    pictures = (jpeg(numbered.draw(n // 4), DHT if n % 4 else None, optimize=True) for n in range(12))
    require_each_frame_alone_is_exact(motion_jpeg(pictures))


def test_motion_jpeg_that_always_leaves_out_the_standard_huffman_tables_is_not_counted():
    video = motion_jpeg(jpeg(numbered.draw(n), DHT) for n in range(6))
    require_each_frame_alone_is_exact(video)
    assert sureframe.probe(video, index_cache=False).numbering == "scan"


@pytest.mark.parametrize("by_table", [False, True])
def test_h264_whose_recovery_point_is_only_approximate(monkeypatch, by_table):
    """Frame 9 is an intra picture, after a flash. Part of each later frame is predicted from the flash."""
    scene, flash = np.random.default_rng(0).integers(60, 200, (2, 144, 256, 3), np.uint8)
    pictures = [*[scene] * 8, flash, scene, *[np.concatenate((scene[:112], flash[112:]))] * 4]
    with numbered.Output("mp4", None) as target:
        options = {"x264-params": "keyint=99:min-keyint=50:ref=3:bframes=0"}
        stream = target.container.add_stream("libx264", 25, options, width=256, height=144)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture)
            frame.pts = number
            target.container.mux(stream.encode(frame))
        target.container.mux(stream.encode(None))

    def recovering(packet, ordinal):
        if ordinal == 9:
            marked = av.Packet(APPROXIMATE_RECOVERY + bytes(packet))
            marked.pts, marked.dts, marked.time_base = packet.pts, packet.dts, packet.time_base
            marked.is_keyframe = True
            return marked
        return packet

    video = numbered.remux(target.data, "mp4", recovering)
    assert [frame.pict_type for frame in sequential(video)][9:11] == [PictureType.I, PictureType.P]
    monkeypatch.setattr(sample_table, "is_worthwhile", lambda demuxer: by_table)
    monkeypatch.setattr(sample_table, "_CHECKED_PACKETS", 4)
    require_each_frame_alone_is_exact(video)
