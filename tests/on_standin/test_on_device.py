"""``device="cuda"``. torch's tensors are on the CPU here, but the buffer and its sharing go through the driver."""

import gc
import os
import signal
import types

import pytest
import torch

import sureframe
from sureframe.backends.cuda import torch_cuda
from sureframe.backends.cuda.context import Gpu
from sureframe.backends.cuda.result_buffer import ResultBuffer

import numbered
import standin
from truth import BROKEN, GOOD, numbers, shown

VIDEOS = [numbered.encode(frames=12, clip=clip) for clip in range(4)]
FOR_THE_CPU = numbered.encode("avi", "mjpeg", 12, clip=9, pix_fmt="yuvj420p")


@pytest.fixture(autouse=True)
def known(driver):
    for video in VIDEOS:
        driver.learn(video)


@pytest.fixture
def downloads(monkeypatch):
    """The shape of each copy to the host that a session in this process makes."""
    found, download = [], Gpu.download
    monkeypatch.setattr(
        Gpu, "download", lambda gpu, tensor: found.append(tensor.shape) or download(gpu, tensor)
    )
    return found


def require_right(decoder):
    batch = decoder.sample_batch([VIDEOS[0], FOR_THE_CPU, BROKEN / "web_page.mp4", VIDEOS[3]], [1, 10])
    assert batch.backends == ["nvdec", "pyav", None, "nvdec"]
    assert [shown(batch.frames[row]) for row in (0, 1, 3)] == [[(1, clip), (10, clip)] for clip in (0, 9, 3)]
    assert not batch.frames[2].any()
    return batch


def test_a_worker_writes_to_the_callers_buffer_and_its_death_harms_nothing(driver, on_nvdec, events):
    before = driver.own_bytes()
    decoder = on_nvdec(device="cuda", isolate=True, gpu_memory=256 << 20, gpu_sessions=2)
    batch = require_right(decoder)
    kept = batch.frames.clone()
    assert driver.own_bytes() - before == 32 << 20
    os.kill(driver.workers()[0].pid, signal.SIGKILL)
    for _ in range(3):
        require_right(decoder)
    assert torch.equal(batch.frames, kept)
    assert driver.state.imports == 2, "each worker opens the buffer once"
    assert events("frames_pass_through_host") == []
    decoder.close()
    gc.collect()
    assert driver.own_bytes() == before


@pytest.mark.parametrize("call", ["cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2"])
def test_without_ipc_frames_pass_through_the_host_and_the_buffer_is_freed(driver, on_nvdec, events, call):
    driver.fail(call, standin.NOT_SUPPORTED)
    before, decoder = driver.own_bytes(), on_nvdec(device="cuda", isolate=True)
    require_right(decoder), require_right(decoder)
    assert len(events("frames_pass_through_host")) == 1
    assert driver.own_bytes() == before


def test_frames_already_in_the_buffer_survive_a_later_workers_failure_to_open_it(driver):
    buffer = ResultBuffer(0, 64 << 20, is_shared=True)
    before, reservation = driver.own_bytes(), buffer.reserve(1000)
    buffer.turn_off("a new worker can't open it")
    assert buffer.reserve(1000) is None
    assert driver.own_bytes() - before == 8 << 20
    del reservation
    assert driver.own_bytes() == before


@pytest.mark.parametrize(("device", "copies"), [("cpu", [(8, 3, 72, 128)]), ("cuda", [])])
def test_a_sample_crosses_to_the_host_once_or_not_at_all(on_nvdec, downloads, device, copies):
    assert on_nvdec(device=device, size=72).sample(VIDEOS[0], 8).backend == "nvdec"
    assert downloads == copies


def test_memory_is_not_used_again_until_the_copy_from_it_has_ended(on_nvdec, downloads, monkeypatch):
    stream = types.SimpleNamespace(is_done=False)
    event = types.SimpleNamespace(query=lambda: stream.is_done, synchronize=lambda: None)
    monkeypatch.setattr(torch_cuda, "event", lambda device: event)
    decoder = on_nvdec(device="cuda", gpu_memory=64 << 20)  # Its buffer of 8 MiB holds six such samples.
    for _ in range(6):
        decoder.sample(VIDEOS[0], 12)
    assert downloads == []
    assert numbers(decoder.sample(VIDEOS[1], 12).frames) == list(range(12))
    assert downloads
    downloads.clear()
    stream.is_done = True
    decoder.sample(VIDEOS[1], 12)
    assert downloads == []


@pytest.mark.parametrize("transform", [None, torch.clone])
def test_a_loader_joins_gpu_and_cpu_samples(driver, transform):
    options = {"backends": ["nvdec", "pyav"], "isolate": False, "device": "cuda", "dtype": torch.float32}
    options["trust_gpu"] = True
    rows = [*VIDEOS, FOR_THE_CPU] * 2
    dataset = sureframe.VideoDataset(rows, [5], transform=transform, size=(72, 128), **options)
    batches = list(sureframe.VideoLoader(dataset, 5))
    assert [batch.backends for batch in batches] == [["nvdec"] * 4 + ["pyav"]] * 2
    assert [shown(255 * frames)[0][1] for batch in batches for frames in batch.frames] == [0, 1, 2, 3, 9] * 2
    assert shown(255 * dataset[1]["frames"]) == [(5, 1)]


def test_a_stream_and_repeats_decode_on_the_device():
    options = {"device": "cuda", "isolate": False, "backends": ["nvdec", "pyav"], "trust_gpu": True}
    rows = [*VIDEOS, b"<html>"]
    stream = sureframe.VideoStream(rows, sureframe.Window(2), **options)
    dataset = sureframe.VideoDataset(VIDEOS, sureframe.Window(2), size=(72, 128), **options)
    for data, repeats in ((stream, 1), (stream, 2), (dataset, 2)):
        clips = []
        for batch in sureframe.VideoLoader(data, 2, max_failures=1, repeats=repeats):
            assert batch.backends == ["nvdec"] * len(batch)
            for row, frames, indices in zip(batch.ids.tolist(), batch.frames, batch.indices, strict=True):
                assert shown(frames) == [(index, row) for index in indices.tolist()]
                clips.append(row)
        assert sorted(clips) == sorted([0, 1, 2, 3] * repeats)


def test_windows_that_the_cpu_decodes_reach_the_device(on_nvdec):
    windows = on_nvdec(device="cuda", backends=["pyav"]).windows(GOOD / "h264.mp4", 2, step=19)
    assert [numbers(clip.frames) for clip in windows] == [[0, 1], [19, 20], [38, 39]]
