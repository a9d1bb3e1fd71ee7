"""The driver's own errors. Every frame stays right, each fault gets its name, and no file is marked."""

import json
import os
import sys
import types

import pytest

import sureframe
from sureframe.routing import breaker

import numbered
import standin
from truth import GOOD, REPO, cli, eventually, needs_dali, numbers, run

H264, HEVC, AV1 = (GOOD / name for name in ("h264.mp4", "hevc.mp4", "av1.mp4"))
OTHER_SIZE = numbered.encode(size=(160, 256))


@pytest.fixture(autouse=True)
def known(driver):
    for source in (H264, HEVC, AV1, OTHER_SIZE):
        driver.learn(source)


@pytest.fixture
def clock(monkeypatch):
    now = types.SimpleNamespace(value=0.0)
    monkeypatch.setattr(
        breaker, "time", types.SimpleNamespace(monotonic=lambda: now.value, perf_counter=float)
    )
    return now


def outcome(decoder, source=H264):
    clip = decoder.sample(source, [3, 25])
    assert numbers(clip.frames) == [3, 25]
    assert decoder.quarantine.entries(None) == []
    return clip.attempts[0].reason if clip.attempts else clip.backend


@pytest.mark.parametrize(("code", "reason"), [(standin.NO_DEVICE, "no_gpu"), (3, "cuda_in_worker")])
def test_a_driver_that_cant_start(driver, on_nvdec, events, code, reason):
    driver.fail("cuInit", code)
    decoder = on_nvdec()
    assert [outcome(decoder), outcome(decoder, HEVC)] == [reason] * 2
    assert len(events("backend_off")) == 1


@pytest.mark.parametrize("call", ["cuvidCreateDecoder", "cuMemAlloc_v2"])
def test_out_of_memory_is_named_each_time_frees_the_decoders_and_passes(driver, on_nvdec, clock, call):
    decoder = on_nvdec()
    for _ in range(2):
        assert outcome(decoder) == "nvdec"
        held = driver.own_bytes()
        driver.fail(call, standin.OUT_OF_MEMORY)
        assert outcome(decoder, OTHER_SIZE) == "out_of_memory"
        assert driver.own_bytes() < held / 2
        driver.state.faults_left, clock.value = 0, clock.value + 60
    assert outcome(decoder, OTHER_SIZE) == "nvdec"


@pytest.mark.parametrize("call", ["cuvidDecodePicture", "cuvidMapVideoFrame64", "cuMemcpy2DAsync_v2"])
@pytest.mark.parametrize("source", [H264, HEVC], ids=["h264", "hevc"])
def test_one_failed_call_never_shows_a_surfaces_old_pixels(driver, on_nvdec, call, source):
    decoder = on_nvdec()
    for _ in range(5):  # The last of these is no longer spot-checked.
        assert outcome(decoder, source) == "nvdec"
    for _ in range(2):
        driver.fail(call, standin.UNKNOWN, times=1)
        assert [outcome(decoder, source), outcome(decoder, source)] == ["decode_failed", "nvdec"]


def test_reading_ffmpegs_log_prints_nothing(on_nvdec, caplog):
    assert on_nvdec().sample_batch([H264] * 8, 4).backends == ["nvdec"] * 8
    assert caplog.records == []


def test_a_device_that_keeps_failing_on_one_codec_stays_on_for_the_others(driver, on_nvdec, clock):
    decoder = on_nvdec()
    assert [outcome(decoder), outcome(decoder, HEVC)] == ["nvdec"] * 2
    driver.fail("cuvidDecodePicture", standin.UNKNOWN)
    assert [outcome(decoder) for _ in range(9)] == ["decode_failed"] * 8 + ["circuit_open"]
    driver.state.faults_left = 0
    assert outcome(decoder, HEVC) == "nvdec"
    clock.value += 31
    assert outcome(decoder) == "nvdec"


def test_a_codec_that_the_gpu_lacks_leaves_the_others_on(on_nvdec, events, clock):
    decoder = on_nvdec()
    assert [outcome(decoder, AV1) for _ in range(10)] == ["unsupported_codec"] * 10
    clock.value += 10_000
    assert [outcome(decoder, AV1), outcome(decoder)] == ["unsupported_codec", "nvdec"]
    assert [event["codec"] for event in events("backend_off")] == ["av1"]


