"""Sliding windows on the GPU. Each block is checked whole before any of its frames is yielded."""

import os
import signal

import pytest
import torch

import sureframe
from sureframe.backends.cuda.context import Gpu
from sureframe.reading import window_buffer

import damaging
import numbered
from truth import numbers

VIDEO = numbered.encode(frames=60, bframes=2)


@pytest.fixture(autouse=True)
def short_blocks(driver, imitation, monkeypatch):
    driver.learn(VIDEO)
    monkeypatch.setattr(window_buffer, "_MOST_NEW_FRAMES", 4)
    monkeypatch.setattr(window_buffer, "_MOST_FRAMES_ON_DEVICE", 16)


def spans(length, step, count=60):
    return [list(range(start, start + length)) for start in range(0, count - length + 1, step)]


@pytest.mark.parametrize("backend", ["dali", "nvdec"])
@pytest.mark.parametrize(("length", "step", "device"), [(4, 1, "cuda"), (5, 3, "cpu"), (2, 7, "cuda")])
def test_the_gpu_decodes_every_window(on_nvdec, backend, length, step, device):
    clips = list(on_nvdec(backends=[backend, "pyav"], device=device).windows(VIDEO, length, step))
    assert [numbers(clip.frames) for clip in clips] == spans(length, step)
    assert [clip.indices.tolist() for clip in clips] == spans(length, step)
    assert {clip.backend for clip in clips} == {backend}


def test_frames_stay_on_the_gpu_in_any_layout_and_dtype(on_nvdec, monkeypatch):
    decoder = on_nvdec(device="cuda", size=72, layout="CTHW", dtype=torch.float32)
    expected = decoder.sample(VIDEO, list(range(60))).frames
    monkeypatch.delattr(Gpu, "download")
    batches = list(decoder.windows(VIDEO, 6, 2, batch_size=3))
    assert {backend for batch in batches for backend in batch.backends} == {"nvdec"}
    windows = torch.cat([batch.frames for batch in batches])
    assert windows.equal(torch.stack([expected[:, span] for span in spans(6, 2)]))


@pytest.mark.parametrize("fps", [10, 60])
def test_windows_at_a_rate_with_a_padded_tail(on_nvdec, fps):
    decoder = on_nvdec(device="cuda", dtype=torch.float32, mean=0.5, short="zeros")
    shown = [5 + place * 25 // fps for place in range(fps * 2)]
    expected = decoder.sample(VIDEO, shown).frames
    clips = list(decoder.windows(VIDEO, 5, 4, fps=fps, start=0.2, end=2.2, tail="pad"))
    assert {clip.backend for clip in clips} == {"nvdec"}
    assert len(clips) == len(shown) // 4
    for number, clip in enumerate(clips):
        assert clip.indices[clip.mask].tolist() == shown[4 * number : 4 * number + 5]
        assert clip.frames[clip.mask].equal(expected[4 * number : 4 * number + 5])
    assert not clips[-1].frames[-1].any()


def test_blocks_end_at_keyframes_so_that_little_is_decoded_twice(on_nvdec, pictures_decoded, monkeypatch):
    decoder = on_nvdec(device="cuda")
    for _ in range(4):  # The first samples are compared with the CPU's.
        decoder.sample(VIDEO, [0])
    pictures_decoded.clear()
    assert sum(1 for _ in decoder.windows(VIDEO, 4)) == 57
    assert len(pictures_decoded) == 60


def test_the_loop_holds_no_session_and_outlives_the_devices_worker(driver):
    with sureframe.Decoder(backends=["nvdec", "pyav"], gpu_sessions=1, device="cuda") as decoder:
        found = []
        for start, clip in enumerate(decoder.windows(VIDEO, 3)):
            if start == 5:
                assert decoder.sample(VIDEO, [50]).backend == "nvdec"
            if start == 20:
                os.kill(driver.workers()[0].pid, signal.SIGKILL)
            found.append((clip.backend, numbers(clip.frames)))
    assert found == [("nvdec", span) for span in spans(3, 1)]


def test_no_window_passes_a_frame_that_the_cpu_would_mask(driver):
    intact = driver.learn(damaging.noisy("libx264"))
    cpu = sureframe.Decoder(backends=["pyav"], isolate=False, index_cache=False)
    damaged = [copy for copy in damaging.damaged_copies(intact, 12) if damaging.compare(cpu, cpu, copy)[0]]
    assert len(damaged) > 2
    driver.state.errors_reported = 0
    with sureframe.Decoder(backends=["nvdec", "pyav"], index_cache=False, device="cuda") as decoder:
        assert {clip.backend for clip in decoder.windows(intact, 2, 2)} == {"nvdec"}
        for copy in damaged:
            found, expected = (
                [clip.mask.tolist() for clip in one.windows(copy, 2, 2)] for one in (decoder, cpu)
            )
            assert found == expected
    assert driver.state.errors_reported, "the damage must have reached the GPU"
