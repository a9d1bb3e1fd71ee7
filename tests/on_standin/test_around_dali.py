"""The dali backend's own code, with DALI's CPU operator in the place of its GPU operator."""

import numpy as np
import pytest

from sureframe.backends import dali, testclip

import numbered
from truth import needs_dali, numbers, shown

pytestmark = needs_dali


def vp9(size=(144, 256), **options):
    return numbered.encode("webm", "libvpx-vp9", 12, size=size, **options)


@pytest.fixture
def on_dali(on_nvdec, monkeypatch):
    monkeypatch.setenv("STANDIN_DALI", "cpu")
    monkeypatch.setattr(dali, "_build", dali._build)
    return lambda **options: on_nvdec(backends=["dali", "nvdec", "pyav"], **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_dali_comes_first_at_any_aligned_size(driver, on_dali, device):
    videos = [vp9((256, 256), clip=1, colorspace=1), vp9((224, 224), clip=2), vp9((368, 640), clip=3)]
    batch = on_dali(device=device, size=(72, 128), fit="stretch").sample_batch(videos, [0, 11])
    assert batch.backends == ["dali"] * 3
    assert [shown(frames) for frames in batch.frames] == [[(0, clip), (11, clip)] for clip in (1, 2, 3)]


def test_what_dali_would_get_wrong_goes_to_nvdec_and_is_not_stored(driver, on_dali):
    saturated = vp9(colorspace=1, picture=lambda number: np.full((144, 256, 3), (0, 255, 0), np.uint8))
    hidden = testclip.encoded(testclip.Traits("vp9", has_hidden_pictures=True))
    reasons = {
        vp9((360, 640)): "unsupported_size",
        saturated: "unsupported_color",
        hidden: "untrusted_timestamps",
    }
    decoder = on_dali()
    for video, reason in list(reasons.items()) * 9:
        clip = decoder.sample(driver.learn(video), [11])
        assert clip.backend == "nvdec"
        assert [attempt.reason for attempt in clip.attempts] == [reason]
    assert decoder.quarantine.entries(None) == []


def test_dali_keeps_its_sizes_and_takes_no_new_one_once_its_share_is_full(driver, on_dali, events):
    decoder = on_dali(gpu_memory=192 << 20)
    videos = [driver.learn(vp9((144 + 16 * step, 256))) for step in range(5)]
    backends = [decoder.sample(video, [7]).backend for video in videos]
    assert backends == sorted(backends)
    assert set(backends) == {"dali", "nvdec"}
    vp8 = driver.learn(numbered.encode("webm", "libvpx", 12))
    assert decoder.sample(vp8, [7]).backend == "nvdec"
    clips = [decoder.sample(video, [7]) for video in videos]
    assert [clip.backend for clip in clips] == backends
    assert [numbers(clip.frames) for clip in clips] == [[7]] * 5
    assert events("backend_off") == [], "a self-test still finds room"
