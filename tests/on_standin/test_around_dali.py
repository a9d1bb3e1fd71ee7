"""The dali backend's own code, with an imitation in the place of DALI's GPU operator."""

import numpy as np
import pytest

from sureframe.backends import testclip

import numbered
from truth import GOOD, difference, numbers, shown


def vp9(size=(144, 256), **options):
    return numbered.encode("webm", "libvpx-vp9", 12, size=size, **options)


def patch_on_grey(colour, rows):
    def picture(number):
        drawn = numbered.draw(number)
        drawn[-rows:, :64] = colour
        return drawn

    return numbered.encode(frames=12, colorspace=1, picture=picture)


@pytest.fixture
def on_dali(on_nvdec, imitation):
    return lambda **options: on_nvdec(backends=["dali", "nvdec", "pyav"], **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_dali_comes_first_and_takes_vp9_at_any_even_size(driver, on_dali, device):
    videos = [vp9((256, 256), clip=1, colorspace=1), numbered.encode(clip=2), vp9((180, 322), clip=3)]
    decoder = on_dali(device=device, size=(72, 128), fit="stretch")
    batch = decoder.sample_batch([driver.learn(video) for video in videos], [0, 11])
    assert batch.backends == ["dali"] * 3
    assert [shown(frames) for frames in batch.frames] == [[(0, clip), (11, clip)] for clip in (1, 2, 3)]


@pytest.mark.parametrize("tags", [{}, {"colorspace": 1}, {"colorspace": 6, "full_range": True}], ids=str)
@pytest.mark.parametrize("options", [{}, {"size": 72}], ids=str)
def test_each_channels_mean_is_the_cpus(driver, on_dali, on_nvdec, tags, options):
    rows, columns = np.mgrid[:144, :256]
    waves = np.dstack([128 + 60 * np.sin(rows / a + columns / b) for a, b in ((9, 20), (17, -11), (-7, 30))])
    video = driver.learn(numbered.encode(frames=2, picture=lambda _: waves.astype(np.uint8), **tags))
    clip = on_dali(**options).sample(video, 2)
    expected = on_nvdec(backends=["pyav"], **options).sample(video, 2)
    assert clip.backend == "dali"
    assert difference(*(one.frames.float().mean((0, 2, 3)) for one in (clip, expected))).max() < 0.6


def test_a_few_clipped_pixels_stay_on_dali(driver, on_dali):
    assert on_dali().sample(driver.learn(patch_on_grey((0, 255, 0), rows=4)), [11]).backend == "dali"


def test_what_dali_would_get_wrong_goes_to_nvdec_and_is_not_stored(driver, on_dali):
    def fade_in(number):
        return numbered.draw(number) * (number > 0)

    cases = [
        (
            numbered.encode(codec="libx265", frames=12, size=(152, 256), params="open-gop=0:min-cu-size=8"),
            5,
            "unsupported_size",
        ),
        (patch_on_grey((0, 255, 0), rows=32), 11, "unsupported_color"),
        (testclip.encoded(testclip.Traits("vp9", has_hidden_pictures=True)), 11, "untrusted_timestamps"),
        (numbered.encode(frames=12, picture=fade_in), 5, "untrusted_timestamps"),
        (GOOD / "h264_open_gop.mp4", 10, "untrusted_timestamps"),
    ]
    decoder = on_dali()
    for video, frame, reason in cases * 9:
        clip = decoder.sample(driver.learn(video), [frame])
        assert clip.backend == "nvdec"
        assert [attempt.reason for attempt in clip.attempts] == [reason]
    assert decoder.quarantine.entries(None) == []


def test_a_worker_whose_share_is_full_restarts_once_and_takes_the_new_size(driver, on_dali, events):
    decoder = on_dali(gpu_memory=128 << 20, isolate=True)
    videos = [driver.learn(numbered.encode(frames=8, size=(144 + 16 * step, 256))) for step in range(4)]
    clips = [decoder.sample(video, [7]) for video in (*videos, *videos[::-1])]
    assert [clip.backend == "dali" for clip in clips] == [True, True, True, False] * 2
    assert [numbers(clip.frames) for clip in clips] == [[7]] * 8
    assert events("backend_off") == events("worker_lost") == []
