"""A file that can't be used gets a reason that names the cause."""

import numpy as np
import pytest

import sureframe
from sureframe.media.container import sniff
from sureframe.media.picture.encoding import encode_image

import kinds
import numbered
from servers import Server
from truth import BROKEN, GOOD, write


def refusal(source, request=1, **options):
    with pytest.raises(sureframe.VideoError) as caught:
        sureframe.sample(source, request, **options)
    return caught.value


@pytest.mark.parametrize("name", kinds.BROKEN)
def test_each_broken_fixture_gets_its_reason(name):
    assert refusal(BROKEN / name).reason == kinds.BROKEN[name][0]


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (BROKEN / "web_page.mp4", "HTML"),
        (BROKEN / "lfs_pointer.mp4", "Git LFS"),
        (BROKEN / "zeros.mp4", "zeros"),
        ("\ufeff\n <html lang='日本語'>日本語".encode(), "HTML"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "XML"),
        (b'{"error": "quota"}', "JSON"),
        (b"PK\3\4" + bytes(99), "ZIP"),
        (encode_image(numbered.draw(0), "png"), "still image"),
        (encode_image(numbered.draw(0), "mjpeg"), "still image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_video_is_named(source, says):
    error = refusal(source)
    assert (error.reason, says in error.message) == ("not_video", True)


def test_random_bytes_are_never_taken_for_video():
    rng = np.random.default_rng(1)
    assert {refusal(rng.bytes(size)).reason for size in (1, 7, 100, 5000, 300_000) * 6} == {"not_video"}


@pytest.mark.parametrize("name", ["h264.mp4", "vp9.webm", "mpeg4.avi", "h264_fragmented.mp4", "h264.flv"])
@pytest.mark.parametrize("length", [40, 200, 700])
def test_a_file_cut_before_its_first_frame_is_truncated(name, length):
    data = (GOOD / name).read_bytes()
    assert refusal(data[: min(length, numbered.packet_spans(data)[0][0])]).reason == "truncated"


@pytest.mark.parametrize("sniffing", [True, False])
def test_content_never_makes_ffmpeg_open_a_file_or_a_connection(tmp_path, monkeypatch, sniffing):
    if not sniffing:  # FFmpeg's own guard must hold by itself.
        monkeypatch.setattr(sniff, "refuse_text", lambda content: None)
    monkeypatch.chdir(write(tmp_path / "real.ts", GOOD / "hevc.ts").parent)
    with Server() as server:
        url = server.add("real.ts", (GOOD / "hevc.ts").read_bytes())
        for target in ("real.ts", url):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
            for text in (playlist, f"ffconcat version 1.0\nfile {target}\n"):
                assert refusal(write(tmp_path / "a.m3u8", text.encode()), isolate=False).reason == "not_video"
        assert server.requests == 0


@pytest.mark.parametrize("name", ["h264.mp4", "hevc.ts", "mjpeg.avi", "animation.gif", "h264_raw.h264"])
@pytest.mark.parametrize("limit", [{"max_pixels": 5000}, {"max_frames": 7}])
def test_limits_below_the_default_give_too_large_and_blame_no_file(tmp_path, name, limit):
    error = refusal(GOOD / name, quarantine=tmp_path, **limit)
    assert (error.reason, next(iter(limit)) in error.message) == ("too_large", True)
    assert sureframe.Quarantine(tmp_path).entries(None) == []
    assert sureframe.sample(GOOD / name, 2, quarantine=tmp_path).mask.all()
    assert refusal(GOOD / name, **limit).reason == "too_large", "a cached index is held to the limits too"


@pytest.mark.parametrize(("container", "codec"), [("hevc", "hevc"), ("m4v", "mpeg4")])
def test_a_video_that_grows_past_a_low_max_pixels_is_not_called_damaged(tmp_path, container, codec):
    data = b"".join(numbered.encode(container, codec, frames=3, size=size) for size in ((64, 64), (480, 640)))
    assert refusal(data, max_pixels=5000, quarantine=tmp_path).reason == "too_large"
    assert sureframe.Quarantine(tmp_path).entries(None) == []
    assert sureframe.sample(data, 6).mask.all()


def test_too_much_output_fails_the_sample_but_not_the_file(tmp_path):
    for request in (sureframe.AtFps(1e9), 10**12):
        assert "max_output_bytes" in refusal(GOOD / "h264.mp4", request, quarantine=tmp_path).message
    assert refusal(GOOD / "h264.mp4", 2, max_output_bytes=200_000).reason == "too_large"
    assert sureframe.Quarantine(tmp_path).entries(None) == []


def test_8k_is_within_the_default_limits():
    assert (
        sureframe.probe(numbered.encode("avi", "mjpeg", 1, size=(4320, 7680), pix_fmt="yuvj420p")).width
        == 7680
    )
