"""FFmpeg's frame threads change neither a frame nor what is noticed of damage."""

import numpy as np
import pytest

import sureframe
from sureframe.media.decode import plan
from sureframe.media.decode.packet_decoder import PacketDecoder
from sureframe.runtime import workers
from sureframe.worker.process_state import ProcessState

import kinds
import numbered
from truth import GOOD, numbers, rgb, sequential


@pytest.fixture
def threaded(monkeypatch):
    """A decoder that uses threads even on tiny clips. ``thread_counts`` lists how many each run had."""
    monkeypatch.setattr("sureframe.runtime.cpus.fair_share", lambda: 8)
    monkeypatch.setattr(workers, "_state", ProcessState(is_subprocess=True))
    monkeypatch.setattr(plan, "_LEAST_THREADED_PIXELS", 0)
    monkeypatch.setattr(plan, "_PACKETS_PER_THREAD", 1)
    with sureframe.Decoder(isolate=False, index_cache=False, backends="pyav", layout="THWC") as decoder:
        decoder.thread_counts, close = [], PacketDecoder.close
        monkeypatch.setattr(
            PacketDecoder,
            "close",
            lambda self: decoder.thread_counts.append(self._threads) or close(self),
        )
        yield decoder


@pytest.mark.parametrize(
    "name",
    [
        "h264.mp4",
        "h264_open_gop.mp4",
        "h264_edit_list.mp4",
        "hevc.ts",
        "hevc_open_gop.mkv",
        "vp9.webm",
        "av1.mp4",
    ],
)
def test_threads_change_no_bit(threaded, name):
    expected = np.array([rgb(frame) for frame in sequential(GOOD / name)])
    for request in ([8], [18, 19], [3, 9, 14, 26], list(range(len(expected)))):
        clip = threaded.sample(GOOD / name, request)
        assert numbers(clip.frames) == [kinds.FIRST.get(name, 0) + number for number in request]
        assert np.array_equal(clip.frames, expected[request])
        assert clip.info.numbering == "scan"
    assert max(threaded.thread_counts) > 1


def garbled(data, packet):
    """VP9's decoder notices little but damage to the probabilities, which follow the header."""
    return numbered.overwrite(data, numbered.packet_spans(data)[packet][0] + 9, b"\xff" * 40)


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9", "libsvtav1"])
def test_threads_miss_no_damage(threaded, codec):
    """Marks are most easily lost on the last frames of a run, which are still under way when it ends."""
    noise = np.random.default_rng(0).integers(0, 255, (144, 320, 3), np.uint8)
    data = numbered.encode(
        "matroska", codec, 24, gop=24, picture=lambda n: np.roll(noise, n * n, 1)[:, :256] // (n % 3 + 1)
    )
    noticed = 0
    with sureframe.Decoder(
        isolate=False, index_cache=False, backends="pyav", layout="THWC", workers=1
    ) as alone:
        for packet in range(4, 24):
            damaged = kinds.damaged(data, packet) if codec != "libvpx-vp9" else garbled(data, packet)
            for request in ([packet - 1], [packet]):
                expected, found = alone.sample(damaged, request), threaded.sample(damaged, request)
                assert (found.mask.tolist(), found.warnings) == (expected.mask.tolist(), expected.warnings)
                noticed += bool(found.warnings)
    assert noticed and max(threaded.thread_counts) > 1


def test_the_callers_own_process_gets_no_threads_of_ffmpegs(monkeypatch):
    """A forked child would hang on freeing their decoder, which a kept exception can hold on to."""
    counts, close = [], PacketDecoder.close
    monkeypatch.setattr(
        PacketDecoder,
        "close",
        lambda self: counts.append(self._decoder.thread_count) or close(self),
    )
    monkeypatch.setattr("sureframe.runtime.cpus.fair_share", lambda: 4)
    video = numbered.encode(frames=45, gop=45, size=(360, 640), bframes=3)
    assert numbers(sureframe.sample(video, [44], isolate=False, backends="pyav").frames) == [44]
    assert set(counts) == {1}


def test_windows_are_the_same_with_threads(monkeypatch):
    monkeypatch.setattr("sureframe.runtime.cpus.fair_share", lambda: 4)
    video = numbered.encode(frames=90, gop=45, size=(360, 640), bframes=3)
    with sureframe.Decoder(layout="THWC", backends="pyav") as decoder:
        for clip, frame in zip(decoder.windows(video, 1), sequential(video), strict=True):
            assert np.array_equal(clip.frames[0], rgb(frame))