def test_a_size_that_the_gpu_lacks_is_not_stored(driver, on_nvdec):
    decoder = on_nvdec()
    wide = numbered.encode(codec="libx265", frames=2, size=(144, 4352))
    assert decoder.sample(wide, 1).attempts[0].reason == "unsupported_size"
    assert outcome(decoder, HEVC) == "nvdec"


def test_a_hang_and_then_a_sticky_error_in_a_worker(driver, on_nvdec, events):
    decoder = on_nvdec(isolate=True, timeout=3, gpu_sessions=3)
    assert outcome(decoder) == "nvdec"
    (first,) = (worker.pid for worker in driver.workers())
    driver.fail("cuvidDecodePicture", standin.HANG, times=1)
    assert decoder.sample_batch([H264] * 3, 4).backends == ["nvdec"] * 3
    assert "timeout" in [event["reason"] for event in events("worker_lost")]
    assert first not in [worker.pid for worker in driver.workers()]

    driver.fail("cuvidCreateDecoder", standin.ILLEGAL_ADDRESS, times=1)
    assert [outcome(decoder, OTHER_SIZE), outcome(decoder, HEVC)] == ["poisoned_context"] * 2
    assert driver.workers() == []


@pytest.mark.parametrize(
    ("setting", "words"), [({"compute_mode": 3}, "exclusive-process"), ({"mps": 1}, "MPS")]
)
def test_no_worker_takes_a_gpu_from_the_trainer(driver, on_nvdec, setting, words):
    driver.reset(**setting)
    before = driver.state.process_count
    assert words in on_nvdec(isolate=True).sample(H264, 1).attempts[0].message
    assert driver.state.process_count == before, "no process made a context"
    assert outcome(on_nvdec(isolate=False)) == "nvdec"


def test_a_ranks_worker_uses_its_gpu_alone_and_a_fault_stays_with_its_gpu(driver, on_nvdec, monkeypatch):
    driver.state.gpus = 4
    decoder = on_nvdec(isolate=True)
    monkeypatch.setenv("LOCAL_RANK", "1")
    driver.fail("cuInit", standin.NO_DEVICE, times=1)
    assert outcome(decoder) == "no_gpu"
    monkeypatch.setenv("LOCAL_RANK", "6")
    assert outcome(decoder) == "nvdec"
    assert [worker.gpus_used for worker in driver.workers()] == [1 << 2]


@needs_dali
def test_with_default_options_nvdec_serves_when_dali_cant_start(driver):
    with sureframe.Decoder(workers=1) as decoder:
        eventually(
            lambda: (
                "nvdec" in decoder.sample_batch([H264] * 8, 4).backends
                and decoder.stats.fallbacks["dali"]["no_gpu"]
            )
        )
        assert decoder.quarantine.entries(None) == []


def test_doctor_reports_the_gpu_and_each_codec(driver):
    driver.learn_test_clips()
    found = json.loads(cli("doctor", "--backends", "nvdec", "--json").stdout)
    assert {
        codec: state.get("reason") for codec, state in found["backends"]["nvdec"].items() if not state["ok"]
    } == {
        "av1": "unsupported_codec",
        "av1 10-bit": "unsupported_codec",
        "h264 10-bit": "unsupported_format",
        **dict.fromkeys(("vp8", "mpeg4", "mpeg2video", "mjpeg"), "unsupported_codec"),
    }
    assert found["misses_damage"] == {"nvdec": {"h264": None, "hevc": None}}
    assert found["gpu"] == {"name": "Stand-in", "memory": 80 << 30, "engines": 7, "cuda_ipc": True}


def test_the_gpu_check_calls_a_backend_that_decodes_nothing_a_failure(driver, tmp_path):
    driver.fail("cuInit", standin.NO_DEVICE)
    command = [sys.executable, REPO / "benchmarks" / "gpu_check.py", "--json", tmp_path / "results.json"]
    assert "FAILED" in run(command, expect=1, env=os.environ).stdout
